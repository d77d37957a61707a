#include "tensor/dtype.h"

#include <array>
#include <cstdlib>
#include <string>

#include "absl/strings/match.h"
#include "absl/strings/str_join.h"
#include "base/text.h"
#include "tensor/status.h"

namespace tensoryard {
namespace {

struct Traits {
  absl::string_view name;
  int64_t size;
};

Traits TraitsOf(DType dtype) {
  switch (dtype) {
    // clang-format off
    case DType::kBool: return {"bool", 1};
    case DType::kInt8: return {"int8", 1};
    case DType::kInt16: return {"int16", 2};
    case DType::kInt32: return {"int32", 4};
    case DType::kInt64: return {"int64", 8};
    case DType::kUint8: return {"uint8", 1};
    case DType::kUint16: return {"uint16", 2};
    case DType::kUint32: return {"uint32", 4};
    case DType::kUint64: return {"uint64", 8};
    case DType::kFloat16: return {"float16", 2};
    case DType::kBfloat16: return {"bfloat16", 2};
    case DType::kFloat32: return {"float32", 4};
    case DType::kFloat64: return {"float64", 8};
    case DType::kComplex64: return {"complex64", 8};
    case DType::kComplex128: return {"complex128", 16};
    case DType::kString: return {"string", sizeof(absl::string_view)};
      // clang-format on
  }
  std::abort();
}

}  // namespace

absl::Span<const DType> AllDTypes() {
  using enum DType;
  static constexpr std::array kAll = {
      kBool,   kInt8,    kInt16,    kInt32,   kInt64,   kUint8,     kUint16,     kUint32,
      kUint64, kFloat16, kBfloat16, kFloat32, kFloat64, kComplex64, kComplex128, kString};
  return kAll;
}

absl::string_view DTypeName(DType dtype) { return TraitsOf(dtype).name; }

int64_t ElementSize(DType dtype) { return TraitsOf(dtype).size; }

absl::StatusOr<DType> DTypeFromName(absl::string_view name) {
  for (const DType dtype : AllDTypes()) {
    if (absl::EqualsIgnoreCase(name, DTypeName(dtype))) return dtype;
  }
  const auto append_name = [](std::string* out, DType dtype) {
    absl::StrAppend(out, DTypeName(dtype));
  };
  return Invalid("dtype must be one of %s, got %s", absl::StrJoin(AllDTypes(), ", ", append_name),
                 Quote(name));
}

absl::StatusOr<DType> DTypeFromNumber(int number) {
  for (const DType dtype : AllDTypes()) {
    if (static_cast<int>(dtype) == number) return dtype;
  }
  // TensorFlow's numbers for what is no array of elements.
  if (number == 20) return Invalid("a tensor cannot hold resources, such as variables or tables");
  if (number == 21)
    return Invalid("a tensor cannot hold variants, such as datasets, lists or ragged tensors");
  return Invalid("dtype must be set to a known DataType, got %d", number);
}

bool IsFloating(DType dtype) {
  using enum DType;
  return dtype == kFloat16 || dtype == kBfloat16 || dtype == kFloat32 || dtype == kFloat64;
}

bool IsComplex(DType dtype) { return dtype == DType::kComplex64 || dtype == DType::kComplex128; }

}  // namespace tensoryard
