#include "resources/replay/item_store.h"

#include <algorithm>

#include "tensor/status.h"

namespace tensoryard {
namespace {

int64_t HeldBytes(const TensorList& tensors) {
  int64_t bytes = 0;
  for (const Tensor& tensor : tensors) bytes += tensor.HeldBytes();
  return bytes;
}

}  // namespace

absl::StatusOr<ItemStore::Blocks> ItemStore::AllocateFor(const TensorList& batch, int64_t first,
                                                         bool follows, int64_t capacity,
                                                         const Allocator& allocator) {
  constexpr int64_t kBlockBytes = 1 << 20;
  constexpr int64_t kMaxItemsInBlock = 4096;
  int64_t item_bytes = 0;
  for (const Tensor& column : batch) item_bytes += RowBytes(column);
  // A full buffer has up to two blocks more than its items need.
  const int64_t per_block = std::max<int64_t>(
      std::min({kBlockBytes / std::max<int64_t>(item_bytes, 1), kMaxItemsInBlock, capacity / 16}),
      1);
  const int64_t last = first + batch.front().shape()[0] - 1;
  Blocks blocks(last / per_block - (follows ? (first - 1) / per_block : first / per_block - 1));
  for (std::shared_ptr<Block>& block : blocks) {
    block = std::make_shared<Block>();
    for (const Tensor& column : batch) {
      Shape shape = column.shape();
      shape[0] = per_block;
      TY_ASSIGN_OR_RETURN(block->columns.emplace_back(),
                          Tensor::Allocate(column.dtype(), shape, allocator));
    }
  }
  return blocks;
}

void ItemStore::Append(const TensorList& batch, int64_t first, const Blocks& fresh) {
  if (blocks_.empty()) {
    per_block_ = fresh.front()->columns.front().shape()[0];
    first_block_ = first / per_block_;
  }
  for (const std::shared_ptr<Block>& block : fresh)
    bytes_ += HeldBytes(blocks_.emplace_back(block)->columns);
  Block* block = nullptr;
  for (int64_t done = 0, count = 0, total = batch.front().shape()[0]; done < total; done += count) {
    block = blocks_[(first + done) / per_block_ - first_block_].get();
    const int64_t row = (first + done) % per_block_;
    count = std::min(total - done, per_block_ - row);
    for (size_t i = 0; i < batch.size(); ++i) {
      const int64_t size = RowBytes(batch[i]);
      std::copy_n(batch[i].data() + done * size, count * size,
                  block->columns[i].mutable_data() + row * size);
    }
  }
  // The last block outlives the others that point into the batch.
  for (const Tensor& column : batch) {
    if (block != nullptr && column.dtype() == DType::kString)
      bytes_ += block->texts.emplace_back(column).HeldBytes();
  }
}

void ItemStore::DropBefore(int64_t serial, Blocks& dropped) {
  for (; first_block_ < serial / per_block_; ++first_block_) {
    bytes_ -= HeldBytes(blocks_.front()->columns) + HeldBytes(blocks_.front()->texts);
    dropped.push_back(std::move(blocks_.front()));
    blocks_.pop_front();
  }
}

absl::StatusOr<TensorList> ItemStore::Read(int64_t first, int64_t end, int64_t max_bytes,
                                           const Allocator& allocator) const {
  const auto [columns, row] = Locate(first);
  int64_t count = std::min(end - first, per_block_ - row);
  for (const Tensor& column : *columns)
    count = column.Rows(row, row + count).RowsWithin(max_bytes / std::ssize(*columns));
  TensorList items;
  for (const Tensor& column : *columns) {
    const Tensor view = column.Rows(row, row + count);
    TY_ASSIGN_OR_RETURN(items.emplace_back(),
                        view.dtype() == DType::kString ? view.Clone(allocator) : view);
  }
  return items;
}

}  // namespace tensoryard
