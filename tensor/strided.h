// Strided slices and broadcasting.
#pragma once

#include <cstddef>
#include <cstdint>

#include "absl/status/statusor.h"
#include "tensor/tensor.h"

namespace tensoryard {

// A slice as TensorFlow's StridedSlice spells it. Bit i of a mask describes entry i of the three
// vectors; docs/variables.md gives the rules.
struct SliceSpec {
  Shape begin;
  Shape end;
  Shape strides;
  int64_t begin_mask = 0;
  int64_t end_mask = 0;
  int64_t ellipsis_mask = 0;
  int64_t new_axis_mask = 0;
  int64_t shrink_axis_mask = 0;
};

inline constexpr size_t kMaxSliceEntries = 31;

// Picks elements of a flat array: index i is element `offset + dot(i, strides)`.
struct StridedView {
  Shape shape;
  Shape strides;
  int64_t offset = 0;
};

// A view of all of a row-major tensor of `shape`.
StridedView WholeView(Dims shape);

// The part of a row-major tensor of `shape` that `slice` selects.
absl::StatusOr<StridedView> SliceView(Dims shape, const SliceSpec& slice);

// A row-major tensor of `shape`, repeated to fill `target`. Extra leading 1s are dropped.
absl::StatusOr<StridedView> BroadcastView(Dims shape, Dims target);

// Copies between two views of one shape, which must not overlap.
void CopyStrided(int64_t element_size, const std::byte* source, const StridedView& from,
                 std::byte* destination, const StridedView& to);

// A copy of the part of `tensor` that `view` picks.
absl::StatusOr<Tensor> Extract(const Tensor& tensor, const StridedView& view,
                               const Allocator& allocator);

// Returns `tensor` repeated to fill `shape`, without a copy if it already has that shape.
absl::StatusOr<Tensor> Broadcast(const Tensor& tensor, Dims shape, const Allocator& allocator);

}  // namespace tensoryard
