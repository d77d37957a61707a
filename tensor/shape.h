// Tensor shapes.
#pragma once

#include <cstdint>
#include <string>

#include "absl/container/inlined_vector.h"
#include "absl/status/status.h"
#include "absl/types/span.h"
#include "tensor/dtype.h"

namespace tensoryard {

// The size of each axis; empty for a scalar.
using Shape = absl::InlinedVector<int64_t, 4>;
using Dims = absl::Span<const int64_t>;

inline constexpr size_t kMaxRank = 254;

// Checks the rank, that no size is negative, and that the non-zero sizes multiply to at most
// 2^56. The byte count of any part of a shape that passes fits an int64.
absl::Status CheckShape(Dims shape);

// `shape` must have passed CheckShape.
inline int64_t NumElements(Dims shape) {
  int64_t product = 1;
  for (const int64_t size : shape) product *= size;
  return product;
}

// a * b for non-negative numbers, or INT64_MAX if that overflows.
inline int64_t SaturatingProduct(int64_t a, int64_t b) {
  int64_t product = 0;
  return __builtin_mul_overflow(a, b, &product) ? INT64_MAX : product;
}

// The length of Python's range(start, stop, step), capped at INT64_MAX. `step` must not be 0.
inline int64_t RangeLength(int64_t start, int64_t stop, int64_t step) {
  if (step > 0 ? stop <= start : stop >= start) return 0;
  const __int128 steps = (__int128{stop} - start - (step > 0 ? 1 : -1)) / step;
  return steps >= INT64_MAX ? INT64_MAX : static_cast<int64_t>(steps) + 1;
}

inline Shape ToShape(Dims dims) { return Shape(dims.begin(), dims.end()); }
Shape Concat(Dims first, Dims second);

// For example "[3,64]".
std::string ShapeString(Dims shape);
// For example "float32[3,64]".
std::string SpecString(DType dtype, Dims shape);

}  // namespace tensoryard
