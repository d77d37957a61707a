// The array in which a RowStore keeps one field of every row, and helpers for prefetching.
#pragma once

#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <memory>

#include "resources/table/rows/small_heap.h"
#include "tensor/dtype.h"

namespace tensoryard {

using RowNumber = uint32_t;

inline void Prefetch(const void* address) {
  __builtin_prefetch(address);
  asm volatile("");  // Without it GCC sees no effect in a loop of prefetches, and removes it.
}

// Prefetches the first cache lines of a row, unless `start` is null. The processor's own prefetcher
// takes over for the rest of a long row.
inline void PrefetchRow(const std::byte* start, int64_t bytes) {
  constexpr int64_t kCacheLine = 64;
  if (start == nullptr) return;
  for (int64_t at = 0; at < bytes && at < 8 * kCacheLine; at += kCacheLine) Prefetch(start + at);
}

// A growing array of rows, each `width` elements laid out as in a tensor. It owns the text of
// string elements. Not thread-safe.
//
// Rows live in slabs that double in size and never move, so growth copies nothing. Only the pages
// that rows have touched are resident. A huge page is used once rows fill it, or ahead of that in a
// column so large that the unused part hardly counts.
class Column {
 public:
  // What the allocator spends on a string beyond its text, roughly.
  static constexpr int64_t kStringOverheadBytes = 16;

  Column(DType dtype, int64_t width);
  Column(const Column&) = delete;
  ~Column();

  int64_t width() const { return width_; }
  int64_t row_bytes() const { return row_bytes_; }
  int64_t text_bytes() const { return text_bytes_; }
  // Roughly the most memory that is resident beyond the rows and their text.
  int64_t slack_bytes() const;

  // Adds a row, which must be stored to before it is read.
  void Grow();

  const std::byte* At(RowNumber row) const { return Address(row); }
  // Not for string columns, which must be written with Store.
  std::byte* MutableAt(RowNumber row) { return Address(row); }

  void Store(RowNumber row, const std::byte* elements) {
    if (is_string_) return StoreStrings(row, elements);
    std::memcpy(Address(row), elements, row_bytes_);
  }

  // Frees a row's text, if it has any.
  void Release(RowNumber row) {
    if (is_string_) StoreStrings(row, nullptr);
  }

  // Moves the elements of `from` into `to`, which must be released. Leaves `from` released.
  void Move(RowNumber from, RowNumber to);
  // Removes the rows from `count` on, which must be released, and gives their memory back.
  void Truncate(int64_t count);

  // Whether so much text has been freed that the rest should be packed.
  bool needs_packing() const { return rows_to_pack_ > 0 || texts_.needs_packing(); }
  // Packs about `most_bytes` of the text (see SmallHeap).
  void Pack(int64_t most_bytes);

  void Prefetch(RowNumber row) const { PrefetchRow(At(row), row_bytes_); }

 private:
  // Slab i holds 2^(first_shift_ + i) rows.
  std::byte* Address(RowNumber row) const {
    const uint64_t position = row + (uint64_t{1} << first_shift_);
    const int shift = std::bit_width(position) - 1;
    return slabs_[shift - first_shift_] + (position ^ (uint64_t{1} << shift)) * row_bytes_;
  }
  size_t SlabBytes(size_t slab) const { return row_bytes_ << (first_shift_ + slab); }
  int64_t FirstRowOf(size_t slab) const { return ((int64_t{1} << slab) - 1) << first_shift_; }
  size_t LastSlabUsedBytes() const {
    return (row_count_ - FirstRowOf(slab_count_ - 1)) * row_bytes_;
  }
  // Extends huge pages over the last slab as it fills. Called after a row is added.
  void AdvanceHugePages();
  // Null `elements` stand for empty strings.
  void StoreStrings(RowNumber row, const std::byte* elements);

  const bool is_string_;
  const int64_t width_;
  const int64_t row_bytes_;
  const int first_shift_;
  std::array<std::byte*, 33> slabs_ = {};
  size_t slab_count_ = 0;
  size_t huge_bytes_ = 0;  // How much of the last slab has been switched to huge pages.
  // Resetting this cancels the madvise calls that are still queued on the background thread.
  std::shared_ptr<char> wants_pages_;
  int64_t row_count_ = 0;
  int64_t most_rows_ = 0;  // The peak of row_count_.
  int64_t text_bytes_ = 0;
  SmallHeap texts_;
  int64_t rows_to_pack_ = 0;  // Packing goes from the last row to the first.
};

}  // namespace tensoryard
