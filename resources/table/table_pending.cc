// How planners see a table as a plan's pending effects will leave it.
#include <any>
#include <utility>

#include "resources/table/table.h"
#include "resources/table/table_effect.h"

namespace tensoryard {
namespace {

// Roughly what one key takes in an index of pending rows, in memory and in work.
constexpr int64_t kIndexedKeyBytes = 64;

}  // namespace

// An index of the first `effect_count` pending effects.
struct Table::PendingRows {
  const RowStore* store;                // The table's own, or that of the last pending import.
  KeyMap<RowStore::Fetched::Row> rows;  // The latest row of each key that has changed since.
  size_t effect_count = 0;
  // Shared only because a std::any must be copyable.
  std::vector<std::shared_ptr<Reservation>> memory = {};
};

absl::StatusOr<const Table::PendingRows*> Table::IndexPending(WritePlan& plan) const {
  std::any& scratch = plan.scratch(*this);
  if (!scratch.has_value())
    scratch = PendingRows{store_.get(), KeyMap<RowStore::Fetched::Row>(KeyTraits(key_format_))};
  auto& pending = std::any_cast<PendingRows&>(scratch);
  const int64_t row_bytes = stored_spec_.row_bytes();
  const int64_t optimizer_slot_bytes = spec_.optimizer_slot_bytes();
  for (const Effect* each : plan.pending(*this).subspan(pending.effect_count)) {
    const auto& effect = static_cast<const TableEffect&>(*each);
    // Any other group is small enough to index without a reservation.
    if (plan.is_transaction() && effect.type != TableEffect::kReplace) {
      const int64_t bytes = key_format_.Count(effect.rows.keys) * kIndexedKeyBytes;
      TY_ASSIGN_OR_RETURN(Reservation memory,
                          Named(plan.allocator().ForTemporaries().Reserve(bytes)));
      pending.memory.push_back(std::make_shared<Reservation>(std::move(memory)));
    }
    ++pending.effect_count;
    if (effect.type == TableEffect::kReplace) {
      pending.store = effect.store.get();
      pending.rows.clear();
      continue;
    }
    const Rows& rows = effect.rows;
    for (int64_t i = 0; i < key_format_.Count(rows.keys); ++i) {
      RowStore::Fetched::Row& row = pending.rows[key_format_.At(rows.keys, i)] = {};
      if (effect.type == TableEffect::kUpsert) row.values = rows.values.data() + i * row_bytes;
      if (rows.optimizer_slots)
        row.optimizer_slots = rows.optimizer_slots->data() + i * optimizer_slot_bytes;
    }
  }
  return &pending;
}

absl::StatusOr<RowStore::Fetched> Table::FetchLatest(const Tensor& keys, WritePlan& plan) const {
  const Allocator allocator = plan.allocator().ForTemporaries();
  if (plan.pending(*this).empty())
    return Named(store_->Fetch(keys, /*counts_as_use=*/false, allocator));
  TY_ASSIGN_OR_RETURN(const PendingRows* const pending, IndexPending(plan));
  TY_ASSIGN_OR_RETURN(RowStore::Fetched fetched,
                      Named(pending->store->Fetch(keys, /*counts_as_use=*/false, allocator)));
  for (size_t i = 0; i < fetched.rows.size(); ++i) {
    const auto found = pending->rows.find(key_format_.At(keys, i));
    if (found == pending->rows.end()) continue;
    fetched.absent_count += (found->second.values == nullptr) - (fetched.rows[i].values == nullptr);
    fetched.rows[i] = found->second;
    fetched.hints.places[i] = RowStore::Hints::kNone;
  }
  return fetched;
}

absl::StatusOr<Table::Forecast> Table::ForecastAfter(const Rows* rows, const Tensor* used_keys,
                                                     WritePlan& plan) const {
  const Allocator allocator = plan.allocator().ForTemporaries();
  TY_ASSIGN_OR_RETURN(const PendingRows* const pending, IndexPending(plan));
  const int64_t key_count = std::ssize(pending->rows) + (rows != nullptr ? rows->keys.size() : 0) +
                            (used_keys != nullptr ? used_keys->size() : 0);
  TY_RETURN_IF_ERROR(plan.Spend(key_count * kIndexedKeyBytes));
  TY_ASSIGN_OR_RETURN(const Reservation memory,
                      Named(allocator.Reserve(key_count * kIndexedKeyBytes)));
  KeyMap<RowStore::Fetched::Row> changed = pending->rows;
  for (int64_t i = 0; rows != nullptr && i < key_format_.Count(rows->keys); ++i)
    changed[key_format_.At(rows->keys, i)] = {rows->values.data() + i * stored_spec_.row_bytes()};
  std::vector<const std::byte*> keys;
  for (const auto& [key, row] : changed) keys.push_back(key);
  for (int64_t i = 0; used_keys != nullptr && i < key_format_.Count(*used_keys); ++i)
    keys.push_back(key_format_.At(*used_keys, i));

  Forecast forecast = {.store = pending->store, .load = pending->store->load()};
  TY_ASSIGN_OR_RETURN(forecast.keys,
                      Named(Collect(spec_.key_dtype, spec_.key_shape, keys, allocator)));
  TY_ASSIGN_OR_RETURN(
      const RowStore::Fetched stored,
      Named(pending->store->Fetch(forecast.keys, /*counts_as_use=*/false, allocator)));
  const auto count = [&](const std::byte* key, const std::byte* values, int64_t sign) {
    if (values == nullptr) return;
    forecast.load.rows += sign;
    forecast.load.bytes += sign * pending->store->BytesOf(key, values);
  };
  size_t place = 0;
  for (const auto& [key, row] : changed) {
    count(key, stored.rows[place++].values, -1);
    count(key, row.values, 1);
  }
  return forecast;
}

absl::StatusOr<int64_t> Table::LatestSize(WritePlan& plan) const {
  const ReaderLock lock(mu_);
  TY_ASSIGN_OR_RETURN(const Forecast forecast, ForecastAfter(nullptr, nullptr, plan));
  return forecast.load.rows;
}

absl::StatusOr<std::shared_ptr<Resource>> Table::Preview(const Tensor* keys,
                                                         WritePlan& plan) const {
  if (keys == nullptr) return Resource::Preview(nullptr, plan);
  TY_RETURN_IF_ERROR(CheckArguments(*keys).status());
  TY_RETURN_IF_ERROR(plan.Spend(Cost(*keys)));
  const Allocator allocator = plan.allocator().ForTemporaries();
  TY_ASSIGN_OR_RETURN(const DistinctKeys distinct,
                      Named(DistinctKeys::Of(key_format_, *keys, allocator)));
  Rows rows;
  TY_ASSIGN_OR_RETURN(rows.keys,
                      Named(Collect(spec_.key_dtype, spec_.key_shape, distinct.keys, allocator)));
  {
    const ReaderLock lock(mu_);
    TY_ASSIGN_OR_RETURN(const RowStore::Fetched fetched, FetchLatest(rows.keys, plan));
    std::vector<const std::byte*> found_keys;
    std::vector<const std::byte*> found_rows;
    for (size_t i = 0; i < fetched.rows.size(); ++i) {
      if (fetched.rows[i].values == nullptr) continue;
      found_keys.push_back(distinct.keys[i]);
      found_rows.push_back(fetched.rows[i].values);
    }
    TY_ASSIGN_OR_RETURN(rows.keys,
                        Named(Collect(spec_.key_dtype, spec_.key_shape, found_keys, allocator)));
    TY_ASSIGN_OR_RETURN(
        rows.values,
        Named(Collect(stored_spec_.value_dtype, stored_spec_.value_shape, found_rows, allocator)));
  }
  // A table with a pending effect is filled, as a draft is.
  TY_ASSIGN_OR_RETURN(const auto copy, Named(Make(handle(), spec_, allocator, /*is_draft=*/true)));
  copy->previewed_ = this;
  const WriterLock lock(copy->mu_);
  TY_ASSIGN_OR_RETURN(const Reservation room,
                      Named(allocator.Reserve(copy->store_->GrowthBound(rows))));
  copy->store_->Upsert(rows, {});
  return copy;
}

}  // namespace tensoryard
