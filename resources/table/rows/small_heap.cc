#include "resources/table/rows/small_heap.h"

#include <algorithm>
#include <cstring>

namespace tensoryard {
namespace {

// A larger array leaves mostly whole pages when it is freed.
constexpr size_t kLargestArrayBytes = 32 << 10;
constexpr int64_t kLargestBlockBytes = 1 << 20;

// The room that an array takes in a block, or 0 if it is too large for one.
int64_t PackedSize(size_t bytes) { return bytes <= kLargestArrayBytes ? (bytes + 7) / 8 * 8 : 0; }

}  // namespace

char* SmallHeap::Allocate(size_t bytes) {
  bytes_ += PackedSize(bytes);
  peak_bytes_ = std::max(peak_bytes_, bytes_);
  return new char[bytes];
}

void SmallHeap::Free(const void* array, size_t bytes) {
  bytes_ -= PackedSize(bytes);
  const auto block = BlockOf(array);
  if (block == blocks_.end()) {
    delete[] static_cast<const char*>(array);
    return;
  }
  packed_bytes_ -= PackedSize(bytes);
  if (--block->second.array_count > 0) return;
  if (open_block_ == &block->second) open_block_ = nullptr;
  block_bytes_ -= block->second.size;
  blocks_.erase(block);
}

bool SmallHeap::IsWorthFreeing(int64_t bytes) const {
  return bytes > std::max<int64_t>(bytes_ / 8, 2048);
}

void SmallHeap::BeginPacking() {
  moves_to_malloc_ = !IsWorthFreeing(2 * (peak_bytes_ - bytes_));
  peak_bytes_ = unmoved_bytes_ = bytes_;
  open_block_ = nullptr;
}

char* SmallHeap::Move(const void* array, size_t bytes) {
  if (PackedSize(bytes) == 0 || (moves_to_malloc_ && BlockOf(array) == blocks_.end()))
    return static_cast<char*>(const_cast<void*>(array));
  char* moved = moves_to_malloc_ ? new char[bytes] : AllocateInBlock(PackedSize(bytes));
  std::memcpy(moved, array, bytes);
  bytes_ += PackedSize(bytes);
  Free(array, bytes);
  return moved;
}

SmallHeap::Blocks::iterator SmallHeap::BlockOf(const void* array) {
  auto after = blocks_.upper_bound(array);
  if (after == blocks_.begin()) return blocks_.end();
  const Block& block = (--after)->second;
  return blocks_.key_comp()(array, block.start.get() + block.size) ? after : blocks_.end();
}

char* SmallHeap::AllocateInBlock(size_t bytes) {
  if (open_block_ == nullptr || open_block_->filled + bytes > open_block_->size) {
    const size_t size = std::clamp<int64_t>(unmoved_bytes_, bytes, kLargestBlockBytes);
    auto start = std::make_unique_for_overwrite<char[]>(size);
    open_block_ = &blocks_[start.get()];
    *open_block_ = {.start = std::move(start), .size = size};
    block_bytes_ += size;
  }
  unmoved_bytes_ -= bytes;
  packed_bytes_ += bytes;
  ++open_block_->array_count;
  open_block_->filled += bytes;
  return open_block_->start.get() + open_block_->filled - bytes;
}

}  // namespace tensoryard
