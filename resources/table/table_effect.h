// The effect that changes a table.
#pragma once

#include <memory>
#include <utility>

#include "resources/table/table.h"

namespace tensoryard {

struct TableEffect final : Effect {
  // These numbers are written to disk, so they must not change.
  enum Type : uint32_t { kUpsert = 1, kErase = 2, kReplace = 3 };
  // The stored types of kUpsert and kReplace when the rows have optimizer slots.
  static constexpr uint32_t kUpsertWithSlots = 4;
  static constexpr uint32_t kReplaceWithSlots = 5;

  TableEffect(Type type, TableRows rows, std::unique_ptr<RowStore> store = nullptr)
      : type(type), rows(std::move(rows)), store(std::move(store)) {
    only_removes = type == kErase;
  }

  static Encoded Encode(Type type, const TableRows& rows) {
    if (type == kErase) return {type, {rows.keys}};
    if (!rows.optimizer_slots) return {type, {rows.keys, rows.values}};
    return {type == kUpsert ? kUpsertWithSlots : kReplaceWithSlots,
            {rows.keys, rows.values, *rows.optimizer_slots}};
  }

  Type type;
  TableRows rows;                     // kErase has only keys.
  std::unique_ptr<RowStore> store;    // For kReplace: `rows`, ready to be swapped in.
  RowStore::Hints hints;              // For kUpsert.
  int64_t Table::*counter = nullptr;  // For kErase: &evicted_, &expired_ or null.
};

}  // namespace tensoryard
