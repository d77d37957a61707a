#include "resources/table/row_numbers.h"

#include <algorithm>
#include <bit>

namespace tensoryard {
namespace {

constexpr uint64_t kMaxBlockBytes = 256 << 10;

}  // namespace

RowNumbers::RowNumbers(int64_t row_bytes)
    : block_shift_(std::bit_width(kMaxBlockBytes / 2 / row_bytes)) {}

int64_t RowNumbers::bytes() const {
  return live_.capacity() * sizeof(uint64_t) +
         live_counts_.capacity() * (sizeof(uint32_t) + 2 * sizeof(int64_t));
}

int64_t RowNumbers::RowsIn(int64_t block) const {
  return std::min(block_rows(), end_ - (block << block_shift_));
}

RowNumber RowNumbers::Take() {
  if (holes_ == 0 && !returned_blocks_.empty()) {
    blocks_with_holes_.insert(returned_blocks_.extract(returned_blocks_.begin()).value());
    holes_ = block_rows();
  }
  int64_t row = end_;
  if (holes_ == 0) {
    if (row % 64 == 0) live_.push_back(0);
    if (row % block_rows() == 0) live_counts_.push_back(0);
    ++end_;
  } else {
    const int64_t block = *blocks_with_holes_.begin();
    row = block << block_shift_;
    while (IsLive(row)) row += std::countr_one(live_[row / 64] >> row % 64);
    if (live_counts_[block] + 1 == RowsIn(block)) blocks_with_holes_.erase(block);
    --holes_;
  }
  live_[row / 64] |= uint64_t{1} << row % 64;
  ++live_counts_[row >> block_shift_];
  ++size_;
  return row;
}

std::optional<RowNumbers::Range> RowNumbers::Free(RowNumber row) {
  const int64_t block = int64_t{row} >> block_shift_;
  live_[row / 64] &= ~(uint64_t{1} << row % 64);
  --size_;
  ++holes_;
  if (live_counts_[block]-- == RowsIn(block)) blocks_with_holes_.insert(block);
  if (live_counts_[block] > 0 || RowsIn(block) < block_rows()) return std::nullopt;
  blocks_with_holes_.erase(block);
  returned_blocks_.insert(block);
  holes_ -= block_rows();
  // With free neighbours, for the pages that it shares with them.
  return Range{(block - returned_blocks_.contains(block - 1)) << block_shift_,
               (block + 1 + returned_blocks_.contains(block + 1)) << block_shift_};
}

}  // namespace tensoryard
