#include "kernels/stateless/stateless.h"

#include <algorithm>

namespace tensoryard {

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
