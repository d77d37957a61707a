// How a variable is stored.
#include "resources/variable/variable.h"
#include "resources/variable/variable_effect.h"

namespace tensoryard {
namespace {

constexpr uint32_t kSpecType = 1;
enum EffectType : uint32_t { kWhole = 1, kZeros = 2, kView = 3, kRows = 4 };

[[maybe_unused]] const bool kRegistered = Resource::RegisterKind(Variable::kKind, Variable::Decode);

Encoded EncodeZeros(Dims shape) { return {kZeros, {Tensor::Vector<int64_t>(shape)}}; }

Encoded EncodeView(const StridedView& view, const Tensor& values) {
  return {kView,
          {values, Tensor::Vector<int64_t>(view.shape), Tensor::Vector<int64_t>(view.strides),
           Tensor::Vector<int64_t>({view.offset})}};
}

// Fails unless the view picks 1 to `size` elements, all at positions below `size`.
absl::StatusOr<StridedView> DecodeView(const Encoded& effect, int64_t size) {
  TY_RETURN_IF_ERROR(effect.CheckCount(4));
  TY_ASSIGN_OR_RETURN(const Dims shape, effect.Numbers(1));
  TY_ASSIGN_OR_RETURN(const Dims strides, effect.Numbers(2));
  TY_ASSIGN_OR_RETURN(const Dims offset, effect.Numbers(3));
  TY_RETURN_IF_ERROR(CheckShape(shape));
  const absl::Status outside = Invalid("a slice does not lie within its %d elements", size);
  if (strides.size() != shape.size() || offset.size() != 1 || NumElements(shape) < 1 ||
      NumElements(shape) > size) {
    return outside;
  }
  StridedView view = {ToShape(shape), ToShape(strides), offset[0]};
  __int128_t lowest = view.offset;
  __int128_t highest = view.offset;
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    if (shape[axis] == 1) view.strides[axis] = 0;
    (strides[axis] < 0 ? lowest : highest) += __int128_t{strides[axis]} * (shape[axis] - 1);
  }
  if (lowest < 0 || highest >= size) return outside;
  return view;
}

absl::StatusOr<RowSelection> DecodeRows(const Encoded& effect, int64_t size) {
  TY_RETURN_IF_ERROR(effect.CheckCount(2));
  TY_ASSIGN_OR_RETURN(const Dims rows, effect.Numbers(1, INT64_MAX));
  const Tensor& values = effect.tensors[0];
  if (values.rank() != 2 || values.size() == 0 || values.shape()[0] != std::ssize(rows)) {
    return Invalid("expected a matrix of %d rows, got %s", rows.size(), values.spec());
  }
  const int64_t width = values.shape()[1];
  for (const int64_t row : rows) {
    if (row < 0 || row >= size / width)
      return Invalid("it has no row %d of %d elements", row, width);
  }
  return RowSelection{effect.tensors[1], {values.shape()[0]}, {width}};
}

}  // namespace

Encoded Variable::EncodeSpec() const {
  return {kSpecType, {Tensor::Vector<int64_t>({static_cast<int64_t>(dtype_)})}};
}

absl::StatusOr<std::shared_ptr<Resource>> Variable::Decode(const Handle& handle,
                                                           const Encoded& spec,
                                                           const Allocator& allocator) {
  if (spec.type != kSpecType) return spec.UnknownType();
  TY_ASSIGN_OR_RETURN(const Dims numbers, spec.Numbers(0));
  if (numbers.size() != 1) return Invalid("its spec is malformed");
  TY_ASSIGN_OR_RETURN(const DType dtype, DTypeFromNumber(static_cast<int>(numbers[0])));
  return std::shared_ptr<Resource>(new Variable(handle, dtype, allocator.budget));
}

Encoded Variable::EncodeEffect(const Effect& any) const {
  const auto& effect = static_cast<const VariableEffect&>(any);
  if (const auto* whole = std::get_if<VariableEffect::Whole>(&effect.place)) {
    return whole->is_zeros ? EncodeZeros(effect.values.shape()) : Encoded{kWhole, {effect.values}};
  }
  if (const auto* view = std::get_if<StridedView>(&effect.place)) {
    return EncodeView(*view, effect.values);
  }
  const auto& selection = std::get<RowSelection>(effect.place);
  return {kRows,
          {effect.values.Reshape({selection.rows.size(), selection.row_size()}).value(),
           selection.rows}};
}

absl::Status Variable::PlanEncoded(const Encoded& effect, WritePlan& plan) {
  if (effect.type == kZeros) {
    TY_ASSIGN_OR_RETURN(const Dims shape, Named(effect.Numbers(0)));
    return PlanZeros(shape, plan);
  }
  if (effect.type < kWhole || effect.type > kRows) return Named(effect.UnknownType());
  if (effect.tensors.empty()) return Named(effect.CheckCount(1));
  const Tensor& values = effect.tensors[0];
  TY_RETURN_IF_ERROR(CheckDType("the value", values.dtype()));
  const int64_t size = NumElements(LatestShape(plan));
  if (effect.type == kView) {
    TY_ASSIGN_OR_RETURN(StridedView view, Named(DecodeView(effect, size)));
    return PlanSlice(std::move(view), values, plan);
  }
  if (effect.type == kRows) {
    TY_ASSIGN_OR_RETURN(RowSelection rows, Named(DecodeRows(effect, size)));
    return PlanRows(std::move(rows), values, plan);
  }
  PlanAssign(values, plan);
  return absl::OkStatus();
}

int64_t Variable::DumpBytes() const { return Cost(); }

Resource::PageReader Variable::ReadPages() const {
  // Copies the value page by page, because sharing it would make the next patch copy all of it. The
  // dump ends early after an assignment, whose own effect then supplies the whole value.
  return [this, assignments = assignments_, shape = value_.shape(), start = int64_t{-1}](
             int64_t max_bytes,
             const Allocator& allocator) mutable -> absl::StatusOr<std::optional<Encoded>> {
    if (start < 0) {
      start = 0;
      return EncodeZeros(shape);
    }
    const ReaderLock lock(mu_);
    if (assignments_ != assignments || start == value_.size()) return std::nullopt;
    TY_ASSIGN_OR_RETURN(const Tensor page, CopyRange(start, max_bytes, allocator));
    return EncodeView({{page.size()}, {1}, std::exchange(start, start + page.size())}, page);
  };
}

}  // namespace tensoryard
