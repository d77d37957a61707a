// Finds NaNs and infinities in a tensor.
#pragma once

#include <cstring>

#include "tensor/tensor.h"

namespace tensoryard {
namespace finite_internal {

template <typename Bits>
bool HasFullExponent(const Tensor& tensor, Bits exponent) {
  Bits found = 0;
  const std::byte* data = tensor.data();
  for (int64_t i = 0, size = tensor.size(); i < size; ++i) {
    Bits bits = 0;
    std::memcpy(&bits, data + i * sizeof(Bits), sizeof(Bits));
    found |= (bits & exponent) == exponent;
  }
  return found != 0;
}

}  // namespace finite_internal

// Whether any element is NaN or infinite. Always false for complex and non-floating dtypes.
inline bool HasNanOrInfinity(const Tensor& tensor) {
  using finite_internal::HasFullExponent;
  switch (tensor.dtype()) {
    case DType::kFloat16:
      return HasFullExponent<uint16_t>(tensor, 0x7c00);
    case DType::kBfloat16:
      return HasFullExponent<uint16_t>(tensor, 0x7f80);
    case DType::kFloat32:
      return HasFullExponent<uint32_t>(tensor, 0x7f800000);
    case DType::kFloat64:
      return HasFullExponent<uint64_t>(tensor, 0x7ff0000000000000);
    default:
      return false;
  }
}

}  // namespace tensoryard
