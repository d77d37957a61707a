#include "resources/table/training/lookup.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "base/text.h"
#include "base/thread_pool.h"
#include "resources/table/quantization.h"
#include "resources/table/rows/column.h"
#include "resources/table/training/initializer.h"
#include "resources/table/training/row_optimizers.h"

namespace tensoryard {
namespace {

using Fetched = RowStore::Fetched;

// Pooling can read far more than a message holds, and keeps writers out meanwhile.
constexpr int64_t kMaxPooledBytes = int64_t{8} << 30;
constexpr uint32_t kNotAdmitted = UINT32_MAX;

// Copies the fetched rows out, pooling them if `bags` is pooled. An absent row is zeros.
absl::StatusOr<Tensor> Combine(const Table& table, const Fetched& fetched, const Bags& bags,
                               const Allocator& allocator) {
  const TableSpec& spec = table.spec();
  const Shape shape = Concat(bags.shape(), spec.value_shape);
  const DType dtype = spec.value_dtype;
  // Only a pooled read gets here with 8-bit rows.
  const int64_t row_bytes =
      spec.is_quantized() ? QuantizedBytes(spec.value_width()) : spec.row_bytes();
  const auto row_of = [&](size_t key) {
    if (key + kRowsAhead < fetched.rows.size())
      PrefetchRow(fetched.rows[key + kRowsAhead].values, row_bytes);
    return fetched.rows[key].values;
  };
  const DType result_dtype = bags.keeps_float32() ? DType::kFloat32 : dtype;
  TY_ASSIGN_OR_RETURN(Tensor values,
                      table.Named(Tensor::AllocateOutput(result_dtype, shape, allocator)));
  if (!bags.is_pooled()) {
    ThreadPool::ForEachBlock(std::ssize(fetched.rows), row_bytes, [&](int64_t begin, int64_t end) {
      for (int64_t key = begin; key < end; ++key) {
        std::byte* to = values.mutable_data() + key * row_bytes;
        const std::byte* row = row_of(key);
        row != nullptr ? std::memcpy(to, row, row_bytes) : std::memset(to, 0, row_bytes);
      }
    });
    return values;
  }
  const RowKernels& kernels = BestRowKernels();
  const int64_t width = spec.value_width();
  const bool is_narrow = dtype != DType::kFloat32 || spec.is_quantized();
  Tensor sums = values;
  Tensor wide_row;
  const Allocator scratch = allocator.ForTemporaries();
  if (result_dtype != DType::kFloat32) {
    TY_ASSIGN_OR_RETURN(sums, table.Named(Tensor::Allocate(DType::kFloat32, shape, scratch)));
  }
  if (is_narrow) {
    TY_ASSIGN_OR_RETURN(wide_row, table.Named(Tensor::Allocate(DType::kFloat32, {width}, scratch)));
  }
  float* const totals = sums.mutable_values<float>().data();
  float* const wide = wide_row.mutable_values<float>().data();
  std::fill_n(totals, sums.size(), 0);
  const auto add = [&](int64_t bag, int64_t key, float factor) {
    const std::byte* row = row_of(key);
    if (row == nullptr) return;
    if (is_narrow) WidenRow(spec, row, width, wide);
    kernels.add_scaled(is_narrow ? wide : Floats(row), factor, width, totals + bag * width);
  };
  TY_RETURN_IF_ERROR(bags.ForEachKey(add));
  if (result_dtype != DType::kFloat32)
    kernels.narrow(dtype, totals, sums.size(), values.mutable_data());
  return values;
}

absl::Status PlanLookup(Table& table, const Tensor& keys, const Bags& bags, bool stores,
                        const Allocator& for_reply, Tensor& values, WritePlan& plan) {
  Sightings* const sightings = table.sightings();
  const TableSpec& spec = table.spec();
  // A write that has counted sightings must not be planned a second time.
  const ReaderLock lock(table.mutex());
  const bool may_postpone = table.settings().is_capped() || sightings != nullptr;
  if (may_postpone && !plan.pending(table).empty() && !plan.is_transaction())
    return plan.Postpone();
  const Allocator temporaries = plan.allocator().ForTemporaries();
  // Outside a transaction, LookUpRows has counted the read already.
  if (plan.is_transaction())
    TY_RETURN_IF_ERROR(table.FetchToRead(keys, /*counts_as_use=*/true, temporaries).status());
  TY_ASSIGN_OR_RETURN(Fetched fetched, table.FetchLatest(keys, plan));
  TY_ASSIGN_OR_RETURN(const DistinctKeys distinct,
                      table.Named(DistinctKeys::Of(table.key_format(), keys, temporaries)));
  TY_ASSIGN_OR_RETURN(const Reservation memory,
                      table.Named(temporaries.Reserve(distinct.keys.size() * 20)));

  std::vector<uint32_t> misses(distinct.keys.size());
  for (size_t i = 0; i < fetched.rows.size(); ++i) {
    misses[distinct.places[i]] += fetched.rows[i].values == nullptr;
  }
  // Counted sightings cannot be undone, so a lookup that counts them must not be cancelled.
  std::optional<CurrentWork> uncancellable;
  if (sightings && stores) uncancellable.emplace(nullptr);
  std::vector<const std::byte*> admitted;
  RowStore::Hints hints;
  // Each distinct key's position in `admitted`.
  std::vector<uint32_t> places(distinct.keys.size(), kNotAdmitted);
  const auto hash = [&](const std::byte* key) {
    return table.key_format().Hash(key, table.generation());
  };
  std::vector<std::pair<uint64_t, int64_t>> counts_before;
  for (size_t i = 0; i < distinct.keys.size(); ++i) {
    if (misses[i] == 0 || (sightings && !stores)) continue;
    if (sightings) {
      const uint64_t key = hash(distinct.keys[i]);
      const int64_t count = sightings->Add(key, misses[i]);
      if (plan.is_transaction()) counts_before.emplace_back(key, count - misses[i]);
      if (count < table.settings().admit_after) continue;
    }
    places[i] = admitted.size();
    admitted.push_back(distinct.keys[i]);
    hints.uses.push_back(misses[i]);
  }
  if (!counts_before.empty()) {
    plan.IfDiscarded([sightings, counts = std::move(counts_before)] {
      for (const auto& [key, count] : counts) {
        sightings->Forget(key);
        if (count > 0) sightings->Add(key, count);
      }
    });
  }

  TableRows created;
  TY_ASSIGN_OR_RETURN(created.keys,
                      table.Named(Collect(spec.key_dtype, spec.key_shape, admitted, temporaries)));
  TY_ASSIGN_OR_RETURN(created.values, table.Named(NewRows(table, admitted, temporaries)));
  for (size_t i = 0; i < fetched.rows.size(); ++i) {
    const uint32_t place = places[distinct.places[i]];
    if (place != kNotAdmitted)
      fetched.rows[i].values = created.values.data() + place * spec.row_bytes();
  }
  TY_ASSIGN_OR_RETURN(values, Combine(table, fetched, bags, for_reply));
  if (!stores) return absl::OkStatus();
  TY_RETURN_IF_ERROR(table.PlanStore(std::move(created), &keys, plan, std::move(hints)));
  if (sightings) {
    for (const std::byte* key : admitted) sightings->Forget(hash(key));
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<Tensor> FromFloat32(const Tensor& wide, DType dtype, const Allocator& allocator) {
  if (dtype == DType::kFloat32) return wide;
  TY_ASSIGN_OR_RETURN(Tensor narrow, Tensor::Allocate(dtype, wide.shape(), allocator));
  BestRowKernels().narrow(dtype, Floats(wide.data()), wide.size(), narrow.mutable_data());
  return narrow;
}

absl::StatusOr<Bags> BagsOf(const Table& table, const Tensor& keys,
                            const std::optional<Pooling>& pooling) {
  const TableSpec& spec = table.spec();
  TY_ASSIGN_OR_RETURN(const Shape batch, table.CheckArguments(keys));
  if (pooling) TY_RETURN_IF_ERROR(table.Named(spec.CheckHasArithmetic("pooling")));
  if (const int64_t bytes = SaturatingProduct(NumElements(batch), spec.row_bytes());
      bytes > kMaxPooledBytes) {
    return table.Fail(absl::StatusCode::kResourceExhausted,
                      "the rows of one call's keys may take at most %s, but these take %s",
                      FormatBytes(kMaxPooledBytes), FormatBytes(bytes));
  }
  return table.Named(Bags::Of(batch, pooling));
}

absl::StatusOr<Tensor> NewRows(const Table& table, absl::Span<const std::byte* const> keys,
                               const Allocator& allocator) {
  const TableSpec& spec = table.spec();
  const int64_t width = spec.value_width();
  const Shape shape = Concat({std::ssize(keys)}, spec.value_shape);
  TY_ASSIGN_OR_RETURN(Tensor rows, Tensor::Allocate(DType::kFloat32, shape, allocator));
  for (size_t i = 0; i < keys.size(); ++i) {
    if ((i + 1) % 1024 == 0) TY_RETURN_IF_ERROR(CurrentWork::CheckWanted());
    InitializeRow(spec.settings, table.key_format().Hash(keys[i], 0),
                  rows.mutable_values<float>().subspan(i * width, width));
  }
  return FromFloat32(rows, spec.value_dtype, allocator);
}

bool InitialRows::Has(const std::byte* key, const std::byte* row) {
  if (table_.spec().settings.initializer == Initializer::kNone) return false;
  const uint64_t hash = table_.key_format().Hash(key, 0);
  // A trained row nearly always differs in its first element already.
  return StartsAsInitial(hash, row, 1) && StartsAsInitial(hash, row, table_.spec().value_width());
}

bool InitialRows::StartsAsInitial(uint64_t key_hash, const std::byte* row, int64_t count) {
  const TableSpec& spec = table_.spec();
  wide_.resize(count);
  InitializeRow(spec.settings, key_hash, absl::MakeSpan(wide_));
  if (spec.value_dtype == DType::kFloat32)
    return std::equal(wide_.begin(), wide_.end(), Floats(row));
  narrow_.resize(count * ElementSize(spec.value_dtype));
  BestRowKernels().narrow(spec.value_dtype, wide_.data(), count, narrow_.data());
  return std::equal(narrow_.begin(), narrow_.end(), row);
}

absl::StatusOr<Tensor> FindPooledRows(const Table& table, const Tensor& keys,
                                      const Pooling& pooling, bool counts_as_use,
                                      const Allocator& allocator) {
  TY_ASSIGN_OR_RETURN(const Bags bags, BagsOf(table, keys, pooling));
  const ReaderLock lock(table.mutex());
  TY_RETURN_IF_ERROR(table.CheckFilled(absl::StatusCode::kFailedPrecondition));
  TY_ASSIGN_OR_RETURN(const Fetched fetched, table.FetchToRead(keys, counts_as_use, allocator));
  return Combine(table, fetched, bags, allocator);
}

absl::StatusOr<std::optional<Write>> LookUpRows(Table& table, const Tensor& keys,
                                                const std::optional<Pooling>& pooling, bool stores,
                                                const Allocator& allocator, Tensor& values,
                                                bool always_plans) {
  const TableSpec& spec = table.spec();
  if (spec.settings.initializer == Initializer::kNone) {
    return table.Fail(
        absl::StatusCode::kFailedPrecondition,
        "a lookup creates rows, but the table was created without an initializer; use find");
  }
  TY_ASSIGN_OR_RETURN(Bags bags, BagsOf(table, keys, pooling));
  if (!always_plans) {
    const ReaderLock lock(table.mutex());
    TY_ASSIGN_OR_RETURN(const Fetched fetched,
                        table.FetchToRead(keys, /*counts_as_use=*/true, allocator));
    if (fetched.absent_count == 0) {
      TY_ASSIGN_OR_RETURN(values, Combine(table, fetched, bags, allocator));
      return std::nullopt;
    }
  }
  auto planner = [=, &table, &values, bags = std::move(bags)](WritePlan& plan) {
    return PlanLookup(table, keys, bags, stores, allocator, values, plan);
  };
  return table.MakeWrite(table.Cost(keys), std::move(planner));
}

}  // namespace tensoryard
