// The types of tensor elements.
#pragma once

#include <bit>
#include <complex>
#include <cstdint>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "absl/types/span.h"

namespace tensoryard {

static_assert(std::endian::native == std::endian::little, "tensors travel as their own bytes");

// The values match those of tensoryard.v1.DataType.
enum class DType : uint8_t {
  kFloat32 = 1,
  kFloat64 = 2,
  kInt32 = 3,
  kUint8 = 4,
  kInt16 = 5,
  kInt8 = 6,
  kString = 7,
  kComplex64 = 8,
  kInt64 = 9,
  kBool = 10,
  kBfloat16 = 14,
  kUint16 = 17,
  kComplex128 = 18,
  kFloat16 = 19,
  kUint32 = 22,
  kUint64 = 23,
};

absl::Span<const DType> AllDTypes();

// NumPy's name, for example "float32"; "string" for byte strings.
absl::string_view DTypeName(DType dtype);
absl::StatusOr<DType> DTypeFromName(absl::string_view name);
absl::StatusOr<DType> DTypeFromNumber(int number);

// The bytes of one element in memory. A string element is an absl::string_view.
int64_t ElementSize(DType dtype);

bool IsFloating(DType dtype);
bool IsComplex(DType dtype);

// Maps the C++ element type T to its dtype. tensor/float16.h adds the 16-bit floats.
template <typename T>
struct DTypeOf;

#define TY_DEFINE_DTYPE(Type, enumerator)              \
  template <>                                          \
  struct DTypeOf<Type> {                               \
    static constexpr DType kValue = DType::enumerator; \
  }
TY_DEFINE_DTYPE(bool, kBool);
TY_DEFINE_DTYPE(int8_t, kInt8);
TY_DEFINE_DTYPE(int16_t, kInt16);
TY_DEFINE_DTYPE(int32_t, kInt32);
TY_DEFINE_DTYPE(int64_t, kInt64);
TY_DEFINE_DTYPE(uint8_t, kUint8);
TY_DEFINE_DTYPE(uint16_t, kUint16);
TY_DEFINE_DTYPE(uint32_t, kUint32);
TY_DEFINE_DTYPE(uint64_t, kUint64);
TY_DEFINE_DTYPE(float, kFloat32);
TY_DEFINE_DTYPE(double, kFloat64);
TY_DEFINE_DTYPE(std::complex<float>, kComplex64);
TY_DEFINE_DTYPE(std::complex<double>, kComplex128);
TY_DEFINE_DTYPE(absl::string_view, kString);

}  // namespace tensoryard
