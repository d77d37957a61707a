#include "tensor/shape.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "tensor/status.h"

namespace tensoryard {

absl::Status CheckShape(Dims shape) {
  if (shape.size() > kMaxRank) {
    return Invalid("a shape may have at most %d axes, got %d", kMaxRank, shape.size());
  }
  int64_t product = 1;
  for (const int64_t size : shape) {
    if (size < 0) return Invalid("sizes must not be negative, got shape %s", ShapeString(shape));
    product = SaturatingProduct(product, std::max<int64_t>(size, 1));
  }
  if (product > int64_t{1} << 56) {
    return Invalid("a shape's sizes may multiply to at most 2^56, got %s", ShapeString(shape));
  }
  return absl::OkStatus();
}

Shape Concat(Dims first, Dims second) {
  Shape shape = ToShape(first);
  shape.insert(shape.end(), second.begin(), second.end());
  return shape;
}

std::string ShapeString(Dims shape) {
  constexpr size_t kShownAxes = 16;
  return absl::StrCat("[", absl::StrJoin(shape.subspan(0, kShownAxes), ","),
                      shape.size() > kShownAxes ? ",...]" : "]");
}

std::string SpecString(DType dtype, Dims shape) {
  return absl::StrCat(DTypeName(dtype), ShapeString(shape));
}

}  // namespace tensoryard
