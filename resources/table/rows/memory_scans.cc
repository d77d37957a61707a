// How a MemoryRowStore is read page by page, for exports and dumps.
#include <algorithm>
#include <functional>
#include <utility>

#include "resources/table/rows/memory_row_store.h"
#include "tensor/status.h"

namespace tensoryard {
namespace {

absl::StatusOr<Tensor> Gather(const Column& column, absl::Span<const RowNumber> rows, DType dtype,
                              Dims shape, const Allocator& allocator) {
  TY_ASSIGN_OR_RETURN(Tensor copies,
                      Tensor::Allocate(dtype, Concat({std::ssize(rows)}, shape), allocator));
  std::byte* next = copies.mutable_data();
  for (const RowNumber row : rows) next = std::copy_n(column.At(row), column.row_bytes(), next);
  return std::move(copies).OwnText(allocator);
}

}  // namespace

int64_t MemoryRowStore::PageBytesOf(RowNumber row, bool with_optimizer_slots) const {
  return key_format_.BytesOf(keys_.At(row)) + values_.row_bytes() +
         TextBytes(spec_.value_dtype, values_.At(row), values_.width()) +
         (with_optimizer_slots ? optimizer_slot_bytes() : 0);
}

absl::StatusOr<Tensor> MemoryRowStore::CopyKeys(absl::Span<const RowNumber> rows,
                                                const Allocator& allocator) const {
  return Gather(keys_, rows, spec_.key_dtype, spec_.key_shape, allocator);
}

absl::StatusOr<TableRows> MemoryRowStore::CopyRows(absl::Span<const RowNumber> rows,
                                                   bool with_optimizer_slots,
                                                   const Allocator& allocator) const {
  TableRows copies;
  TY_ASSIGN_OR_RETURN(copies.keys, CopyKeys(rows, allocator));
  TY_ASSIGN_OR_RETURN(copies.values,
                      Gather(values_, rows, spec_.value_dtype, spec_.value_shape, allocator));
  if (!with_optimizer_slots) return copies;
  const Shape shape = {slot_layout_.width};
  TY_ASSIGN_OR_RETURN(copies.optimizer_slots,
                      optimizer_slots_
                          ? Gather(*optimizer_slots_, rows, DType::kFloat32, shape, allocator)
                          : Tensor::Allocate(DType::kFloat32, {std::ssize(rows), 0}, allocator));
  return copies;
}

absl::StatusOr<RowStore::DumpPage> MemoryRowStore::CopyForDump(absl::Span<const RowNumber> rows,
                                                               const Allocator& allocator) const {
  DumpPage page;
  TY_ASSIGN_OR_RETURN(page.rows, CopyRows(rows, optimizer_slots_ != nullptr, allocator));
  if (!usage_) return page;
  TY_ASSIGN_OR_RETURN(page.usage, CopyUsage(rows, page.rows.keys, allocator));
  return page;
}

std::vector<RowNumber> MemoryRowStore::ListPage(int64_t& position, int64_t max_bytes,
                                                bool with_optimizer_slots) const {
  std::vector<RowNumber> rows;
  for (; position < numbers_.end(); ++position) {
    if (!HasValues(position)) continue;
    max_bytes -= PageBytesOf(position, with_optimizer_slots);
    if (!rows.empty() && max_bytes < 0) break;
    rows.push_back(position);
  }
  return rows;
}

absl::StatusOr<RowStore::Page> MemoryRowStore::Scan(Cursor cursor, int64_t max_bytes,
                                                    bool with_optimizer_slots,
                                                    const Allocator& allocator) const {
  const auto lock = LockIfCache();
  if (cursor.position != 0 && cursor.contents != id_) {
    return Error(absl::StatusCode::kAborted,
                 "an import replaced its rows, or the daemon restarted, during this export, or it "
                 "paused for over %d minutes while rows were removed",
                 Scans::kLongestPause.count());
  }
  if (cursor.position < 0) return Invalid("the cursor does not come from a scan");
  Page page = {.next = {id_, cursor.position}};
  const std::vector<RowNumber> rows = ListPage(page.next.position, max_bytes, with_optimizer_slots);
  TY_ASSIGN_OR_RETURN(page.rows, CopyRows(rows, with_optimizer_slots, allocator));
  page.last = page.next.position >= numbers_.end();
  scans_.NotePage(cursor.position, page.next.position, page.last);
  return page;
}

RowStore::PageReader MemoryRowStore::ReadAll() const {
  return [this, end = numbers_.end(), position = int64_t{0}, is_first = true,
          scan = scans_.BeginDump()](
             int64_t max_bytes,
             const Allocator& allocator) mutable -> absl::StatusOr<std::optional<DumpPage>> {
    const auto lock = LockIfCache();
    if (!std::exchange(is_first, false) && position >= std::min(end, numbers_.end()))
      return std::nullopt;
    return CopyForDump(ListPage(position, max_bytes, optimizer_slots_ != nullptr), allocator);
  };
}

RowStore::Sweep MemoryRowStore::StartSweep(int64_t rows_per_part) const {
  auto read = [this, rows_per_part, scan = scans_.BeginDump()](int64_t part, const Allocator&,
                                                               Sweep::Visitor visit) {
    const auto lock = LockIfCache();
    std::vector<const std::byte*> keys(rows_per_part);
    std::vector<const std::byte*> values(rows_per_part);
    size_t count = 0;
    for (int64_t row = part * rows_per_part; row < (part + 1) * rows_per_part; ++row) {
      if (!HasValues(row)) continue;
      keys[count] = keys_.At(row);
      values[count++] = values_.At(row);
    }
    return visit({keys.data(), count}, {values.data(), count});
  };
  return {(numbers_.end() + rows_per_part - 1) / rows_per_part, std::move(read)};
}

absl::StatusOr<RowStore::Page> MemoryRowStore::ScanHashSlots(int64_t position,
                                                             const HashSlotSet& hash_slots,
                                                             bool skips, int64_t max_bytes,
                                                             bool with_optimizer_slots,
                                                             const Allocator& allocator) const {
  if (position < 0 || position > kEndOfHashSlots)
    return Invalid("the cursor does not come from a scan");
  const int64_t least_bytes =
      sizeof(int32_t) + values_.row_bytes() + (with_optimizer_slots ? optimizer_slot_bytes() : 0);
  std::vector<RowNumber> rows;
  for (bool is_full = false; position < kEndOfHashSlots && !is_full;) {
    const int64_t hash_slot = position >> 32;
    if (!hash_slots[hash_slot] && !skips) break;
    const int64_t wanted = std::max<int64_t>(max_bytes, 0) / least_bytes + 1;
    const auto listed = hash_slots[hash_slot]
                            ? index_.List(hash_slot, static_cast<uint32_t>(position), wanted)
                            : std::vector<KeyIndex::Bucket>();
    for (const auto& [tag, row] : listed) {
      max_bytes -= PageBytesOf(row, with_optimizer_slots);
      const int64_t after = (hash_slot << 32) + tag + 1;
      // Rows with equal tags must share a page, because the cursor cannot point between them.
      is_full = max_bytes < 0 && !rows.empty() && after != position;
      if (is_full) break;
      rows.push_back(row);
      position = after;
    }
    if (!is_full && std::ssize(listed) < wanted) position = (hash_slot + 1) << 32;
  }
  Page page = {.next = {.position = position}, .last = position == kEndOfHashSlots};
  TY_ASSIGN_OR_RETURN(page.rows, CopyRows(rows, with_optimizer_slots, allocator));
  return page;
}

// A hash slot's rows are listed first, and then sent in order of row number. In order of tag they
// would crowd one end of the receiver's growing sub-map.
RowStore::PageReader MemoryRowStore::ReadHashSlots(const HashSlotSet& hash_slots) const {
  constexpr int64_t kRowsListedPerCall = 1 << 14;
  constexpr int64_t kEndOfTags = int64_t{1} << 32;
  return [this, hash_slots, hash_slot = -1, tag = kEndOfTags, rows = std::vector<RowNumber>(),
          scan = scans_.BeginDump()](
             int64_t max_bytes,
             const Allocator& allocator) mutable -> absl::StatusOr<std::optional<DumpPage>> {
    const auto lock = LockIfCache();
    while (rows.empty() && tag == kEndOfTags) {
      if (++hash_slot >= kHashSlotCount) return std::nullopt;
      if (hash_slots[hash_slot]) tag = 0;
    }
    if (tag < kEndOfTags) {
      const auto listed = index_.List(hash_slot, tag, kRowsListedPerCall);
      for (const KeyIndex::Bucket& bucket : listed) rows.push_back(bucket.row);
      tag = std::ssize(listed) < kRowsListedPerCall ? kEndOfTags : int64_t{listed.back().tag} + 1;
      if (tag == kEndOfTags) std::ranges::sort(rows, std::greater());
    }
    std::vector<RowNumber> taken;
    for (; tag == kEndOfTags && !rows.empty() && max_bytes > 0; rows.pop_back()) {
      const RowNumber row = rows.back();
      if (!HasValues(row) ||
          HashSlotOfKey(spec_.key_dtype, keys_.At(row), keys_.width()) != hash_slot)
        continue;
      taken.push_back(row);
      max_bytes -= BytesOf(row);
    }
    return CopyForDump(taken, allocator);
  };
}

}  // namespace tensoryard
