// Private to Table.
#pragma once

#include <algorithm>
#include <memory>
#include <utility>
#include <vector>

#include "resources/table/table.h"

namespace tensoryard {

// For what lasts no longer than its request.
inline Allocator Passing(Allocator allocator) {
  allocator.max_reply_bytes = INT64_MAX;
  allocator.share_of_spare = std::max(allocator.share_of_spare, 0.5);
  return allocator;
}

struct Table::TableEffect final : Effect {
  // The numbers are stored.
  enum Type : uint32_t { kUpsert = 1, kErase = 2, kReplace = 3 };
  // What kUpsert and kReplace are stored as when their rows have slots.
  static constexpr uint32_t kUpsertWithSlots = 4;
  static constexpr uint32_t kReplaceWithSlots = 5;

  TableEffect(Type type, Rows rows, std::unique_ptr<RowStore> store = nullptr)
      : type(type), rows(std::move(rows)), store(std::move(store)) {
    only_removes = type == kErase;
  }

  static Encoded Encode(Type type, const Rows& rows) {
    if (type == kErase) return {type, {rows.keys}};
    if (!rows.slots) return {type, {rows.keys, rows.values}};
    return {type == kUpsert ? kUpsertWithSlots : kReplaceWithSlots,
            {rows.keys, rows.values, *rows.slots}};
  }

  Type type;
  Rows rows;                          // kErase has only keys.
  std::unique_ptr<RowStore> store;    // For kReplace: `rows`, ready to be swapped in.
  std::vector<RowNumber> numbers;     // For kUpsert: as RowStore::Upsert takes them.
  int64_t moved_rows = 0;             // The store's count when `numbers` were found.
  int64_t Table::*counter = nullptr;  // For kErase: what counts the rows, if anything.
};

}  // namespace tensoryard
