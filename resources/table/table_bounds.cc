// How a table keeps within its cap and its rows' time to live.
#include <utility>

#include "absl/strings/str_cat.h"
#include "resources/table/table.h"

namespace tensoryard {

RowStore::Load Table::Excess(RowStore::Load load) const {
  const TableSettings& settings = spec_.settings;
  return {settings.max_rows > 0 ? std::max<int64_t>(load.rows - settings.max_rows, 0) : 0,
          settings.max_bytes > 0 ? std::max<int64_t>(load.bytes - settings.max_bytes, 0) : 0};
}

absl::Status Table::CheckWithinCap(RowStore::Load load, absl::string_view what) const {
  const RowStore::Load excess = Excess(load);
  if (excess.rows == 0 && excess.bytes == 0) return absl::OkStatus();
  const TableSettings& settings = spec_.settings;
  return Fail(absl::StatusCode::kResourceExhausted, "its %s, but %s %d row%s of %d bytes in all",
              excess.rows > 0 ? absl::StrCat("max_rows is ", settings.max_rows)
                              : absl::StrCat("max_bytes is ", settings.max_bytes),
              what, load.rows, load.rows == 1 ? "" : "s", load.bytes);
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
  const RowStore::Load load = forecast.load;
  if (used_keys == nullptr) TY_RETURN_IF_ERROR(CheckWithinCap(load, "the import has"));
  const RowStore::Load excess = Excess(load);
  if (excess.rows == 0 && excess.bytes == 0) return Tensor();
  TY_ASSIGN_OR_RETURN(RowStore::Victims victims,
                      Named(forecast.store->ChooseVictims(excess, forecast.keys, allocator)));
  TY_RETURN_IF_ERROR(CheckWithinCap(
      {load.rows - victims.load.rows, load.bytes - victims.load.bytes}, "this call alone needs"));
  return std::move(victims.keys);
}

std::shared_ptr<void> Table::HoldExpiry() {
  if (!sweep_) return nullptr;
  sweep_->Hold();
  return {&*sweep_, [self = shared_from_this()](ExpirySweep* sweep) { sweep->Release(); }};
}

absl::Status Table::PlanUpkeep(WritePlan& plan) {
  const ReaderLock lock(mu_);
  TY_ASSIGN_OR_RETURN(Tensor expired, Named(sweep_->Step(*store_, plan.allocator())));
  if (expired.size() > 0) PlanErase(std::move(expired), &Table::expired_, plan);
  return absl::OkStatus();
}

}  // namespace tensoryard
