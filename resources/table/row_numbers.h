#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "absl/container/btree_set.h"
#include "resources/table/column.h"

namespace tensoryard {

// Which row numbers of a store are in use. Not thread-safe.
//
// Rows never move, since scans go by their numbers. So memory goes back by blocks of adjacent rows
// that are all free, and the holes in the other blocks are filled first.
class RowNumbers {
 public:
  struct Range {
    int64_t begin = 0;
    int64_t end = 0;
  };

  explicit RowNumbers(int64_t row_bytes);

  int64_t size() const { return size_; }
  // Free numbers that still take memory.
  int64_t holes() const { return holes_; }
  // One past the highest number that has ever been taken.
  int64_t end() const { return end_; }
  int64_t bytes() const;

  bool IsLive(int64_t row) const { return (live_[row / 64] >> row % 64 & 1) != 0; }

  RowNumber Take();
  // Gives free rows around it if their memory can go now.
  std::optional<Range> Free(RowNumber row);

 private:
  int64_t block_rows() const { return int64_t{1} << block_shift_; }
  int64_t RowsIn(int64_t block) const;

  const int block_shift_;
  int64_t size_ = 0;
  int64_t holes_ = 0;
  int64_t end_ = 0;
  std::vector<uint64_t> live_;         // A bit for each row.
  std::vector<uint32_t> live_counts_;  // For each block.
  absl::btree_set<int64_t> blocks_with_holes_;
  absl::btree_set<int64_t> returned_blocks_;
};

}  // namespace tensoryard
