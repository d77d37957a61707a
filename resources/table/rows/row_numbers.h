// The allocator of a RowStore's row numbers.
#pragma once

#include <cstdint>
#include <deque>
#include <vector>

#include "resources/table/rows/column.h"

namespace tensoryard {

// Which row numbers of a store are in use. A *hole* is a free number below the end. Not
// thread-safe.
class RowNumbers {
 public:
  int64_t size() const { return size_; }
  int64_t holes() const { return end_ - size_; }
  // One past the highest number that has memory.
  int64_t end() const { return end_; }
  int64_t bytes() const;
  bool IsLive(int64_t row) const { return row < end_ && (live_[row / 64] >> row % 64 & 1) != 0; }

  // Allocates a number: a hole if there is one, and otherwise end(), which then grows by one.
  RowNumber Take();
  void Free(RowNumber row);
  // Brings the end down to just past the last number that is in use.
  void Trim();

 private:
  int64_t size_ = 0;
  int64_t end_ = 0;
  std::vector<uint64_t> live_;  // A bit for each row.
  // Every hole, and numbers that Trim has since left beyond the end.
  std::deque<RowNumber> freed_;
};

}  // namespace tensoryard
