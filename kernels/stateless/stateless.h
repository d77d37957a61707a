// Helpers for the stateless ops, which compute on tensors and touch no resource.
#pragma once

#include <string>

#include "kernels/op_context.h"
#include "tensor/arithmetic.h"
#include "tensor/strided.h"

namespace tensoryard {

// The bytes of all of an op's inputs.
int64_t InputBytes(const OpContext& ctx);

// Makes a kernel of `kCompute`, which takes the context and returns a tensor or Outputs. Set
// `kCanGrow` if the outputs may be far larger than the inputs; the op then always runs as long
// work.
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

// Reads an int32 or int64 input as a shape. The caller must still validate the sizes.
absl::StatusOr<Shape> ShapeInput(const OpContext& ctx, absl::string_view name);
// An input of any integer dtype, as int64.
absl::StatusOr<Tensor> WideIntegers(const OpContext& ctx, absl::string_view name);

absl::StatusOr<Shape> BroadcastShapes(Dims first, Dims second);
absl::Status CheckSameDType(const Tensor& first, const Tensor& second);
// Turns an axis from -`rank` to `rank` - 1 into one counted from the front. Fails for any other.
absl::StatusOr<int64_t> Axis(int64_t axis, size_t rank);

// Stacks tensors of one dtype and shape along a new first axis. `parts` must not be empty.
absl::StatusOr<Tensor> Stack(absl::Span<const Tensor> parts, const Allocator& allocator);
// Entry `index` of the first axis. It shares the tensor's memory.
Tensor Row(const Tensor& tensor, int64_t index);

}  // namespace tensoryard
