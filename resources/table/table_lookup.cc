// Lookups that create rows, and pooling.
#include <algorithm>
#include <cstring>
#include <utility>

#include "base/text.h"
#include "resources/table/initializer.h"
#include "resources/table/located.h"
#include "resources/table/table_effect.h"

namespace tensoryard {
namespace {

// Pooling can read far more than a message holds, and keeps writers out meanwhile.
constexpr int64_t kMaxPooledBytes = int64_t{8} << 30;

}  // namespace

// The latest row of each key that the group's first `effect_count` pending effects touch.
struct Table::Pending {
  KeyMap<Located::Row> rows;
  size_t effect_count = 0;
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
    if (row != KeyIndex::kNoRow)
      located.rows[i] = {store_->ValuesAt(row), store_->OptimizerSlotsAt(row)};
    located.absent_count += row == KeyIndex::kNoRow;
  }
  return located;
}

absl::StatusOr<Table::Located> Table::LocateLatest(const Tensor& keys, WritePlan& plan) const {
  TY_ASSIGN_OR_RETURN(Located located, Locate(keys, Passing(plan.allocator())));
  const absl::Span<const Effect* const> effects = plan.pending(*this);
  if (effects.empty()) return located;
  std::any& scratch = plan.scratch(*this);
  if (!scratch.has_value()) scratch = Pending{KeyMap<Located::Row>(KeyTraits(key_format_))};
  auto& pending = std::any_cast<Pending&>(scratch);
  for (; pending.effect_count < effects.size(); ++pending.effect_count) {
    const auto& effect = static_cast<const TableEffect&>(*effects[pending.effect_count]);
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
    located.numbers[i] = KeyIndex::kNoRow;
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
    if (key + kRowsAhead < located.rows.size())
      PrefetchRow(located.rows[key + kRowsAhead].values, row_bytes);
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
  const auto add = [&](int64_t bag, int64_t key, float factor) {
    const std::byte* row = row_of(key);
    if (row == nullptr) return;
    if (is_narrow) kernels.widen(dtype, row, width, wide);
    kernels.add_scaled(is_narrow ? wide : Floats(row), factor, width, totals + bag * width);
  };
  TY_RETURN_IF_ERROR(bags.ForEachKey(add));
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
    if ((i + 1) % 1024 == 0) TY_RETURN_IF_ERROR(CurrentWork::CheckWanted());
    InitializeRow(spec_.settings, key_format_.Hash(keys[i], 0),
                  rows.mutable_values<float>().subspan(i * width, width));
  }
  return FromFloat32(rows, spec_.value_dtype, allocator);
}

absl::Status Table::PlanLookup(const Tensor& keys, const Bags& bags, bool stores,
                               const Allocator& for_reply, Tensor& values, WritePlan& plan) {
  // A write that has counted sightings must not be planned a second time.
  const bool may_postpone = spec_.settings.is_capped() || sightings_ != nullptr;
  if (may_postpone && !plan.pending(*this).empty()) return plan.Postpone();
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
  // Counted sightings cannot be undone, so a lookup that counts them must not be cancelled.
  std::optional<CurrentWork> uncancellable;
  if (sightings_ && stores) uncancellable.emplace(nullptr);
  std::vector<const std::byte*> admitted;
  // Each distinct key's position in `admitted`.
  std::vector<RowNumber> places(distinct.keys.size(), KeyIndex::kNoRow);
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
    if (place != KeyIndex::kNoRow)
      located.rows[i].values = created.values.data() + place * spec_.row_bytes();
  }
  TY_ASSIGN_OR_RETURN(values, Combine(located, bags, for_reply));
  if (!stores) return absl::OkStatus();
  TY_RETURN_IF_ERROR(PlanStore(std::move(created), &keys, plan));
  if (sightings_) {
    for (const std::byte* key : admitted) sightings_->Forget(hash(key));
  }
  return absl::OkStatus();
}

}  // namespace tensoryard
