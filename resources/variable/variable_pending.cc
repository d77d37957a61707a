// How planners see a variable as a plan's pending effects will leave it.
#include <algorithm>
#include <any>
#include <utility>
#include <variant>

#include "absl/container/flat_hash_map.h"
#include "resources/variable/variable.h"
#include "resources/variable/variable_effect.h"

namespace tensoryard {
namespace {

// A copy of the value with the first `effect_count` pending effects applied.
struct PatchedValue {
  Tensor value;
  size_t effect_count = 0;
};

}  // namespace

const Variable::VariableEffect* Variable::PendingAssignment(const WritePlan& plan) const {
  const absl::Span<const Effect* const> pending = plan.pending(*this);
  for (auto each = pending.rbegin(); each != pending.rend(); ++each) {
    const auto& effect = static_cast<const VariableEffect&>(**each);
    if (std::holds_alternative<VariableEffect::Whole>(effect.place)) return &effect;
  }
  return nullptr;
}

Shape Variable::LatestShape(const WritePlan& plan) const {
  const VariableEffect* assigned = PendingAssignment(plan);
  return assigned != nullptr ? assigned->values.shape() : shape();
}

std::pair<Tensor, absl::Span<const Effect* const>> Variable::BaseAndPatches(
    const WritePlan& plan) const {
  const absl::Span<const Effect* const> pending = plan.pending(*this);
  if (const VariableEffect* assigned = PendingAssignment(plan)) {
    const auto last = std::find(pending.rbegin(), pending.rend(), assigned);
    return {assigned->values, pending.last(last - pending.rbegin())};
  }
  const ReaderLock lock(mu_);
  return {value_, pending};
}

absl::StatusOr<Tensor> Variable::Latest(WritePlan& plan) const {
  auto [value, patches] = BaseAndPatches(plan);
  if (patches.empty()) return std::move(value);
  if (!plan.is_transaction()) return plan.Postpone();
  const size_t effect_count = plan.pending(*this).size();
  if (auto* cached = std::any_cast<PatchedValue>(&plan.scratch(*this));
      cached != nullptr && effect_count - cached->effect_count < patches.size()) {
    patches = patches.last(effect_count - cached->effect_count);
    if (patches.empty()) return cached->value;
    value = std::move(cached->value);
  }
  plan.scratch(*this).reset();
  const Allocator allocator = plan.allocator().ForTemporaries();
  TY_RETURN_IF_ERROR(plan.Spend(value.HeldBytes()));
  if (value.IsShared()) {
    TY_ASSIGN_OR_RETURN(value, Named(value.Clone(allocator)));
  }
  for (const Effect* patch : patches) static_cast<const VariableEffect*>(patch)->Patch(value);
  TY_ASSIGN_OR_RETURN(value, Named(std::move(value).OwnText(allocator)));
  plan.scratch(*this) = PatchedValue{value, effect_count};
  return std::move(value);
}

absl::StatusOr<Tensor> Variable::LatestRows(const RowSelection& selection,
                                            const Allocator& allocator, WritePlan& plan) const {
  const auto rows_of = [&](const Effect* patch) {
    const auto* rows = std::get_if<RowSelection>(&static_cast<const VariableEffect*>(patch)->place);
    return rows != nullptr && rows->row_size() == selection.row_size() ? rows : nullptr;
  };
  const auto [base, patches] = BaseAndPatches(plan);
  if (patches.empty() || !plan.is_transaction() || !std::ranges::all_of(patches, rows_of)) {
    TY_ASSIGN_OR_RETURN(const Tensor whole, Latest(plan));
    return Named(GatherRows(whole, selection, allocator));
  }
  const int64_t row_bytes = selection.row_size() * ElementSize(dtype_);
  TY_ASSIGN_OR_RETURN(const Reservation memory,
                      Named(allocator.ForTemporaries().Reserve(selection.rows.size() * 32)));
  absl::flat_hash_map<int64_t, const std::byte*> patched;
  for (const int64_t row : selection.rows.values<int64_t>()) patched[row] = nullptr;
  for (const Effect* patch : patches) {
    TY_RETURN_IF_ERROR(CurrentWork::CheckWanted());
    const std::byte* source = static_cast<const VariableEffect*>(patch)->values.data();
    for (const int64_t row : rows_of(patch)->rows.values<int64_t>()) {
      if (const auto found = patched.find(row); found != patched.end()) found->second = source;
      source += row_bytes;
    }
  }
  TY_ASSIGN_OR_RETURN(Tensor rows, Named(GatherRows(base, selection, allocator)));
  std::byte* to = rows.mutable_data();
  for (const int64_t row : selection.rows.values<int64_t>()) {
    if (const std::byte* source = patched[row]) std::copy_n(source, row_bytes, to);
    to += row_bytes;
  }
  return Named(std::move(rows).OwnText(allocator));
}

absl::StatusOr<Tensor> Variable::GatherLatest(const Indexing& indexing, const Allocator& allocator,
                                              WritePlan& plan) const {
  TY_ASSIGN_OR_RETURN(const RowSelection rows,
                      Named(indexing.Select(LatestShape(plan), allocator)));
  return LatestRows(rows, allocator, plan);
}

absl::StatusOr<std::shared_ptr<Resource>> Variable::Preview(const Tensor* /*keys*/,
                                                            WritePlan& plan) const {
  const std::shared_ptr<Variable> copy(new Variable(handle(), dtype_, plan.allocator().budget));
  TY_ASSIGN_OR_RETURN(Tensor value, Latest(plan));
  const WriterLock lock(copy->mu_);
  copy->value_ = std::move(value);
  return copy;
}

}  // namespace tensoryard
