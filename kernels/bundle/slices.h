// The slices in which a bundle holds a partitioned tensor.
#pragma once

#include <optional>
#include <string>

#include "kernels/bundle/index.h"

namespace tensoryard::bundle {

// A rectangular part of a tensor.
struct Box {
  static Box Whole(Dims shape) { return {Shape(shape.size(), 0), ToShape(shape)}; }
  // Fails unless `slice` lies within `shape`.
  static absl::StatusOr<Box> Of(const Slice& slice, Dims shape);

  // The elements that both boxes have, if there are any.
  std::optional<Box> Overlap(const Box& other) const;
  bool operator==(const Box&) const = default;

  Shape start;
  Shape shape;
};

// The meaning of an entry of the input `shape_and_slices`. For example, "10 4 5,2:-" is rows 5 and
// 6 of a tensor of the shape [10,4].
struct ShapeAndSlice {
  static absl::StatusOr<ShapeAndSlice> Parse(absl::string_view text);

  Shape shape;
  Slice slice;
  Box box;
};

// The key of the entry that holds `slice` of the tensor `name`. Box::Of must accept the slice.
std::string SliceKey(absl::string_view name, const Slice& slice);

}  // namespace tensoryard::bundle
