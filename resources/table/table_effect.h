// The effect that changes a table.
#pragma once

#include <memory>
#include <utility>

#include "resources/table/table.h"

namespace tensoryard {

struct TableEffect final : Effect {
  // These numbers are written to disk, so they must not change.
  enum Type : uint32_t { kUpsert = 1, kErase = 2, kReplace = 3, kSettings = 6, kUsage = 7 };
  // The stored types of kUpsert and kReplace when the rows have optimizer slots.
  static constexpr uint32_t kUpsertWithSlots = 4;
  static constexpr uint32_t kReplaceWithSlots = 5;

  TableEffect(Type type, TableRows rows, std::unique_ptr<RowStore> store = nullptr)
      : type(type), rows(std::move(rows)), store(std::move(store)) {
    // A full disk must not keep anybody from lowering a cap.
    only_removes = type == kErase || type == kSettings;
  }

  static Encoded Encode(Type type, const TableRows& rows) {
    if (type == kErase) return {type, {rows.keys}};
    if (!rows.optimizer_slots) return {type, {rows.keys, rows.values}};
    return {type == kUpsert ? kUpsertWithSlots : kReplaceWithSlots,
            {rows.keys, rows.values, *rows.optimizer_slots}};
  }

  static Encoded Encode(const TableUsage& usage) {
    return {kUsage,
            {usage.keys, usage.rows, Tensor::Vector<int64_t>({usage.time.count(), usage.floor})}};
  }

  Type type;
  TableRows rows;                    // kErase has only keys, and kSettings and kUsage have none.
  std::shared_ptr<RowStore> store;   // For kReplace: `rows`, ready to be swapped in.
  RowStore::Hints hints;             // For kUpsert. kErase and kUsage have only its pin.
  Table::Counter counter = nullptr;  // For kErase: what to count the rows as, or null.
  std::unique_ptr<TableSettings> settings;  // For kSettings.
  std::unique_ptr<TableUsage> usage;        // For kUsage.
  bool is_own_usage = false;  // `usage` was read from this table, whose own is by now more recent.
};

}  // namespace tensoryard
