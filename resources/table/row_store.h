// The in-memory storage behind a Table.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "resources/table/column.h"
#include "resources/table/key_format.h"
#include "resources/table/key_index.h"
#include "resources/table/row_numbers.h"
#include "resources/table/row_optimizers.h"
#include "resources/table/row_usage.h"
#include "tensor/tensor.h"

namespace tensoryard {

// The rows of a table. Each row has a *row number*, which indexes parallel Columns: keys, values
// and, if needed, optimizer slots and usage. A KeyIndex finds a key's row number. Erasing a row
// leaves a *hole*, which a later insert or Compact fills.
//
// Not thread-safe, but const methods may run together. The store charges its memory to the budget
// without ever being refused, so callers reserve GrowthBound or Growth before an Upsert.
//
// Tensors passed in hold whole keys and rows of the store's dtypes; their shapes do not matter.
// String elements that are copied out point into the store, until the caller calls OwnText().
class RowStore {
 public:
  static constexpr int64_t kMaxRows = 4'000'000'000;

  // The size that counts toward a table's cap. `bytes` covers keys, values, optimizer slots, usage
  // and each row's share of the index.
  struct Load {
    int64_t rows = 0;
    int64_t bytes = 0;
  };

  // A key is `key_width` elements, at least one, and a row is `value_width`. A nonzero `edition`
  // makes the store sharded: the index has one sub-map for each hash slot, and all stores of one
  // edition give a key the same KeyHash::tag.
  RowStore(DType key_dtype, int64_t key_width, DType value_dtype, int64_t value_width,
           OptimizerSlotLayout slot_layout, bool tracks_use, MemoryBudget* budget,
           uint64_t edition = 0);

  // A random id, which a scan's cursor carries to detect that the store was replaced.
  int64_t id() const { return id_; }
  int64_t size() const { return numbers_.size(); }
  // The memory charged to the budget, including the holes that removed rows leave.
  int64_t bytes() const;
  // Roughly what its keys and rows come to, without the index and the room of removed rows.
  int64_t content_bytes() const {
    return size() * fixed_row_bytes() + keys_.text_bytes() + values_.text_bytes();
  }
  // Roughly the most that storing these rows can add to bytes().
  int64_t GrowthBound(const Tensor& keys, const Tensor& values) const;
  // A tighter bound than GrowthBound, at the cost of looking the keys up. Assumes that `leaving`
  // rows are removed first. Overwriting a numeric row or filling a hole counts as no growth.
  int64_t Growth(const Tensor& keys, const Tensor& values, int64_t leaving) const;

  Load load() const { return {size(), content_bytes() + size() * KeyIndex::kBytesPerKey}; }
  // What load() would be after an Upsert of these rows.
  absl::StatusOr<Load> LoadAfter(const Tensor& keys, const Tensor& values,
                                 const Allocator& allocator) const;

  // Copies each key's row into `values`. Absent key i gets the row at
  // `defaults + i * default_stride`. This and Upsert count as a use.
  void Find(const Tensor& keys, const std::byte* defaults, int64_t default_stride,
            Tensor& values) const;
  void Contains(const Tensor& keys, Tensor& found) const;

  // Each key's row number, or KeyIndex::kNoRow.
  std::vector<RowNumber> Locate(const Tensor& keys) const;
  // Counts a use of each of `rows`, skipping kNoRow.
  void Touch(absl::Span<const RowNumber> rows) const;

  // `row` must be live. OptimizerSlotsAt returns null if rows have no optimizer slots.
  const std::byte* KeyAt(RowNumber row) const { return keys_.At(row); }
  const std::byte* ValuesAt(RowNumber row) const { return values_.At(row); }
  const std::byte* OptimizerSlotsAt(RowNumber row) const {
    return slots_ ? slots_->At(row) : nullptr;
  }
  // The size of a row's key and of its values, including the text of strings.
  int64_t KeyBytesOf(RowNumber row) const;
  int64_t ValueBytesOf(RowNumber row) const;
  // The row's share of load().bytes.
  int64_t BytesOf(RowNumber row) const { return BytesOf(keys_.At(row), values_.At(row)); }
  const KeyIndex& index() const { return index_; }
  // Null unless the store was made with `tracks_use`.
  RowUsage* usage() const { return usage_.get(); }

  // Inserts or overwrites rows. If a key comes twice, its last row wins. Without `slots`, the rows
  // get initial optimizer slots. `numbers` is empty, or has each key's row number (kNoRow if
  // unknown), which saves the lookup.
  void Upsert(const Tensor& keys, const Tensor& values, const std::optional<Tensor>& slots,
              absl::Span<const RowNumber> numbers = {});
  void Erase(const Tensor& keys);

  // Whether compaction is worthwhile: holes make up more than `share` of the row numbers, and
  // closing them would free a few pages or the store is empty.
  bool HasHoles(double share) const;
  // Moves up to `most_rows` rows from the end into holes, and gives the memory beyond the last row
  // back. Gives whether holes remain.
  bool Compact(int64_t most_rows);
  // How many rows Compact has moved so far. No live row's number changes unless this count does.
  int64_t moved_rows() const { return moved_rows_; }
  // Whether the index or the strings lie scattered among memory that has been freed.
  bool needs_packing() const {
    return index_.needs_packing() || keys_.needs_packing() || values_.needs_packing();
  }
  // Packs about `most_bytes` of the index or the strings (see SmallHeap). Row numbers do not
  // change.
  void Pack(int64_t most_bytes);
  // Draws a new id(), which invalidates the cursors of all scans.
  void ChangeId();

  // The position of the first key whose stored row differs from its row in `values`, or -1.
  int64_t FindConflict(const Tensor& keys, const Tensor& values) const;
  bool HasSameRows(const RowStore& other) const;

  // A range of row numbers. A row keeps its number until it is removed or moved.
  struct Range {
    int64_t begin = 0;
    int64_t end = 0;
    int64_t live_count = 0;
  };
  int64_t end_of_rows() const { return numbers_.end(); }
  bool IsLive(RowNumber row) const { return numbers_.IsLive(row); }
  // The longest range from `begin` whose rows pack into `max_bytes`, with one row at least.
  Range NextRange(int64_t begin, int64_t max_bytes, bool with_slots) const;
  // Copies the live rows of `range` into tensors that have room for `range.live_count` rows.
  void CopyRange(const Range& range, Tensor& keys, Tensor& values,
                 std::optional<Tensor>& slots) const;

 private:
  int64_t fixed_row_bytes() const {
    return keys_.row_bytes() + values_.row_bytes() + slot_bytes() +
           (usage_ ? usage_->column().row_bytes() : 0);
  }
  int64_t slot_bytes() const { return slot_layout_.width * sizeof(float); }
  int64_t BytesOf(const std::byte* key, const std::byte* values) const;

  template <typename Self, typename Visitor>
  static void ForEachColumn(Self& store, Visitor visit) {
    visit(store.keys_);
    visit(store.values_);
    if (store.slots_) visit(*store.slots_);
    if (store.usage_) visit(store.usage_->column());
  }

  KeyHash Hash(const std::byte* key) const;
  RowNumber Locate(const std::byte* key, KeyHash hash) const;
  bool HasKey(RowNumber row, const std::byte* key) const;
  RowNumber FindOrAddRow(const std::byte* key);

  // Calls `visit(i, key, row)` for each key in order. `row`, or kNoRow, may have been found before
  // the visits to the last few keys, so a visitor that erases must check that it is live.
  template <bool kPrefetchValues, typename Visitor>
  void ForEachKey(const Tensor& keys, Visitor visit) const;

  const DType key_dtype_;
  const int64_t key_width_;
  const KeyFormat key_format_;
  const DType value_dtype_;
  const int64_t value_width_;
  int64_t id_;
  int64_t moved_rows_ = 0;
  const uint64_t seed_;
  const bool is_sharded_;
  KeyIndex index_;
  Column keys_;
  Column values_;
  const OptimizerSlotLayout slot_layout_;
  const std::unique_ptr<Column> slots_;  // Null if rows have no optimizer slots.
  const std::unique_ptr<RowUsage> usage_;
  RowNumbers numbers_;
  Reservation memory_;
};

}  // namespace tensoryard
