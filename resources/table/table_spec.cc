#include "resources/table/table_spec.h"

#include <algorithm>
#include <array>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "base/text.h"
#include "resources/table/quantization.h"
#include "resources/table/training/initializer.h"
#include "resources/table/training/row_optimizers.h"
#include "tensor/status.h"

namespace tensoryard {

absl::Status TableSpec::Check() const {
  if (key_dtype != DType::kInt32 && key_dtype != DType::kInt64 && key_dtype != DType::kString) {
    return Invalid("keys must be int32, int64 or string, got %s", DTypeName(key_dtype));
  }
  if (key_shape.size() > 1 || key_width() < 1 || key_width() > kMaxKeyWidth) {
    return Invalid("a key must be a scalar or a vector of 1 to %d elements, got shape %s",
                   kMaxKeyWidth, ShapeString(key_shape));
  }
  TY_RETURN_IF_ERROR(Annotate(CheckShape(value_shape), "value_shape"));
  if (value_shape.size() == kMaxRank) {
    return Invalid("value_shape must leave room for a batch axis, but has all %d", kMaxRank);
  }
  for (const Tensor& key : reserved_keys) {
    if (key.dtype() != key_dtype || key.shape() != key_shape) {
      return Invalid("empty_key and deleted_key must both be %s, got %s",
                     SpecString(key_dtype, key_shape), key.spec());
    }
  }
  if (reserved_keys.size() == 2 && reserved_keys[0] == reserved_keys[1]) {
    return Invalid("empty_key and deleted_key must differ, but both are %s",
                   KeyString(reserved_keys[0], 0));
  }
  if (is_quantized() && (value_dtype != DType::kFloat32 || value_width() == 0)) {
    return Invalid("quantization needs rows of one or more float32, but they are %s",
                   SpecString(value_dtype, value_shape));
  }
  if (settings.optimizer != RowOptimizer::kNone)
    TY_RETURN_IF_ERROR(CheckHasArithmetic("an optimizer"));
  if (settings.initializer == Initializer::kNone) return absl::OkStatus();
  TY_RETURN_IF_ERROR(CheckHasArithmetic("an initializer"));
  if (static_cast<float>(InitialBound(settings)) < OverflowBound(value_dtype))
    return absl::OkStatus();
  return Invalid("the initializer can give %g, which %s cannot hold", InitialBound(settings),
                 DTypeName(value_dtype));
}

TableSpec TableSpec::Stored() const {
  TableSpec stored = *this;
  if (!is_quantized()) return stored;
  stored.value_dtype = DType::kUint8;
  stored.value_shape = {QuantizedBytes(value_width())};
  stored.settings.quantization = Quantization::kNone;
  return stored;
}

absl::Status TableSpec::CheckHasArithmetic(absl::string_view what) const {
  if (HasRowKernels(value_dtype) && value_width() > 0) return absl::OkStatus();
  return Invalid("%s needs rows of one or more float32, float16 or bfloat16, but they are %s", what,
                 SpecString(value_dtype, value_shape));
}

OptimizerSlotLayout TableSpec::optimizer_slot_layout() const {
  OptimizerSlotLayout layout = OptimizerSlotsFor(settings, value_width());
  layout.width += counts_steps();
  return layout;
}

absl::StatusOr<Shape> TableSpec::BatchShape(const Tensor& keys) const {
  const Dims shape = keys.shape();
  if (keys.dtype() != key_dtype) {
    return Invalid("keys must be %s, got %s", DTypeName(key_dtype), keys.spec());
  }
  if (!key_shape.empty() && (shape.empty() || shape.back() != key_shape.front())) {
    return Invalid("keys must be %s[...,%d], got %s", DTypeName(key_dtype), key_shape.front(),
                   keys.spec());
  }
  return ToShape(shape.first(shape.size() - key_shape.size()));
}

absl::StatusOr<Shape> TableSpec::BatchShape(const Tensor& keys, const Tensor& values) const {
  TY_ASSIGN_OR_RETURN(Shape batch, BatchShape(keys));
  const Shape expected = Concat(batch, value_shape);
  if (values.dtype() != value_dtype || values.shape() != expected) {
    return Invalid("values must be %s for keys %s, got %s", SpecString(value_dtype, expected),
                   keys.spec(), values.spec());
  }
  return batch;
}

bool TableSpec::IsReserved(const Tensor& keys, int64_t i) const {
  const std::byte* key = keys.data() + i * key_width() * ElementSize(key_dtype);
  return std::ranges::any_of(reserved_keys, [&](const Tensor& reserved) {
    return ElementsEqual(key_dtype, key, reserved.data(), key_width());
  });
}

std::string TableSpec::KeyString(const Tensor& keys, int64_t i) const {
  std::vector<std::string> parts;
  for (int64_t at = i * key_width(); at < (i + 1) * key_width() && parts.size() < 8; ++at) {
    parts.push_back(key_dtype == DType::kString  ? Quote(keys.values<absl::string_view>()[at])
                    : key_dtype == DType::kInt32 ? absl::StrCat(keys.values<int32_t>()[at])
                                                 : absl::StrCat(keys.values<int64_t>()[at]));
  }
  return key_shape.empty() ? parts.front() : absl::StrCat("[", absl::StrJoin(parts, ","), "]");
}

absl::Status TableSpec::CheckSameLayout(const TableSpec& wanted, const Attrs& given,
                                        bool compare_shapes) const {
  std::vector<std::string> differences;
  const auto compare = [&](absl::string_view name, absl::string_view has, absl::string_view asked) {
    differences.push_back(absl::StrCat(name, " ", has, ", not ", asked));
  };
  if (key_dtype != wanted.key_dtype) {
    compare("key_dtype", DTypeName(key_dtype), DTypeName(wanted.key_dtype));
  }
  if (compare_shapes && key_shape != wanted.key_shape) {
    compare("key_shape", ShapeString(key_shape), ShapeString(wanted.key_shape));
  }
  if (value_dtype != wanted.value_dtype) {
    compare("value_dtype", DTypeName(value_dtype), DTypeName(wanted.value_dtype));
  }
  if (compare_shapes && value_shape != wanted.value_shape) {
    compare("value_shape", ShapeString(value_shape), ShapeString(wanted.value_shape));
  }
  std::ranges::move(settings.Differences(wanted.settings, given), std::back_inserter(differences));
  if (wanted.is_sharded() && !is_sharded()) compare("sharded", "false", "true");
  if (differences.empty()) return absl::OkStatus();
  return Invalid("it exists with %s", absl::StrJoin(differences, "; "));
}

Attrs TableSpec::ToAttrs() const {
  static constexpr std::array kTypeNames = {"mutable", "dense", "static"};
  Attrs attrs = settings.ToAttrs();
  attrs.insert({{"type", std::string(kTypeNames[static_cast<size_t>(type)])},
                {"key_dtype", key_dtype},
                {"key_shape", PartialShape{key_shape}},
                {"value_dtype", value_dtype},
                {"value_shape", PartialShape{value_shape}}});
  if (is_sharded()) attrs["sharded"] = true;
  return attrs;
}

}  // namespace tensoryard
