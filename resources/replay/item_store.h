// Where a replay buffer keeps its items' components.
#pragma once

#include <cstdint>
#include <deque>
#include <memory>
#include <vector>

#include "tensor/value.h"

namespace tensoryard {

// The items with consecutive *serials*, which count all that were ever added. They lie in blocks,
// so that an item costs no memory beyond its elements however few are added at a time. An item
// never changes or moves, so a copy of the store shares the blocks and stays valid. Not
// thread-safe.
class ItemStore {
 public:
  struct Block {
    TensorList columns;  // One for each component. The first axis runs over the items.
    TensorList texts;    // The added tensors that the columns' strings point into.
  };
  using Blocks = std::vector<std::shared_ptr<Block>>;

  // Allocates what Append needs for `batch`, whose first item has the serial `first`. `follows`
  // says that the store will have the item before that.
  static absl::StatusOr<Blocks> AllocateFor(const TensorList& batch, int64_t first, bool follows,
                                            int64_t capacity, const Allocator& allocator);

  void Append(const TensorList& batch, int64_t first, const Blocks& fresh);
  // Moves the blocks that have only items before `serial` into `dropped`.
  void DropBefore(int64_t serial, Blocks& dropped);

  // Returns the columns that have the item, and its row in them.
  std::pair<const TensorList*, int64_t> Locate(int64_t serial) const {
    return {&blocks_[serial / per_block_ - first_block_]->columns, serial % per_block_};
  }
  // Copies or views of the items from `first` on, up to `end`, one block's end, or about
  // `max_bytes`.
  absl::StatusOr<TensorList> Read(int64_t first, int64_t end, int64_t max_bytes,
                                  const Allocator& allocator) const;

  int64_t bytes() const { return bytes_; }

 private:
  std::deque<std::shared_ptr<Block>> blocks_;
  int64_t per_block_ = 1;
  int64_t first_block_ = 0;
  int64_t bytes_ = 0;
};

// The size of one entry along the first axis of `tensor`, without any text.
inline int64_t RowBytes(const Tensor& tensor) {
  return NumElements(Dims(tensor.shape()).subspan(1)) * ElementSize(tensor.dtype());
}

}  // namespace tensoryard
