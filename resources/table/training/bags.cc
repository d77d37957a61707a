#include "resources/table/training/bags.h"

#include <cmath>
#include <numeric>

#include "resources/table/training/row_optimizers.h"

namespace tensoryard {

absl::StatusOr<Bags> Bags::Of(Dims batch, const std::optional<Pooling>& pooling) {
  Bags bags;
  bags.shape_ = ToShape(batch);
  bags.key_count_ = NumElements(batch);
  if (!pooling) return bags;
  bags.pooling_ = *pooling;
  bags.is_pooled_ = true;
  if (const std::optional<Tensor>& weights = pooling->weights) {
    if (weights->dtype() != DType::kFloat32 || weights->shape() != bags.shape_) {
      return Invalid("weights must be %s, one for each key, got %s",
                     SpecString(DType::kFloat32, batch), weights->spec());
    }
    if (!BestRowKernels().all_below(weights->values<float>().data(), weights->size(), INFINITY)) {
      return Invalid("weights must be finite, got a NaN or an infinity");
    }
  }
  if (pooling->offsets) {
    TY_RETURN_IF_ERROR(bags.CheckOffsets());
    bags.shape_ = pooling->bag_shape.value_or(pooling->offsets->shape());
    return bags;
  }
  if (batch.empty()) return Invalid("pooling needs keys with an axis to pool over, got one key");
  bags.bag_size_ = batch.back();
  bags.shape_.pop_back();
  return bags;
}

absl::Status Bags::CheckOffsets() const {
  const Tensor& offsets = *pooling_.offsets;
  if (offsets.rank() != 1 ||
      (offsets.dtype() != DType::kInt32 && offsets.dtype() != DType::kInt64)) {
    return Invalid("offsets must be an int32 or int64 vector, got %s", offsets.spec());
  }
  if (shape_.size() != 1) {
    return Invalid("with offsets the keys must be a vector, got shape %s", ShapeString(shape_));
  }
  if (Start(0) != 0) {
    return offsets.size() == 0 ? Invalid("offsets is empty, so the %d keys have no bag", key_count_)
                               : Invalid("offsets must start at 0, got %d", Start(0));
  }
  for (int64_t bag = 1; bag < offsets.size(); ++bag) {
    if (Start(bag) < Start(bag - 1) || Start(bag) > key_count_) {
      return Invalid("offsets must rise to at most %d, the number of keys, but %d follows %d",
                     key_count_, Start(bag), Start(bag - 1));
    }
  }
  return absl::OkStatus();
}

int64_t Bags::Start(int64_t bag) const {
  if (!pooling_.offsets) return bag * bag_size_;
  const Tensor& offsets = *pooling_.offsets;
  if (bag == offsets.size()) return key_count_;
  return offsets.dtype() == DType::kInt64 ? offsets.values<int64_t>()[bag]
                                          : offsets.values<int32_t>()[bag];
}

float Bags::MeanScale(int64_t begin, int64_t end) const {
  double total = end - begin;
  if (pooling_.weights) {
    const float* weights = pooling_.weights->values<float>().data();
    total = std::accumulate(weights + begin, weights + end, 0.0);
  }
  return total == 0 ? 0 : 1 / total;
}

}  // namespace tensoryard
