// Element-wise arithmetic with TensorFlow's results: integers wrap, integer division truncates,
// and 16-bit floats round after each operation.
#pragma once

#include <cstddef>
#include <cstdint>

#include "absl/status/statusor.h"
#include "tensor/tensor.h"

namespace tensoryard {

enum class BinaryOp { kAdd, kSubtract, kMultiply, kDivide, kMinimum, kMaximum };

// out[i] = left[i] OP right[i * right_step] for i < count. `right_step` is 0 or 1, and `out` may
// be `left`.
using BinaryLoop = void (*)(const std::byte* left, const std::byte* right, int64_t right_step,
                            std::byte* out, int64_t count);

// Returns the loop that applies `op` with right operands from `right`. Fails if the dtype of
// `right` has no such operation, or if `op` is an integer division and `right` contains a zero.
absl::StatusOr<BinaryLoop> SelectLoop(BinaryOp op, const Tensor& right);

// Converts to `dtype`. A float that is cast to an integer is truncated and clamped to the type's
// range, and NaN becomes 0. Integers wrap.
absl::StatusOr<Tensor> Cast(const Tensor& tensor, DType dtype, const Allocator& allocator);

}  // namespace tensoryard
