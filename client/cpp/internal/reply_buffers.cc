#include "client/cpp/internal/reply_buffers.h"

#include <bit>
#include <deque>
#include <mutex>
#include <optional>
#include <vector>

#include "tensor/status.h"

namespace tensoryard::client {
namespace {

constexpr int64_t kSmallestBlock = 64 << 10;  // malloc reuses smaller ones by itself.
constexpr int64_t kLargestBlock = 16 << 20;
// Blocks that are in use count too, and the oldest are forgotten first.
constexpr int64_t kMostBlockBytes = 32 << 20;
constexpr size_t kMostBlocks = 64;

class Blocks {
 public:
  // Removes and returns the most recently used block of `size` that no tensor shares.
  std::optional<Tensor> TakeFree(int64_t size) {
    const std::lock_guard lock(mu_);
    for (auto block = blocks_.end(); block != blocks_.begin();) {
      --block;
      if (block->size() != size || block->IsShared()) continue;
      Tensor taken = std::move(*block);
      blocks_.erase(block);
      bytes_ -= size;
      return taken;
    }
    return std::nullopt;
  }

  void Keep(const Tensor& block) {
    std::vector<Tensor> forgotten;  // Freed outside the lock.
    const std::lock_guard lock(mu_);
    blocks_.push_back(block);
    bytes_ += block.size();
    for (; bytes_ > kMostBlockBytes || blocks_.size() > kMostBlocks; blocks_.pop_front())
      bytes_ -= forgotten.emplace_back(std::move(blocks_.front())).size();
  }

 private:
  std::mutex mu_;              // Guards the rest.
  std::deque<Tensor> blocks_;  // The most recently used block is last.
  int64_t bytes_ = 0;
};

}  // namespace

absl::StatusOr<Tensor> AllocateReply(int64_t bytes) {
  if (bytes < kSmallestBlock || bytes > kLargestBlock)
    return Tensor::Allocate(DType::kUint8, {bytes});
  static Blocks* const kBlocks = new Blocks;  // Never destroyed, since threads may outlive main.
  // Round the size up, so that replies within an eighth of each other share blocks.
  const auto step = static_cast<int64_t>(std::bit_floor(static_cast<uint64_t>(bytes)) / 8);
  const int64_t size = (bytes + step - 1) / step * step;
  std::optional<Tensor> block = kBlocks->TakeFree(size);
  if (!block) {
    TY_ASSIGN_OR_RETURN(block, Tensor::Allocate(DType::kUint8, {size}));
  }
  kBlocks->Keep(*block);
  return block->Rows(0, bytes);
}

}  // namespace tensoryard::client
