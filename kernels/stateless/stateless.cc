#include "kernels/stateless/stateless.h"

#include <algorithm>
#include <limits>

#include "tensor/dispatch.h"

namespace tensoryard {
namespace {

template <typename To, typename From>
To Convert(From value) {
  if constexpr (HalfElement<From>) {
    return Convert<To>(static_cast<float>(value));
  } else if constexpr (std::is_same_v<To, bool>) {
    return value != From();
  } else if constexpr (ComplexElement<From> && !ComplexElement<To>) {
    return Convert<To>(value.real());
  } else if constexpr (HalfElement<To>) {
    return To(static_cast<float>(value));
  } else if constexpr (ComplexElement<To> && !ComplexElement<From>) {
    return To(static_cast<typename To::value_type>(value));
  } else if constexpr (IntegerElement<To> && std::is_floating_point_v<From>) {
    using Limits = std::numeric_limits<To>;
    if (value >= static_cast<From>(Limits::max())) return Limits::max();
    if (value <= static_cast<From>(Limits::min())) return Limits::min();
    return std::isnan(value) ? To{0} : static_cast<To>(value);
  } else {
    return static_cast<To>(value);
  }
}

template <typename To, typename From>
void ConvertAll(const std::byte* from, std::byte* to, int64_t count) {
  if constexpr (!std::is_same_v<From, absl::string_view> &&
                !std::is_same_v<To, absl::string_view>) {
    std::transform(reinterpret_cast<const From*>(from), reinterpret_cast<const From*>(from) + count,
                   reinterpret_cast<To*>(to), [](From value) { return Convert<To>(value); });
  }
}

}  // namespace

int64_t InputBytes(const OpContext& ctx) {
  int64_t bytes = 0;
  for (const OpCall::Input& input : ctx.call().inputs) {
    if (const auto* tensor = std::get_if<Tensor>(&input)) bytes += tensor->HeldBytes();
    if (const auto* list = std::get_if<TensorList>(&input)) {
      for (const Tensor& tensor : *list) bytes += tensor.HeldBytes();
    }
  }
  return bytes;
}

absl::StatusOr<Shape> ShapeInput(const OpContext& ctx, absl::string_view name) {
  TY_ASSIGN_OR_RETURN(const auto sizes, ctx.IntegersInput(name, kMaxRank));
  return ToShape(sizes);
}

absl::StatusOr<Tensor> WideIntegers(const OpContext& ctx, absl::string_view name) {
  const Tensor& tensor = ctx.input(name);
  const DType dtype = tensor.dtype();
  if (IsFloating(dtype) || IsComplex(dtype) || dtype == DType::kBool)
    return Invalid("%s must be integers, got %s", name, tensor.spec());
  return Cast(tensor, DType::kInt64, ctx.allocator());
}

absl::StatusOr<Shape> BroadcastShapes(Dims first, Dims second) {
  Shape shape = ToShape(first.size() >= second.size() ? first : second);
  const Dims other = first.size() >= second.size() ? second : first;
  for (size_t i = 0; i < other.size(); ++i) {
    int64_t& size = shape[shape.size() - other.size() + i];
    if (size != other[i] && size != 1 && other[i] != 1) {
      return Invalid("the shapes %s and %s do not broadcast", ShapeString(first),
                     ShapeString(second));
    }
    if (size == 1) size = other[i];
  }
  TY_RETURN_IF_ERROR(CheckShape(shape));
  return shape;
}

absl::Status CheckSameDType(const Tensor& first, const Tensor& second) {
  if (first.dtype() == second.dtype()) return absl::OkStatus();
  return Invalid("expected one dtype, got %s and %s", first.spec(), second.spec());
}

absl::StatusOr<int64_t> Axis(int64_t axis, size_t rank) {
  const auto count = static_cast<int64_t>(rank);
  if (axis < -count || axis >= count) return Invalid("there is no axis %d among %d", axis, count);
  return axis < 0 ? axis + count : axis;
}

absl::StatusOr<Tensor> Cast(const Tensor& tensor, DType dtype, const Allocator& allocator) {
  if (tensor.dtype() == dtype) return tensor;
  if (tensor.dtype() == DType::kString || dtype == DType::kString) {
    return Invalid("cannot cast %s to %s", tensor.spec(), DTypeName(dtype));
  }
  TY_ASSIGN_OR_RETURN(Tensor result, Tensor::Allocate(dtype, tensor.shape(), allocator));
  const auto convert = Dispatch(tensor.dtype(), [&]<typename From>() {
    return Dispatch(dtype, []<typename To>() { return &ConvertAll<To, From>; });
  });
  convert(tensor.data(), result.mutable_data(), tensor.size());
  return result;
}

absl::StatusOr<Tensor> Stack(absl::Span<const Tensor> parts, const Allocator& allocator) {
  const Tensor& first = parts.front();
  for (const Tensor& part : parts) {
    if (part.dtype() == first.dtype() && part.shape() == first.shape()) continue;
    return Invalid("cannot stack %s with %s", first.spec(), part.spec());
  }
  const Shape shape = Concat({std::ssize(parts)}, first.shape());
  if (parts.size() == 1) return first.Reshape(shape);
  if (const std::optional<Tensor> shared = Tensor::Rejoin(parts)) return shared->Reshape(shape);
  TY_ASSIGN_OR_RETURN(Tensor whole, Tensor::Allocate(first.dtype(), shape, allocator));
  std::byte* next = whole.mutable_data();
  for (const Tensor& part : parts) next = std::copy_n(part.data(), first.data_bytes(), next);
  return std::move(whole).OwnText(allocator);
}

Tensor Row(const Tensor& tensor, int64_t index) {
  return tensor.Rows(index, index + 1).Reshape(Dims(tensor.shape()).subspan(1)).value();
}

}  // namespace tensoryard
