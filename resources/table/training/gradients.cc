#include "resources/table/training/gradients.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "base/thread_pool.h"
#include "resources/table/rows/column.h"
#include "resources/table/training/lookup.h"
#include "resources/table/training/row_optimizers.h"

namespace tensoryard {
namespace {

using Fetched = RowStore::Fetched;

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

// The distinct keys of a call, and the sum of each one's gradients.
struct Sums {
  Tensor keys;
  // Each key's sum. Points into `given` if there was nothing to add or scale, else into `added`.
  std::vector<const float*> rows;
  Tensor given;
  Tensor added;
  Reservation memory;
};

absl::StatusOr<Sums> SumGradients(const Table& table, const Tensor& keys, const Tensor& gradients,
                                  const Bags& bags, const Allocator& allocator) {
  const TableSpec& spec = table.spec();
  const Shape shape = Concat(bags.shape(), spec.value_shape);
  if (gradients.shape() != shape ||
      (gradients.dtype() != DType::kFloat32 && gradients.dtype() != spec.value_dtype)) {
    return Invalid("gradients must be %s for keys %s, got %s", SpecString(DType::kFloat32, shape),
                   keys.spec(), gradients.spec());
  }
  const int64_t width = spec.value_width();
  TY_ASSIGN_OR_RETURN(const Tensor wide, AsFloat32(gradients, allocator));
  if (const int64_t bad = FirstBeyond(wide, INFINITY); bad >= 0) {
    return Invalid("gradients must be finite, but that of %s has %g",
                   bags.is_pooled() ? absl::StrFormat("bag %d", bad / width)
                                    : "key " + spec.KeyString(keys, bad / width),
                   wide.values<float>()[bad]);
  }
  TY_ASSIGN_OR_RETURN(const DistinctKeys distinct,
                      DistinctKeys::Of(table.key_format(), keys, allocator));
  const int64_t count = std::ssize(distinct.keys);
  const int64_t most_added =
      bags.is_pooled() ? count : std::min(count, std::ssize(distinct.places) - count);
  Sums sums = {.given = wide};
  TY_ASSIGN_OR_RETURN(sums.keys, Collect(spec.key_dtype, spec.key_shape, distinct.keys, allocator));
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

// Counts a step of a 16-bit row in `steps`, and rounds its new values by its key and that count.
void RoundStep(const Table& table, const std::byte* key, float old_steps, float& steps,
               float* row) {
  constexpr uint32_t kPeriod = 1 << 24;  // A float32 counts no further.
  const uint32_t step =
      old_steps >= 0 && old_steps < kPeriod ? static_cast<uint32_t>(old_steps) : 0;
  steps = static_cast<float>((step + 1) % kPeriod);
  const auto seed = static_cast<uint32_t>(table.key_format().Hash(key, /*seed=*/1));
  BestRowKernels().round_stochastically(table.spec().value_dtype, seed, step,
                                        table.spec().value_width(), row);
}

// Computes the new values and optimizer slots into `stepped`. Its keys must already be set, one for
// each row of `fetched` that is not absent.
absl::Status ComputeSteps(const Table& table, const Fetched& fetched, const Sums& sums, float rate,
                          const Allocator& allocator, TableRows& stepped) {
  const TableSpec& spec = table.spec();
  const OptimizerSlotLayout layout = spec.optimizer_slot_layout();
  const RowKernels& kernels = BestRowKernels();
  const DType dtype = spec.value_dtype;
  const int64_t count = table.key_format().Count(stepped.keys);
  const int64_t width = spec.value_width();
  const int64_t row_bytes = spec.row_bytes();
  const Shape shape = Concat({count}, spec.value_shape);
  TY_ASSIGN_OR_RETURN(Tensor values, Tensor::Allocate(DType::kFloat32, shape, allocator));
  TY_ASSIGN_OR_RETURN(Tensor slots,
                      Tensor::Allocate(DType::kFloat32, {count, layout.width}, allocator));
  const auto step_rows = [&](int64_t begin, int64_t end) {
    InitialRows initial_rows(table);
    float* new_row = values.mutable_values<float>().data() + begin * width;
    float* new_slots = slots.mutable_values<float>().data() + begin * layout.width;
    for (int64_t i = begin; i < end; ++i) {
      if (i + int64_t{kRowsAhead} < end) {
        PrefetchRow(fetched.rows[i + kRowsAhead].values, row_bytes);
        PrefetchRow(fetched.rows[i + kRowsAhead].optimizer_slots, layout.width * sizeof(float));
      }
      const Fetched::Row& row = fetched.rows[i];
      if (row.values == nullptr) continue;
      if (dtype != DType::kFloat32) kernels.widen(dtype, row.values, width, new_row);
      if (row.optimizer_slots == nullptr) layout.Start(new_slots);
      const std::byte* key = table.key_format().At(sums.keys, i);
      const float* old_slots =
          row.optimizer_slots != nullptr ? Floats(row.optimizer_slots) : new_slots;
      kernels.step(spec.settings, rate, width,
                   {.gradient = sums.rows[i],
                    .row = dtype == DType::kFloat32 ? Floats(row.values) : new_row,
                    .slots = old_slots,
                    .new_row = new_row,
                    .new_slots = new_slots,
                    .is_initial = spec.settings.optimizer == RowOptimizer::kFtrl &&
                                  initial_rows.Has(key, row.values)});
      if (spec.counts_steps())
        RoundStep(table, key, old_slots[layout.width - 1], new_slots[layout.width - 1], new_row);
      new_row += width;
      new_slots += layout.width;
    }
  };
  // If rows are left out, a block would not know where its results start.
  if (count == std::ssize(fetched.rows)) {
    ThreadPool::ForEachBlock(count, row_bytes + spec.optimizer_slot_bytes(), step_rows);
  } else {
    step_rows(0, std::ssize(fetched.rows));
  }
  for (const auto& [tensor, type] :
       {std::pair(&values, dtype), std::pair(&slots, DType::kFloat32)}) {
    const int64_t bad = FirstBeyond(*tensor, OverflowBound(type));
    if (bad < 0) continue;
    return Invalid("the step would leave key %s with %g in its %s, which must be a finite %s",
                   spec.KeyString(stepped.keys, bad / (tensor->size() / count)),
                   tensor->values<float>()[bad], tensor == &values ? "row" : "slots",
                   DTypeName(type));
  }
  if (layout.width > 0) stepped.optimizer_slots = std::move(slots);
  TY_ASSIGN_OR_RETURN(stepped.values, FromFloat32(values, dtype, allocator));
  return absl::OkStatus();
}

absl::Status PlanSteps(Table& table, const Sums& sums, StepRate step_rate, WritePlan& plan) {
  Sightings* const sightings = table.sightings();
  const TableSpec& spec = table.spec();
  // Return before FetchLatest indexes the pending effects: an empty step has no cost, so it can
  // share a group with a write of any size.
  if (sums.keys.size() == 0) return absl::OkStatus();
  const Allocator temporaries = plan.allocator().ForTemporaries();
  const ReaderLock lock(table.mutex());
  const auto rate = static_cast<float>(step_rate.rate.value_or(table.settings().learning_rate) *
                                       step_rate.factor);
  TY_ASSIGN_OR_RETURN(Fetched fetched, table.FetchLatest(sums.keys, plan));
  TableRows stepped = {sums.keys};
  Tensor new_rows;
  if (fetched.absent_count > 0) {
    // With admit_after, an absent key gets no step, so `keys` collects the present keys. Otherwise
    // an absent key starts from a new row, so `keys` collects the absent keys.
    std::vector<const std::byte*> keys;
    for (size_t i = 0; i < fetched.rows.size(); ++i) {
      const bool is_absent = fetched.rows[i].values == nullptr;
      if (is_absent && spec.settings.initializer == Initializer::kNone) {
        return table.Fail(
            absl::StatusCode::kFailedPrecondition,
            "key %s has no row to train, and the table has no initializer to make one",
            spec.KeyString(sums.keys, i));
      }
      if (is_absent != (sightings != nullptr)) keys.push_back(table.key_format().At(sums.keys, i));
    }
    if (sightings) {
      TY_ASSIGN_OR_RETURN(stepped.keys,
                          table.Named(Collect(spec.key_dtype, spec.key_shape, keys, temporaries)));
    } else {
      TY_ASSIGN_OR_RETURN(new_rows, table.Named(NewRows(table, keys, temporaries)));
      const std::byte* next = new_rows.data();
      for (Fetched::Row& row : fetched.rows) {
        if (row.values == nullptr) row.values = std::exchange(next, next + spec.row_bytes());
      }
    }
  }
  if (stepped.keys.size() == 0) return absl::OkStatus();
  TY_RETURN_IF_ERROR(table.Named(ComputeSteps(table, fetched, sums, rate, temporaries, stepped)));
  if (new_rows.size() > 0) return table.PlanStore(std::move(stepped), &sums.keys, plan);
  // The hints are by position in `sums.keys`, so they fit only if no key was left out.
  if (fetched.absent_count > 0) fetched.hints = {};
  return table.PlanOverwrite(std::move(stepped), std::move(fetched.hints), plan);
}

}  // namespace

absl::StatusOr<Write> TrainRows(Table& table, const Tensor& keys, const Tensor& gradients,
                                const std::optional<Pooling>& pooling, StepRate rate,
                                const Allocator& allocator) {
  const TableSpec& spec = table.spec();
  if (spec.settings.optimizer == RowOptimizer::kNone) {
    return table.Fail(absl::StatusCode::kFailedPrecondition,
                      "it takes no gradients, since it was created without an optimizer");
  }
  for (const auto& [name, number] :
       {std::pair("learning_rate", rate.rate.value_or(0)), std::pair("rate_factor", rate.factor)}) {
    if (!(number >= 0 && number <= 1e30))
      return table.Reject("%s must be from 0 to 1e+30, got %g", name, number);
  }
  TY_ASSIGN_OR_RETURN(const Bags bags, BagsOf(table, keys, pooling));
  TY_ASSIGN_OR_RETURN(Sums sums, table.Named(SumGradients(table, keys, gradients, bags,
                                                          allocator.ForTemporaries())));
  const int64_t cost =
      table.Cost(sums.keys) + table.key_format().Count(sums.keys) * spec.optimizer_slot_bytes();
  return table.MakeWrite(
      cost, [&table, rate, sums = std::make_shared<Sums>(std::move(sums))](WritePlan& plan) {
        return PlanSteps(table, *sums, rate, plan);
      });
}

}  // namespace tensoryard
