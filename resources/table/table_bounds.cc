// How a table keeps within its cap.
#include <utility>

#include "absl/strings/str_cat.h"
#include "resources/table/table.h"

namespace tensoryard {
namespace {

using Load = RowStore::Load;

constexpr int64_t kNoCap = INT64_MAX;

Load WholeCap(const TableSettings& settings) {
  return {settings.max_rows > 0 ? settings.max_rows : kNoCap,
          settings.max_bytes > 0 ? settings.max_bytes : kNoCap};
}

// How far `load` is above `cap`. Nullopt if it is within.
std::optional<Load> Excess(Load load, Load cap) {
  if (load.rows <= cap.rows && load.bytes <= cap.bytes) return std::nullopt;
  return Load{std::max<int64_t>(load.rows - cap.rows, 0),
              std::max<int64_t>(load.bytes - cap.bytes, 0)};
}

// The part of `cap` that falls to `hash_slots`. The parts of all hash slots add up to `cap`.
int64_t PartOf(int64_t cap, const HashSlotSet& hash_slots) {
  const int64_t rest = cap % kHashSlotCount;
  int64_t part = cap / kHashSlotCount * static_cast<int64_t>(hash_slots.count());
  for (int i = 0; i < kHashSlotCount; ++i)
    part += hash_slots[i] ? rest * (i + 1) / kHashSlotCount - rest * i / kHashSlotCount : 0;
  return part;
}

// The error for a `load` that exceeds `cap`, which is that of `settings` or a shard's share of it.
absl::Status OverCap(const TableSettings& settings, Load cap, Load load, absl::string_view what) {
  const bool by_rows = load.rows > cap.rows;
  const int64_t whole = by_rows ? settings.max_rows : settings.max_bytes;
  const int64_t share = by_rows ? cap.rows : cap.bytes;
  return Error(absl::StatusCode::kResourceExhausted,
               "its %s is %d%s, but %s %d row%s of %d bytes in all",
               by_rows ? "max_rows" : "max_bytes", whole,
               share < whole ? absl::StrCat(", of which this shard has ", share) : "", what,
               load.rows, load.rows == 1 ? "" : "s", load.bytes);
}

}  // namespace

Load Table::ShareOfCap(const TableSettings& settings, const WritePlan& plan) const {
  Load cap = WholeCap(settings);
  if (!spec_.is_sharded() || settings.cap_scope == CapScope::kShard) return cap;
  const HashSlotSet owned = plan.owned_hash_slots();
  if (owned.all()) return cap;
  // During a move, the store also has rows that count toward another shard's share.
  int64_t foreign = 0;
  for (int i = 0; i < kHashSlotCount; ++i) foreign += owned[i] ? 0 : store_->SizeOf(i);
  const int64_t foreign_bytes = foreign > 0 ? store_->load().bytes / store_->size() * foreign : 0;
  if (cap.rows != kNoCap) cap.rows = PartOf(cap.rows, owned) + foreign;
  if (cap.bytes != kNoCap) cap.bytes = PartOf(cap.bytes, owned) + foreign_bytes;
  return cap;
}

Load Table::Allowance(const TableSettings& settings, int64_t most_rows,
                      const WritePlan& plan) const {
  const Load share = ShareOfCap(settings, plan);
  const Load load = store_->load();
  if (load.rows <= most_rows) return share;
  return {std::max(share.rows, load.rows - most_rows),
          std::max(share.bytes, load.bytes - load.bytes / load.rows * most_rows)};
}

absl::Status Table::CheckImportFits(const TableSettings& settings, Load load) {
  const Load cap = WholeCap(settings);
  return Excess(load, cap) ? OverCap(settings, cap, load, "the import has") : absl::OkStatus();
}

absl::StatusOr<Tensor> Table::MakeRoom(const Rows& rows, const Tensor* used_keys,
                                       WritePlan& plan) const {
  const Allocator allocator = plan.allocator().ForTemporaries();
  Forecast forecast = {store_.get()};
  if (plan.pending(*this).empty()) {
    TY_ASSIGN_OR_RETURN(forecast.load, Named(store_->LoadAfter(rows, allocator)));
    if (used_keys != nullptr) forecast.keys = *used_keys;
  } else {
    TY_ASSIGN_OR_RETURN(forecast, ForecastAfter(&rows, used_keys, plan));
  }
  const Load load = forecast.load;
  if (used_keys == nullptr) {
    TY_RETURN_IF_ERROR(Named(CheckImportFits(settings_, load)));
    return Tensor();
  }
  const Load allowed = Allowance(settings_, kTrimmedRowsPerWrite, plan);
  const std::optional<Load> excess = Excess(load, allowed);
  if (!excess) return Tensor();
  TY_ASSIGN_OR_RETURN(
      RowStore::Victims victims,
      Named(forecast.store->ChooseVictims(*excess, settings_.eviction, forecast.keys, allocator)));
  const Load left = {load.rows - victims.load.rows, load.bytes - victims.load.bytes};
  if (Excess(left, allowed))
    return Named(OverCap(settings_, allowed, left, "this call alone needs"));
  return std::move(victims.keys);
}

absl::StatusOr<bool> Table::PlanTrim(const TableSettings& settings, int64_t most_rows,
                                     WritePlan& plan) {
  const std::optional<Load> excess = Excess(store_->load(), Allowance(settings, most_rows, plan));
  if (!excess) return false;
  TY_ASSIGN_OR_RETURN(RowStore::Victims victims,
                      store_->ChooseVictims(*excess, settings.eviction, Tensor(),
                                            plan.allocator().ForTemporaries()));
  if (victims.keys.size() == 0) return false;
  TY_RETURN_IF_ERROR(PlanErase(std::move(victims.keys), &Counters::evicted, plan));
  return true;
}

}  // namespace tensoryard
