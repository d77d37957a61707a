// The effect that changes a table. Only Table's own .cc files include this.
#pragma once

#include <algorithm>
#include <memory>
#include <utility>
#include <vector>

#include "resources/table/table.h"

namespace tensoryard {

// Adapts `allocator` for temporary memory that is freed by the end of the request: the limit on a
// reply's size does not apply, and at least half of the spare room may be used.
inline Allocator Passing(Allocator allocator) {
  allocator.max_reply_bytes = INT64_MAX;
  allocator.share_of_spare = std::max(allocator.share_of_spare, 0.5);
  return allocator;
}

struct Table::TableEffect final : Effect {
  // These numbers are written to disk, so they must not change.
  enum Type : uint32_t { kUpsert = 1, kErase = 2, kReplace = 3 };
  // The stored types of kUpsert and kReplace when the rows have optimizer slots.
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
  std::vector<RowNumber> numbers;     // For kUpsert: see RowStore::Upsert.
  int64_t moved_rows = 0;             // RowStore::moved_rows() when `numbers` were found.
  int64_t Table::*counter = nullptr;  // For kErase: &evicted_, &expired_ or null.
};

}  // namespace tensoryard
