// A table's optimizer steps: summing the gradients of each key, and planning the new rows.
#include <algorithm>
#include <cmath>
#include <utility>

#include "base/text.h"
#include "resources/table/located.h"
#include "resources/table/table_effect.h"

namespace tensoryard {
namespace {

absl::StatusOr<Tensor> AsFloat32(const Tensor& tensor, const Allocator& allocator) {
  if (tensor.dtype() == DType::kFloat32) return tensor;
  TY_ASSIGN_OR_RETURN(Tensor wide, Tensor::Allocate(DType::kFloat32, tensor.shape(), allocator));
  BestRowKernels().widen(tensor.dtype(), tensor.data(), tensor.size(),
                         wide.mutable_values<float>().data());
  return wide;
}

// The index of the first element of a float32 tensor whose magnitude is not below `bound`, or -1.
int64_t FirstBeyond(const Tensor& tensor, float bound) {
  const absl::Span<const float> values = tensor.values<float>();
  if (BestRowKernels().all_below(values.data(), tensor.size(), bound)) return -1;
  return std::ranges::find_if_not(values, [=](float x) { return std::abs(x) < bound; }) -
         values.begin();
}

}  // namespace

// The distinct keys of a call, and the sum of each one's gradients.
struct Table::Sums {
  Tensor keys;
  // Each key's sum. Points into `given` if there was nothing to add or scale, else into `added`.
  std::vector<const float*> rows;
  Tensor given;
  Tensor added;
  Reservation memory;
};

absl::StatusOr<Table::Sums> Table::SumGradients(const Tensor& keys, const Tensor& gradients,
                                                const Bags& bags,
                                                const Allocator& allocator) const {
  const Shape shape = Concat(bags.shape(), spec_.value_shape);
  if (gradients.shape() != shape ||
      (gradients.dtype() != DType::kFloat32 && gradients.dtype() != spec_.value_dtype)) {
    return Invalid("gradients must be %s for keys %s, got %s", SpecString(DType::kFloat32, shape),
                   keys.spec(), gradients.spec());
  }
  const int64_t width = spec_.value_width();
  TY_ASSIGN_OR_RETURN(const Tensor wide, AsFloat32(gradients, allocator));
  if (const int64_t bad = FirstBeyond(wide, INFINITY); bad >= 0) {
    return Invalid("gradients must be finite, but that of %s has %g",
                   bags.is_pooled() ? absl::StrFormat("bag %d", bad / width)
                                    : "key " + spec_.KeyString(keys, bad / width),
                   wide.values<float>()[bad]);
  }
  TY_ASSIGN_OR_RETURN(const DistinctKeys distinct, DistinctKeys::Of(key_format_, keys, allocator));
  const int64_t count = std::ssize(distinct.keys);
  const int64_t most_added =
      bags.is_pooled() ? count : std::min(count, std::ssize(distinct.places) - count);
  Sums sums = {.given = wide};
  TY_ASSIGN_OR_RETURN(sums.keys,
                      Collect(spec_.key_dtype, spec_.key_shape, distinct.keys, allocator));
  TY_ASSIGN_OR_RETURN(sums.added,
                      Tensor::Allocate(DType::kFloat32, {most_added, width}, allocator));
  TY_ASSIGN_OR_RETURN(sums.memory, allocator.Reserve(count * 2 * sizeof(float*)));
  sums.rows.resize(count);
  std::vector<float*> totals(count);
  float* unused = sums.added.mutable_values<float>().data();
  const auto add_scaled = BestRowKernels().add_scaled;
  const auto add = [&](int64_t bag, int64_t key, float factor) {
    const float* gradient = Floats(wide.data()) + bag * width;
    const float*& row = sums.rows[distinct.places[key]];
    float*& total = totals[distinct.places[key]];
    if (row == nullptr && factor == 1) {
      row = gradient;
      return;
    }
    if (total == nullptr) {
      total = std::exchange(unused, unused + width);
      row != nullptr ? std::copy_n(row, width, total) : std::fill_n(total, width, 0);
      row = total;
    }
    add_scaled(gradient, factor, width, total);
  };
  TY_RETURN_IF_ERROR(bags.ForEachKey(add));
  return sums;
}

absl::StatusOr<Write> Table::ApplyGradients(const Tensor& keys, const Tensor& gradients,
                                            const std::optional<Pooling>& pooling,
                                            std::optional<double> learning_rate,
                                            const Allocator& allocator) {
  if (spec_.settings.optimizer == RowOptimizer::kNone) {
    return Fail(absl::StatusCode::kFailedPrecondition,
                "it takes no gradients, since it was created without an optimizer");
  }
  const double rate = learning_rate.value_or(spec_.settings.learning_rate);
  TY_RETURN_IF_ERROR(Named(spec_.settings.CheckLearningRate(rate)));
  TY_ASSIGN_OR_RETURN(const Bags bags, CheckBags(keys, pooling));
  TY_ASSIGN_OR_RETURN(Sums sums, Named(SumGradients(keys, gradients, bags, Passing(allocator))));
  const int64_t cost =
      Cost(sums.keys) + key_format_.Count(sums.keys) * slots_.width * sizeof(float);
  return MakeWrite(cost, [this, rate, sums = std::make_shared<Sums>(std::move(sums))](
                             WritePlan& plan) { return PlanSteps(*sums, rate, plan); });
}

absl::Status Table::PlanSteps(const Sums& sums, float rate, WritePlan& plan) {
  // Return before LocateLatest indexes the pending effects: an empty step has no cost, so it can
  // share a group with a write of any size.
  if (sums.keys.size() == 0) return absl::OkStatus();
  const Allocator passing = Passing(plan.allocator());
  const ReaderLock lock(mu_);
  TY_ASSIGN_OR_RETURN(Located located, LocateLatest(sums.keys, plan));
  Rows stepped = {sums.keys};
  Tensor new_rows;
  if (located.absent_count > 0) {
    // With admit_after, an absent key gets no step, so `keys` collects the present keys. Otherwise
    // an absent key starts from a new row, so `keys` collects the absent keys.
    std::vector<const std::byte*> keys;
    for (size_t i = 0; i < located.rows.size(); ++i) {
      const bool is_absent = located.rows[i].values == nullptr;
      if (is_absent && spec_.settings.initializer == Initializer::kNone) {
        return Fail(absl::StatusCode::kFailedPrecondition,
                    "key %s has no row to train, and the table has no initializer to make one",
                    spec_.KeyString(sums.keys, i));
      }
      if (is_absent != (sightings_ != nullptr)) keys.push_back(key_format_.At(sums.keys, i));
    }
    if (sightings_) {
      TY_ASSIGN_OR_RETURN(stepped.keys,
                          Named(Collect(spec_.key_dtype, spec_.key_shape, keys, passing)));
    } else {
      TY_ASSIGN_OR_RETURN(new_rows, Named(NewRows(keys, passing)));
      const std::byte* next = new_rows.data();
      for (Located::Row& row : located.rows) {
        if (row.values == nullptr) row.values = std::exchange(next, next + spec_.row_bytes());
      }
    }
  }
  if (stepped.keys.size() == 0) return absl::OkStatus();
  TY_RETURN_IF_ERROR(Named(Step(located, sums, rate, passing, stepped)));
  if (new_rows.size() > 0) return PlanStore(std::move(stepped), &sums.keys, plan);
  auto effect = std::make_unique<TableEffect>(TableEffect::kUpsert, std::move(stepped));
  if (located.absent_count == 0) effect->numbers = std::move(located.numbers);
  effect->moved_rows = store_->moved_rows();
  plan.Add(shared_from_this(), std::move(effect));
  return absl::OkStatus();
}

absl::Status Table::Step(const Located& located, const Sums& sums, float rate,
                         const Allocator& allocator, Rows& stepped) const {
  const RowKernels& kernels = BestRowKernels();
  const DType dtype = spec_.value_dtype;
  const int64_t count = key_format_.Count(stepped.keys);
  const int64_t width = spec_.value_width();
  const int64_t row_bytes = spec_.row_bytes();
  TY_ASSIGN_OR_RETURN(
      Tensor values,
      Tensor::Allocate(DType::kFloat32, Concat({count}, spec_.value_shape), allocator));
  TY_ASSIGN_OR_RETURN(Tensor slots,
                      Tensor::Allocate(DType::kFloat32, {count, slots_.width}, allocator));
  float* new_row = values.mutable_values<float>().data();
  float* new_slots = slots.mutable_values<float>().data();
  for (size_t i = 0; i < located.rows.size(); ++i) {
    if (i + kRowsAhead < located.rows.size()) {
      PrefetchRow(located.rows[i + kRowsAhead].values, row_bytes);
      PrefetchRow(located.rows[i + kRowsAhead].slots, slots_.width * sizeof(float));
    }
    const Located::Row& row = located.rows[i];
    if (row.values == nullptr) continue;
    if (dtype != DType::kFloat32) kernels.widen(dtype, row.values, width, new_row);
    if (row.slots == nullptr) slots_.Start(new_slots);
    kernels.step(spec_.settings, rate, width,
                 {.gradient = sums.rows[i],
                  .row = dtype == DType::kFloat32 ? Floats(row.values) : new_row,
                  .slots = row.slots != nullptr ? Floats(row.slots) : new_slots,
                  .new_row = new_row,
                  .new_slots = new_slots});
    new_row += width;
    new_slots += slots_.width;
  }
  for (const auto& [tensor, type] :
       {std::pair(&values, dtype), std::pair(&slots, DType::kFloat32)}) {
    const int64_t bad = FirstBeyond(*tensor, OverflowBound(type));
    if (bad < 0) continue;
    return Invalid("the step would leave key %s with %g in its %s, which must be a finite %s",
                   spec_.KeyString(stepped.keys, bad / (tensor->size() / count)),
                   tensor->values<float>()[bad], tensor == &values ? "row" : "slots",
                   DTypeName(type));
  }
  if (slots_.width > 0) stepped.slots = std::move(slots);
  TY_ASSIGN_OR_RETURN(stepped.values, FromFloat32(values, dtype, allocator));
  return absl::OkStatus();
}

}  // namespace tensoryard
