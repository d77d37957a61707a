// From a run-time dtype to a C++ element type. Slow to compile: include it from .cc files only.
#pragma once

#include <complex>
#include <cstdlib>
#include <type_traits>

#include "tensor/dtype.h"
#include "tensor/float16.h"

namespace tensoryard {

template <typename T>
concept HalfElement = std::is_same_v<T, Float16> || std::is_same_v<T, Bfloat16>;
template <typename T>
concept FloatElement = std::is_floating_point_v<T> || HalfElement<T>;
template <typename T>
concept IntegerElement = std::is_integral_v<T> && !std::is_same_v<T, bool>;
template <typename T>
concept ComplexElement =
    std::is_same_v<T, std::complex<float>> || std::is_same_v<T, std::complex<double>>;

// Returns `visit.operator()<T>()`, where T is the element type of `dtype`.
template <typename Visitor>
decltype(auto) Dispatch(DType dtype, Visitor&& visit) {
  switch (dtype) {
    // clang-format off
    case DType::kBool: return visit.template operator()<bool>();
    case DType::kInt8: return visit.template operator()<int8_t>();
    case DType::kInt16: return visit.template operator()<int16_t>();
    case DType::kInt32: return visit.template operator()<int32_t>();
    case DType::kInt64: return visit.template operator()<int64_t>();
    case DType::kUint8: return visit.template operator()<uint8_t>();
    case DType::kUint16: return visit.template operator()<uint16_t>();
    case DType::kUint32: return visit.template operator()<uint32_t>();
    case DType::kUint64: return visit.template operator()<uint64_t>();
    case DType::kFloat16: return visit.template operator()<Float16>();
    case DType::kBfloat16: return visit.template operator()<Bfloat16>();
    case DType::kFloat32: return visit.template operator()<float>();
    case DType::kFloat64: return visit.template operator()<double>();
    case DType::kComplex64: return visit.template operator()<std::complex<float>>();
    case DType::kComplex128: return visit.template operator()<std::complex<double>>();
    case DType::kString: return visit.template operator()<absl::string_view>();
      // clang-format on
  }
  std::abort();
}

}  // namespace tensoryard
