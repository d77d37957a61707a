// What the ops that touch no resource share.
#pragma once

#include <string>

#include "kernels/op_context.h"
#include "tensor/strided.h"

namespace tensoryard {

// The bytes of all of an op's inputs.
int64_t InputBytes(const OpContext& ctx);

// A kernel from a function of the context that gives a tensor or Outputs. With `kCanGrow`, its
// outputs may be far larger than its inputs.
template <auto kCompute, bool kCanGrow = false>
absl::Status Pure(OpContext& ctx) {
  return ctx.Compute(kCanGrow ? INT64_MAX : InputBytes(ctx), [&ctx]() -> absl::StatusOr<Outputs> {
    if constexpr (std::is_same_v<decltype(kCompute(ctx)), absl::StatusOr<Tensor>>) {
      return OneOutput(kCompute(ctx));
    } else {
      return kCompute(ctx);
    }
  });
}

inline OpDef StatelessOp(std::string name) { return OpDef(std::move(name)).Stateless(); }

// The sizes that an int32 or int64 input lists, unchecked.
absl::StatusOr<Shape> ShapeInput(const OpContext& ctx, absl::string_view name);
// An input of any integer dtype, as int64.
absl::StatusOr<Tensor> WideIntegers(const OpContext& ctx, absl::string_view name);

absl::StatusOr<Shape> BroadcastShapes(Dims first, Dims second);
absl::Status CheckSameDType(const Tensor& first, const Tensor& second);
// An axis from -`rank` to `rank` - 1, counted from the front.
absl::StatusOr<int64_t> Axis(int64_t axis, size_t rank);

// Floats are cut toward zero and clamped, and NaN gives 0. Integers wrap.
absl::StatusOr<Tensor> Cast(const Tensor& tensor, DType dtype, const Allocator& allocator);

// Tensors of one dtype and shape, along a new first axis. There must be one at least.
absl::StatusOr<Tensor> Stack(absl::Span<const Tensor> parts, const Allocator& allocator);
// Entry `index` of the first axis, which it shares.
Tensor Row(const Tensor& tensor, int64_t index);

}  // namespace tensoryard
