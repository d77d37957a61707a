// Pooling: dividing a lookup's keys into *bags*, each of which is reduced to one row.
#pragma once

#include <cstdint>
#include <optional>

#include "absl/status/statusor.h"
#include "base/cancellation.h"
#include "tensor/status.h"
#include "tensor/tensor.h"

namespace tensoryard {

// The caller's options for a pooled lookup.
struct Pooling {
  // An int32 or int64 vector: where each bag starts among the keys, which are then a vector too.
  // Without it, a bag is the last axis of the keys.
  std::optional<Tensor> offsets;
  std::optional<Tensor> weights;  // float32, one for each key.
  bool is_mean = false;           // Divides by the sum of the weights.
  bool keeps_float32 = false;     // The sums of 16-bit rows are not rounded to the rows' dtype.
  // With `offsets`: the shape of the bags in the result. The default is the shape of `offsets`.
  std::optional<Shape> bag_shape;
};

// The keys of a call, divided into bags: runs of consecutive keys that each give one row.
class Bags {
 public:
  // Checks `pooling` against keys of shape `batch`. Without `pooling`, each key is its own bag.
  static absl::StatusOr<Bags> Of(Dims batch, const std::optional<Pooling>& pooling);

  bool is_pooled() const { return is_pooled_; }
  bool keeps_float32() const { return pooling_.keeps_float32; }
  const Shape& shape() const { return shape_; }

  // Calls `visit(bag, key, factor)` for each key in order. A bag's row is the sum of its keys' rows
  // times their factors. Stops with an error if the current work is cancelled.
  template <typename Visitor>
  absl::Status ForEachKey(Visitor visit) const {
    constexpr int64_t kKeysPerCheck = 4096;
    const float* weights = pooling_.weights ? pooling_.weights->values<float>().data() : nullptr;
    for (int64_t bag = 0, begin = 0; begin < key_count_; ++bag) {
      const int64_t end = Start(bag + 1);
      const float scale = pooling_.is_mean ? MeanScale(begin, end) : 1;
      for (; begin < end; ++begin) {
        if ((begin + 1) % kKeysPerCheck == 0) TY_RETURN_IF_ERROR(CurrentWork::CheckWanted());
        visit(bag, begin, weights ? weights[begin] * scale : scale);
      }
    }
    return absl::OkStatus();
  }

 private:
  absl::Status CheckOffsets() const;
  int64_t Start(int64_t bag) const;
  float MeanScale(int64_t begin, int64_t end) const;

  Pooling pooling_;
  bool is_pooled_ = false;
  Shape shape_;
  int64_t key_count_ = 0;
  int64_t bag_size_ = 1;  // Keys per bag, when there are no offsets.
};

}  // namespace tensoryard
