#include "resources/table/rows/row_numbers.h"

namespace tensoryard {

int64_t RowNumbers::bytes() const {
  return live_.capacity() * sizeof(uint64_t) + freed_.size() * sizeof(RowNumber);
}

RowNumber RowNumbers::Take() {
  int64_t row = end_;
  for (; row >= end_ && !freed_.empty(); freed_.pop_back()) row = freed_.back();
  if (row >= end_) {
    row = end_++;
    if (row % 64 == 0) live_.push_back(0);
  }
  live_[row / 64] |= uint64_t{1} << row % 64;
  ++size_;
  return row;
}

void RowNumbers::Free(RowNumber row) {
  live_[row / 64] &= ~(uint64_t{1} << row % 64);
  --size_;
  freed_.push_back(row);
}

void RowNumbers::Trim() {
  while (end_ > 0 && !IsLive(end_ - 1)) --end_;
  live_.resize((end_ + 63) / 64);
  if (live_.size() < live_.capacity() / 4) live_.shrink_to_fit();
  if (holes() == 0 && !freed_.empty()) freed_ = std::deque<RowNumber>();
}

}  // namespace tensoryard
