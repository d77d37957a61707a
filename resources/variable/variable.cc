#include "resources/variable/variable.h"

#include <algorithm>
#include <utility>
#include <variant>

#include "base/text.h"
#include "resources/variable/variable_effect.h"

namespace tensoryard {
namespace {

// A scalar update lets a small request name one wide row millions of times. Such a scatter may
// touch this much, or the variable's size if that is more.
constexpr int64_t kMaxScatterBytes = int64_t{512} << 20;

}  // namespace

Variable::Variable(Handle handle, DType dtype, MemoryBudget* budget)
    : Resource(std::move(handle)),
      dtype_(dtype),
      unrefusing_{.budget = budget, .overdraw = true},
      value_(Tensor::Zeros(dtype, {0}).value()) {}

std::shared_ptr<Variable> Variable::Create(Handle handle, const Tensor& value, WritePlan& plan) {
  std::shared_ptr<Variable> variable(
      new Variable(std::move(handle), value.dtype(), plan.allocator().budget));
  variable->PlanAssign(value, plan);
  return variable;
}

absl::StatusOr<std::shared_ptr<Variable>> Variable::CreateZeros(Handle handle, DType dtype,
                                                                Dims shape, WritePlan& plan) {
  std::shared_ptr<Variable> variable(
      new Variable(std::move(handle), dtype, plan.allocator().budget));
  TY_RETURN_IF_ERROR(variable->PlanZeros(shape, plan));
  return variable;
}

Shape Variable::shape() const {
  const ReaderLock lock(mu_);
  return value_.shape();
}

ResourceInfo Variable::Describe() const {
  const ReaderLock lock(mu_);
  return {.spec = {{"dtype", dtype_}, {"shape", PartialShape{value_.shape()}}},
          .size = value_.size(),
          .bytes = value_.HeldBytes() + patch_bytes_};
}

absl::Status Variable::CheckDType(absl::string_view name, DType dtype) const {
  if (dtype == dtype_) return absl::OkStatus();
  return Reject("%s must be %s, got %s", name, DTypeName(dtype_), DTypeName(dtype));
}

absl::Status Variable::CheckReplacement(const Resource& draft) const {
  return CheckDType("the value", static_cast<const Variable&>(draft).dtype_);
}

int64_t Variable::Cost() const {
  const ReaderLock lock(mu_);
  return value_.HeldBytes();
}

int64_t Variable::Cost(const SliceSpec& slice) const {
  const absl::StatusOr<StridedView> view = SliceView(shape(), slice);
  return view.ok() ? NumElements(view->shape) * ElementSize(dtype_) : 0;
}

int64_t Variable::Cost(const Indexing& indexing) const {
  constexpr int64_t kCacheLine = 64;
  const Shape whole = shape();
  const Shape& picks = indexing.indices.shape();
  const bool by_coordinates = indexing.coordinates && !picks.empty();
  const size_t depth = std::min<size_t>(by_coordinates ? picks.back() : 1, whole.size());
  const int64_t count = NumElements(Dims(picks).first(picks.size() - (by_coordinates ? 1 : 0)));
  return SaturatingProduct(
      count, NumElements(Dims(whole).subspan(depth)) * ElementSize(dtype_) + kCacheLine);
}

absl::StatusOr<Tensor> Variable::Read(const Allocator& allocator) const {
  const ReaderLock lock(mu_);
  return patches_.empty() ? value_ : Named(value_.Clone(allocator));
}

absl::StatusOr<Tensor> Variable::ReadSlice(const SliceSpec& slice,
                                           const Allocator& allocator) const {
  const ReaderLock lock(mu_);
  TY_ASSIGN_OR_RETURN(const StridedView view, Named(SliceView(value_.shape(), slice)));
  return Named(Extract(value_, view, allocator));
}

absl::StatusOr<Tensor> Variable::Gather(const Indexing& indexing,
                                        const Allocator& allocator) const {
  const ReaderLock lock(mu_);
  TY_ASSIGN_OR_RETURN(const RowSelection rows, Named(indexing.Select(value_.shape(), allocator)));
  return Named(GatherRows(value_, rows, allocator));
}

absl::StatusOr<Tensor> Variable::ReadRange(int64_t start, int64_t max_bytes,
                                           const Allocator& allocator) const {
  const ReaderLock lock(mu_);
  if (start < 0 || start > value_.size()) {
    return Reject("start must be in [0, %d], got %d", value_.size(), start);
  }
  return CopyRange(start, max_bytes, allocator);
}

absl::StatusOr<Tensor> Variable::CopyRange(int64_t start, int64_t max_bytes,
                                           const Allocator& allocator) const {
  const Tensor rest = value_.Flatten().Rows(start, value_.size());
  return Named(rest.Rows(0, rest.RowsWithin(max_bytes)).Clone(allocator));
}

int64_t Variable::CopyCost() const {
  const ReaderLock lock(mu_);
  return value_.IsShared() ? value_.HeldBytes() : 0;
}

void Variable::PlanAssign(Tensor value, WritePlan& plan) {
  plan.Add(shared_from_this(),
           std::make_unique<VariableEffect>(VariableEffect::Whole{}, std::move(value)));
}

absl::Status Variable::PlanZeros(Dims shape, WritePlan& plan) {
  TY_ASSIGN_OR_RETURN(Tensor zeros, Named(Tensor::Zeros(dtype_, shape, plan.allocator())));
  plan.Add(shared_from_this(), std::make_unique<VariableEffect>(
                                   VariableEffect::Whole{.is_zeros = true}, std::move(zeros)));
  return absl::OkStatus();
}

absl::Status Variable::PlanPatch(std::unique_ptr<VariableEffect> effect, WritePlan& plan) {
  // A value that an earlier write of the group assigns is still shared with that write's request.
  const VariableEffect* assigned = PendingAssignment(plan);
  int64_t copy_bytes = assigned != nullptr ? assigned->values.HeldBytes() : CopyCost();
  // The value is copied at most once, and an earlier patch of the transaction has seen to that.
  const absl::Span<const Effect* const> pending = plan.pending(*this);
  if (plan.is_transaction() && !pending.empty() && pending.back() != assigned) copy_bytes = 0;
  TY_RETURN_IF_ERROR(plan.Spend(copy_bytes));
  absl::StatusOr<Reservation> room = plan.allocator().Reserve(copy_bytes);
  if (!room.ok() && assigned == nullptr) {
    // A read that copies a part, such as a checkpoint's, shares the value only under the lock.
    const WriterLock lock(mu_);
    if (!value_.IsShared()) room = Reservation();
  }
  TY_ASSIGN_OR_RETURN(effect->room, Named(std::move(room)));
  plan.Add(shared_from_this(), std::move(effect));
  return absl::OkStatus();
}

absl::Status Variable::PlanSlice(StridedView to, const Tensor& value, WritePlan& plan) {
  TY_RETURN_IF_ERROR(Named(BroadcastView(value.shape(), to.shape).status()));
  if (NumElements(to.shape) == 0) return absl::OkStatus();
  // Strings are broadcast here and not in Apply, because only a planner may fail for lack of
  // memory.
  TY_ASSIGN_OR_RETURN(Tensor values, dtype_ == DType::kString
                                         ? Named(Broadcast(value, to.shape, plan.allocator()))
                                         : value);
  const int64_t repeated_bytes = (NumElements(to.shape) - values.size()) * ElementSize(dtype_);
  auto effect = std::make_unique<VariableEffect>(std::move(to), std::move(values));
  effect->repeated_bytes = repeated_bytes;
  return PlanPatch(std::move(effect), plan);
}

absl::Status Variable::PlanRows(RowSelection selection, Tensor values, WritePlan& plan) {
  if (values.size() == 0) return absl::OkStatus();
  return PlanPatch(std::make_unique<VariableEffect>(std::move(selection), std::move(values)), plan);
}

absl::StatusOr<Write> Variable::Assign(const Tensor& value, bool keep_shape) {
  TY_RETURN_IF_ERROR(CheckDType("the value", value.dtype()));
  return MakeWrite(0, [=, this](WritePlan& plan) {
    if (const Shape shape = LatestShape(plan); keep_shape && value.shape() != shape) {
      return Reject("the value must be %s, got %s", SpecString(dtype_, shape), value.spec());
    }
    PlanAssign(value, plan);
    return absl::OkStatus();
  });
}

absl::StatusOr<Write> Variable::Update(BinaryOp op, const Tensor& operand) {
  TY_RETURN_IF_ERROR(CheckDType("the value", operand.dtype()));
  TY_ASSIGN_OR_RETURN(const BinaryLoop loop, Named(SelectLoop(op, operand)));
  return MakeWrite(operand.data_bytes(), [=, this](WritePlan& plan) {
    TY_ASSIGN_OR_RETURN(const Tensor old, Latest(plan));
    if (operand.shape() != old.shape()) {
      return Reject("the value must be %s, got %s", old.spec(), operand.spec());
    }
    TY_ASSIGN_OR_RETURN(Tensor sum, Named(Tensor::Allocate(dtype_, old.shape(), plan.allocator())));
    loop(old.data(), operand.data(), 1, sum.mutable_data(), sum.size());
    PlanAssign(std::move(sum), plan);
    return absl::OkStatus();
  });
}

absl::StatusOr<Write> Variable::AssignSlice(const SliceSpec& slice, const Tensor& value) {
  TY_RETURN_IF_ERROR(CheckDType("the value", value.dtype()));
  return MakeWrite(std::max(Cost(slice), CopyCost()), [=, this](WritePlan& plan) {
    TY_ASSIGN_OR_RETURN(StridedView to, Named(SliceView(LatestShape(plan), slice)));
    return PlanSlice(std::move(to), value, plan);
  });
}

absl::StatusOr<Write> Variable::AssignRange(int64_t start, const Tensor& values) {
  TY_RETURN_IF_ERROR(CheckDType("values", values.dtype()));
  return MakeWrite(std::max(values.HeldBytes(), CopyCost()), [=, this](WritePlan& plan) {
    const int64_t size = NumElements(LatestShape(plan));
    if (start < 0 || start > size - values.size()) {
      return Reject("%d elements from %d on do not fit its %d", values.size(), start, size);
    }
    return PlanSlice({{values.size()}, {1}, start}, values.Flatten(), plan);
  });
}

absl::StatusOr<Write> Variable::Scatter(std::optional<BinaryOp> op, const Indexing& indexing,
                                        const Tensor& updates) {
  TY_RETURN_IF_ERROR(CheckDType("updates", updates.dtype()));
  BinaryLoop loop = nullptr;
  if (op) {
    TY_ASSIGN_OR_RETURN(loop, Named(SelectLoop(*op, updates)));
  }
  return MakeWrite(std::max(Cost(indexing), CopyCost()), [=, this](WritePlan& plan) {
    const Allocator& allocator = plan.allocator();
    TY_ASSIGN_OR_RETURN(const RowSelection picked,
                        Named(indexing.Select(LatestShape(plan), allocator)));
    const bool is_scalar = updates.rank() == 0;
    if (!is_scalar && updates.shape() != picked.shape()) {
      return Reject("updates must be a scalar or %s, got %s", SpecString(dtype_, picked.shape()),
                    updates.spec());
    }
    if (loop == nullptr && !is_scalar) return PlanRows(picked, updates, plan);

    TY_ASSIGN_OR_RETURN(const DistinctRows distinct, Named(DistinctRows::Of(picked, allocator)));
    if (loop == nullptr) {
      TY_ASSIGN_OR_RETURN(Tensor rows,
                          Named(Broadcast(updates, distinct.selection.shape(), allocator)));
      return PlanRows(distinct.selection, std::move(rows), plan);
    }
    const int64_t row_bytes = picked.row_size() * ElementSize(dtype_);
    if (const int64_t limit = std::max(kMaxScatterBytes, Cost());
        is_scalar && SaturatingProduct(picked.rows.size(), row_bytes) > limit) {
      return Reject("a scatter of a scalar may touch at most %s, got %d rows of %s",
                    FormatBytes(limit), picked.rows.size(), FormatBytes(row_bytes));
    }
    TY_ASSIGN_OR_RETURN(Tensor rows, LatestRows(distinct.selection, allocator, plan));
    const std::byte* update = updates.data();
    for (const int64_t place : distinct.places.values<int64_t>()) {
      std::byte* row = rows.mutable_data() + place * row_bytes;
      loop(row, update, is_scalar ? 0 : 1, row, picked.row_size());
      if (!is_scalar) update += row_bytes;
    }
    return PlanRows(distinct.selection, std::move(rows), plan);
  });
}

void Variable::Apply(Effect& applied) {
  auto& effect = static_cast<VariableEffect&>(applied);
  if (std::holds_alternative<VariableEffect::Whole>(effect.place)) {
    std::swap(value_, effect.values);
    ++assignments_;
    patches_.clear();
    patch_bytes_ = 0;
    return;
  }
  if (value_.IsShared()) value_ = value_.Clone(unrefusing_).value();
  effect.Patch(value_);
  if (dtype_ == DType::kString) RetainText(effect.values);
}

void Variable::VariableEffect::Patch(Tensor& value) const {
  const int64_t element_size = ElementSize(value.dtype());
  const std::byte* source = values.data();
  if (const auto* to = std::get_if<StridedView>(&place)) {
    return CopyStrided(element_size, source, BroadcastView(values.shape(), to->shape).value(),
                       value.mutable_data(), *to);
  }
  const auto& selection = std::get<RowSelection>(place);
  const int64_t row_bytes = selection.row_size() * element_size;
  for (const int64_t row : selection.rows.values<int64_t>()) {
    std::copy_n(source, row_bytes, value.mutable_data() + row * row_bytes);
    source += row_bytes;
  }
}

void Variable::RetainText(const Tensor& patch) {
  patches_.push_back(patch);
  patch_bytes_ += sizeof(Tensor) + patch.HeldBytes();
  // Repacking only once the patches outweigh the value keeps a write's average cost to its size.
  if (patch_bytes_ <= value_.HeldBytes()) return;
  value_ = std::move(value_).OwnText(unrefusing_).value();
  patches_.clear();
  patch_bytes_ = 0;
}

}  // namespace tensoryard
