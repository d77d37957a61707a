#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "resources/table/column.h"
#include "resources/table/key_format.h"
#include "resources/table/key_index.h"
#include "resources/table/row_kernels.h"
#include "resources/table/row_numbers.h"
#include "resources/table/row_usage.h"
#include "tensor/tensor.h"

namespace tensoryard {

// The rows of a table. Not thread-safe, but const methods may run together.
//
// Tensors passed in hold whole keys and rows of the store's dtypes; their shapes do not matter.
// String elements that are copied out point into the store, until the caller calls OwnText().
class RowStore {
 public:
  static constexpr int64_t kMaxRows = 4'000'000'000;

  // What counts toward a cap: keys, rows, slots and their share of the index.
  struct Load {
    int64_t rows = 0;
    int64_t bytes = 0;
  };

  // A key is `key_width` elements, at least one, and a row is `value_width`. With an `edition`, the
  // index has a sub-map for each slot, and every store of that edition has the same tags.
  RowStore(DType key_dtype, int64_t key_width, DType value_dtype, int64_t value_width,
           OptimizerSlotLayout slot_layout, bool tracks_use, MemoryBudget* budget,
           uint64_t edition = 0);

  // Random, and so different for every store. A cursor has it.
  int64_t id() const { return id_; }
  int64_t size() const { return numbers_.size(); }
  // Also what the store holds of its budget, the holes that removed rows leave included.
  int64_t bytes() const;
  // Roughly what its keys and rows come to, without the index and the room of removed rows.
  int64_t content_bytes() const {
    return size() * fixed_row_bytes() + keys_.text_bytes() + values_.text_bytes();
  }
  // Roughly the most that storing these rows can add to bytes().
  int64_t GrowthBound(const Tensor& keys, const Tensor& values) const;
  // A closer bound, which takes a lookup, for after `leaving` rows are removed. Overwriting numbers
  // and filling holes add nothing.
  int64_t Growth(const Tensor& keys, const Tensor& values, int64_t leaving) const;

  Load load() const { return {size(), content_bytes() + size() * KeyIndex::kBytesPerKey}; }
  absl::StatusOr<Load> LoadAfter(const Tensor& keys, const Tensor& values,
                                 const Allocator& allocator) const;

  // Copies each key's row into `values`. Absent key i gets the row at
  // `defaults + i * default_stride`. This and Upsert count as a use.
  void Find(const Tensor& keys, const std::byte* defaults, int64_t default_stride,
            Tensor& values) const;
  void Contains(const Tensor& keys, Tensor& found) const;

  // Each key's row number, or KeyIndex::kNoRow.
  std::vector<RowNumber> Locate(const Tensor& keys) const;
  // Counts a use of each that is a row.
  void Touch(absl::Span<const RowNumber> rows) const;

  // By the number of a live row.
  const std::byte* KeyAt(RowNumber row) const { return keys_.At(row); }
  const std::byte* ValuesAt(RowNumber row) const { return values_.At(row); }
  const std::byte* OptimizerSlotsAt(RowNumber row) const {
    return slots_ ? slots_->At(row) : nullptr;
  }
  // With their text.
  int64_t KeyBytesOf(RowNumber row) const;
  int64_t ValueBytesOf(RowNumber row) const;
  // Its part of the load.
  int64_t BytesOf(RowNumber row) const { return BytesOf(keys_.At(row), values_.At(row)); }
  const KeyIndex& index() const { return index_; }
  // Null unless it tracks use.
  RowUsage* usage() const { return usage_.get(); }

  // The last of equal keys wins. Without `slots`, the rows get fresh ones. `numbers` is empty, or
  // spares the search for those keys whose row number it has.
  void Upsert(const Tensor& keys, const Tensor& values, const std::optional<Tensor>& slots,
              absl::Span<const RowNumber> numbers = {});
  void Erase(const Tensor& keys);

  // Whether the holes that removed rows have left are worth closing: they take more than this share
  // of the room.
  bool HasHoles(double share) const;
  // Moves up to `most_rows` rows from the end into holes, and gives the memory beyond the last row
  // back. Gives whether holes remain.
  bool Compact(int64_t most_rows);
  // How many rows it has moved so far. Row numbers hold while this stays the same.
  int64_t moved_rows() const { return moved_rows_; }
  // Whether the index or the strings lie scattered among memory that has been freed.
  bool needs_packing() const {
    return index_.needs_packing() || keys_.needs_packing() || values_.needs_packing();
  }
  // Packs about `most_bytes` of them. Row numbers stay as they are.
  void Pack(int64_t most_bytes);
  // Makes the cursors of scans void.
  void ChangeId();

  // The first of `keys` that the store holds with a row other than its own in `values`, or -1.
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
  // Copies its `live_count` keys and rows out.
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
  const std::unique_ptr<Column> slots_;  // Null if a row has none.
  const std::unique_ptr<RowUsage> usage_;
  RowNumbers numbers_;
  Reservation memory_;
};

}  // namespace tensoryard
