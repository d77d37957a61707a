// Lookups that create rows, pooling, and optimizer steps.
#include <algorithm>
#include <cmath>
#include <cstring>
#include <utility>

#include "resources/table/initializer.h"
#include "resources/table/table.h"
#include "resources/table/table_effect.h"
#include "tensor/text.h"

namespace tensoryard {
namespace {

constexpr RowNumber kNoRow = KeyIndex::kNoRow;
constexpr size_t kLead = 8;  // How many rows ahead memory is prefetched.
// Pooling can read far more than a message holds, and keeps writers out meanwhile.
constexpr int64_t kMaxPooledBytes = int64_t{8} << 30;

const float* Floats(const std::byte* data) { return reinterpret_cast<const float*>(data); }

absl::StatusOr<Tensor> AsFloat32(const Tensor& tensor, const Allocator& allocator) {
  if (tensor.dtype() == DType::kFloat32) return tensor;
  TY_ASSIGN_OR_RETURN(Tensor wide, Tensor::Allocate(DType::kFloat32, tensor.shape(), allocator));
  BestRowKernels().widen(tensor.dtype(), tensor.data(), tensor.size(),
                         wide.mutable_values<float>().data());
  return wide;
}

absl::StatusOr<Tensor> FromFloat32(const Tensor& wide, DType dtype, const Allocator& allocator) {
  if (dtype == DType::kFloat32) return wide;
  TY_ASSIGN_OR_RETURN(Tensor narrow, Tensor::Allocate(dtype, wide.shape(), allocator));
  BestRowKernels().narrow(dtype, Floats(wide.data()), wide.size(), narrow.mutable_data());
  return narrow;
}

// The first element of a float32 tensor whose magnitude is not below `bound`, or -1.
int64_t FirstBeyond(const Tensor& tensor, float bound) {
  const absl::Span<const float> values = tensor.values<float>();
  if (BestRowKernels().all_below(values.data(), tensor.size(), bound)) return -1;
  return std::ranges::find_if_not(values, [=](float x) { return std::abs(x) < bound; }) -
         values.begin();
}

}  // namespace

// Where the rows of a call's keys are.
struct Table::Located {
  struct Row {
    const std::byte* values = nullptr;  // Null if it is absent.
    const std::byte* slots = nullptr;   // Null if they are fresh.
  };

  std::vector<Row> rows;
  std::vector<RowNumber> numbers;  // kNoRow unless the store has the row as it is.
  int64_t absent_count = 0;
  Reservation memory;
};

// What the effects that a group has planned so far do to their keys.
struct Table::Pending {
  KeyMap<Located::Row> rows;
  size_t effect_count = 0;
};

// The distinct keys of a call, and the sum of each one's gradients.
struct Table::Sums {
  Tensor keys;
  std::vector<const float*> rows;  // Into `given` where there is nothing to add or scale.
  Tensor given;
  Tensor added;
  Reservation memory;
};

absl::StatusOr<Table::Located> Table::Locate(const Tensor& keys, const Allocator& allocator) const {
  const int64_t count = key_format_.Count(keys);
  Located located;
  TY_ASSIGN_OR_RETURN(located.memory,
                      Named(allocator.Reserve(count * (sizeof(Located::Row) + sizeof(RowNumber)))));
  located.numbers = store_->Locate(keys);
  store_->Touch(located.numbers);
  located.rows.resize(count);
  for (int64_t i = 0; i < count; ++i) {
    const RowNumber row = located.numbers[i];
    if (row != kNoRow) located.rows[i] = {store_->ValuesAt(row), store_->SlotsAt(row)};
    located.absent_count += row == kNoRow;
  }
  return located;
}

absl::StatusOr<Table::Located> Table::LocateLatest(const Tensor& keys, WritePlan& plan) const {
  TY_ASSIGN_OR_RETURN(Located located, Locate(keys, Passing(plan.allocator())));
  if (plan.pending().empty()) return located;
  if (!plan.scratch().has_value())
    plan.scratch() = Pending{KeyMap<Located::Row>(KeyTraits(key_format_))};
  auto& pending = std::any_cast<Pending&>(plan.scratch());
  for (; pending.effect_count < plan.pending().size(); ++pending.effect_count) {
    const auto& effect =
        static_cast<const TableEffect&>(*plan.pending()[pending.effect_count].effect);
    if (effect.type == TableEffect::kReplace) return plan.Postpone();
    const Rows& rows = effect.rows;
    for (int64_t i = 0; i < key_format_.Count(rows.keys); ++i) {
      Located::Row& row = pending.rows[key_format_.At(rows.keys, i)] = {};
      if (effect.type == TableEffect::kUpsert)
        row.values = rows.values.data() + i * spec_.row_bytes();
      if (rows.slots) row.slots = rows.slots->data() + i * slots_.width * sizeof(float);
    }
  }
  for (size_t i = 0; i < located.rows.size(); ++i) {
    const auto found = pending.rows.find(key_format_.At(keys, i));
    if (found == pending.rows.end()) continue;
    located.absent_count += (found->second.values == nullptr) - (located.rows[i].values == nullptr);
    located.rows[i] = found->second;
    located.numbers[i] = kNoRow;
  }
  return located;
}

absl::StatusOr<Bags> Table::CheckBags(const Tensor& keys,
                                      const std::optional<Pooling>& pooling) const {
  TY_ASSIGN_OR_RETURN(const Shape batch, CheckArguments(keys, nullptr));
  if (pooling) TY_RETURN_IF_ERROR(Named(spec_.CheckHasArithmetic("pooling")));
  if (const int64_t bytes = SaturatingProduct(NumElements(batch), spec_.row_bytes());
      bytes > kMaxPooledBytes) {
    return Fail(absl::StatusCode::kResourceExhausted,
                "the rows of one call's keys may take at most %s, but these take %s",
                FormatBytes(kMaxPooledBytes), FormatBytes(bytes));
  }
  return Named(Bags::Of(batch, pooling));
}

absl::StatusOr<Tensor> Table::Combine(const Located& located, const Bags& bags,
                                      const Allocator& allocator) const {
  const Shape shape = Concat(bags.shape(), spec_.value_shape);
  const DType dtype = spec_.value_dtype;
  const int64_t row_bytes = spec_.row_bytes();
  const auto row_of = [&](size_t key) {
    if (key + kLead < located.rows.size()) PrefetchRow(located.rows[key + kLead].values, row_bytes);
    return located.rows[key].values;
  };
  TY_ASSIGN_OR_RETURN(Tensor values, Named(Tensor::Allocate(dtype, shape, allocator)));
  if (!bags.is_pooled()) {
    for (size_t key = 0; key < located.rows.size(); ++key) {
      std::byte* to = values.mutable_data() + key * row_bytes;
      const std::byte* row = row_of(key);
      row != nullptr ? std::memcpy(to, row, row_bytes) : std::memset(to, 0, row_bytes);
    }
    return values;
  }
  const RowKernels& kernels = BestRowKernels();
  const int64_t width = spec_.value_width();
  const bool is_narrow = dtype != DType::kFloat32;
  Tensor sums = values;
  Tensor wide_row;
  if (is_narrow) {
    TY_ASSIGN_OR_RETURN(sums, Named(Tensor::Allocate(DType::kFloat32, shape, Passing(allocator))));
    TY_ASSIGN_OR_RETURN(wide_row,
                        Named(Tensor::Allocate(DType::kFloat32, {width}, Passing(allocator))));
  }
  float* const totals = sums.mutable_values<float>().data();
  float* const wide = wide_row.mutable_values<float>().data();
  std::fill_n(totals, sums.size(), 0);
  bags.ForEachKey([&](int64_t bag, int64_t key, float factor) {
    const std::byte* row = row_of(key);
    if (row == nullptr) return;
    if (is_narrow) kernels.widen(dtype, row, width, wide);
    kernels.add_scaled(is_narrow ? wide : Floats(row), factor, width, totals + bag * width);
  });
  if (is_narrow) kernels.narrow(dtype, totals, sums.size(), values.mutable_data());
  return values;
}

absl::StatusOr<Tensor> Table::FindPooled(const Tensor& keys, const Pooling& pooling,
                                         const Allocator& allocator) const {
  TY_ASSIGN_OR_RETURN(const Bags bags, CheckBags(keys, pooling));
  const ReaderLock lock(mu_);
  TY_RETURN_IF_ERROR(CheckFilled(absl::StatusCode::kFailedPrecondition));
  TY_ASSIGN_OR_RETURN(const Located located, Locate(keys, Passing(allocator)));
  return Combine(located, bags, allocator);
}

absl::StatusOr<std::optional<Write>> Table::Lookup(const Tensor& keys,
                                                   const std::optional<Pooling>& pooling,
                                                   bool stores, const Allocator& allocator,
                                                   Tensor& values) {
  if (spec_.settings.initializer == Initializer::kNone) {
    return Fail(
        absl::StatusCode::kFailedPrecondition,
        "a lookup creates rows, but the table was created without an initializer; use find");
  }
  TY_ASSIGN_OR_RETURN(Bags bags, CheckBags(keys, pooling));
  {
    const ReaderLock lock(mu_);
    TY_ASSIGN_OR_RETURN(const Located located, Locate(keys, Passing(allocator)));
    if (located.absent_count == 0) {
      TY_ASSIGN_OR_RETURN(values, Combine(located, bags, allocator));
      return std::nullopt;
    }
  }
  return MakeWrite(Cost(keys), [=, this, &values, bags = std::move(bags)](WritePlan& plan) {
    return PlanLookup(keys, bags, stores, allocator, values, plan);
  });
}

absl::StatusOr<Tensor> Table::NewRows(absl::Span<const std::byte* const> keys,
                                      const Allocator& allocator) const {
  const int64_t width = spec_.value_width();
  TY_ASSIGN_OR_RETURN(
      Tensor rows,
      Tensor::Allocate(DType::kFloat32, Concat({std::ssize(keys)}, spec_.value_shape), allocator));
  for (size_t i = 0; i < keys.size(); ++i) {
    InitializeRow(spec_.settings, key_format_.Hash(keys[i], 0),
                  rows.mutable_values<float>().subspan(i * width, width));
  }
  return FromFloat32(rows, spec_.value_dtype, allocator);
}

absl::Status Table::PlanLookup(const Tensor& keys, const Bags& bags, bool stores,
                               const Allocator& for_reply, Tensor& values, WritePlan& plan) {
  // A write that has counted sightings must not be planned a second time.
  const bool may_postpone = spec_.settings.is_capped() || sightings_ != nullptr;
  if (may_postpone && !plan.pending().empty()) return plan.Postpone();
  const Allocator passing = Passing(plan.allocator());
  const ReaderLock lock(mu_);
  TY_ASSIGN_OR_RETURN(Located located, LocateLatest(keys, plan));
  TY_ASSIGN_OR_RETURN(const DistinctKeys distinct,
                      Named(DistinctKeys::Of(key_format_, keys, passing)));
  TY_ASSIGN_OR_RETURN(const Reservation memory, Named(passing.Reserve(distinct.keys.size() * 16)));

  std::vector<uint32_t> misses(distinct.keys.size());
  for (size_t i = 0; i < located.rows.size(); ++i) {
    misses[distinct.places[i]] += located.rows[i].values == nullptr;
  }
  std::vector<const std::byte*> admitted;
  std::vector<RowNumber> places(distinct.keys.size(), kNoRow);  // Among the admitted.
  const auto hash = [&](const std::byte* key) { return key_format_.Hash(key, generation()); };
  for (size_t i = 0; i < distinct.keys.size(); ++i) {
    if (misses[i] == 0) continue;
    if (sightings_ && (!stores || sightings_->Add(hash(distinct.keys[i]), misses[i]) <
                                      spec_.settings.admit_after)) {
      continue;
    }
    places[i] = admitted.size();
    admitted.push_back(distinct.keys[i]);
  }

  Rows created;
  TY_ASSIGN_OR_RETURN(created.keys,
                      Named(Collect(spec_.key_dtype, spec_.key_shape, admitted, passing)));
  TY_ASSIGN_OR_RETURN(created.values, Named(NewRows(admitted, passing)));
  for (size_t i = 0; i < located.rows.size(); ++i) {
    const RowNumber place = places[distinct.places[i]];
    if (place != kNoRow) located.rows[i].values = created.values.data() + place * spec_.row_bytes();
  }
  TY_ASSIGN_OR_RETURN(values, Combine(located, bags, for_reply));
  if (!stores) return absl::OkStatus();
  TY_RETURN_IF_ERROR(PlanStore(std::move(created), &keys, plan));
  if (sightings_) {
    for (const std::byte* key : admitted) sightings_->Forget(hash(key));
  }
  return absl::OkStatus();
}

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
  bags.ForEachKey([&](int64_t bag, int64_t key, float factor) {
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
  });
  return sums;
}

absl::StatusOr<Write> Table::ApplyGradients(const Tensor& keys, const Tensor& gradients,
                                            const std::optional<Pooling>& pooling,
                                            std::optional<double> learning_rate,
                                            const Allocator& allocator) {
  if (spec_.settings.optimizer == Optimizer::kNone) {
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
  // It costs nothing, and so can be in a group with a write of any size.
  if (sums.keys.size() == 0) return absl::OkStatus();
  const Allocator passing = Passing(plan.allocator());
  const ReaderLock lock(mu_);
  TY_ASSIGN_OR_RETURN(Located located, LocateLatest(sums.keys, plan));
  Rows stepped = {sums.keys};
  Tensor new_rows;
  if (located.absent_count > 0) {
    // A key that has not been admitted gets no step. Any other starts from a new row.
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
    if (i + kLead < located.rows.size()) {
      PrefetchRow(located.rows[i + kLead].values, row_bytes);
      PrefetchRow(located.rows[i + kLead].slots, slots_.width * sizeof(float));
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
