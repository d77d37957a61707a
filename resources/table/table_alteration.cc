// How a live table's settings change.
#include <utility>

#include "resources/table/table.h"
#include "resources/table/table_effect.h"

namespace tensoryard {
namespace {

// So that most tables are within a lower cap by the time that the caller is answered.
constexpr int64_t kTrimmedRowsPerAlteration = 1 << 18;

}  // namespace

void Table::Adopt(const TableSettings& settings) {
  settings_ = settings;
  is_capped_ = settings.is_capped();
  store_->TrackUsage(settings, clock_);
  Tier(settings.memory_bytes);
  sweep_.reset();
  if (settings.time_to_live > 0) sweep_.emplace(settings.time_to_live);
  if (settings.admit_after <= 1) sightings_ = nullptr;
  if (settings.admit_after > 1 && sightings_ == nullptr)
    sightings_ = std::make_unique<Sightings>(budget_);
}

absl::StatusOr<TableSettings> Table::AlteredSettings(const Attrs& changes) const {
  if (spec_.type != TableSpec::Type::kMutable) {
    return Fail(absl::StatusCode::kFailedPrecondition,
                "TensorFlow's static and dense tables have no settings to alter");
  }
  TY_ASSIGN_OR_RETURN(TableSettings altered, Named(settings_.Altered(changes)));
  TY_RETURN_IF_ERROR(Named(CheckHasTier(altered, budget_)));
  if (is_tiered_ && altered.memory_bytes == 0) {
    return Reject(
        "a tiered table stays tiered, so memory_bytes must be above 0; to keep all rows in memory, "
        "raise it above the table's size");
  }
  // Two clients may name the columns at once, and the second must learn that it has lost.
  if (!settings_.columns.empty() && !altered.columns.empty() &&
      altered.columns != settings_.columns) {
    return Fail(absl::StatusCode::kAlreadyExists,
                "its columns have other names; to rename them, first set an empty list");
  }
  return altered;
}

absl::Status Table::CheckAlter(const Attrs& changes) const {
  const ReaderLock lock(mu_);
  TY_ASSIGN_OR_RETURN(const TableSettings altered, AlteredSettings(changes));
  const int64_t growth = store_->GrowthToTrack(altered);
  return growth > 0 ? Named(budget_.Reserve(growth).status()) : absl::OkStatus();
}

absl::Status Table::PlanSettings(const TableSettings& settings, const Allocator& allocator,
                                 WritePlan& plan) {
  auto effect = std::make_unique<TableEffect>(TableEffect::kSettings, Rows());
  effect->settings = std::make_unique<TableSettings>(settings);
  effect->repeated_bytes = store_->GrowthToTrack(settings);
  if (effect->repeated_bytes > 0) {
    TY_ASSIGN_OR_RETURN(effect->room, Named(allocator.Reserve(effect->repeated_bytes)));
  }
  PlanTick(plan);
  plan.Add(shared_from_this(), std::move(effect));
  return absl::OkStatus();
}

Write Table::Alter(Attrs changes, bool overdraws) {
  constexpr int64_t kBytesPerRow = 64;  // To start tracking it, or to consider it for eviction.
  return MakeWrite(size() * kBytesPerRow,
                   [this, changes = std::move(changes), overdraws](WritePlan& plan) {
                     if (!plan.pending(*this).empty()) return plan.Postpone();
                     const ReaderLock lock(mu_);
                     TY_ASSIGN_OR_RETURN(const TableSettings altered, AlteredSettings(changes));
                     // If there is no memory to choose this many rows, upkeep evicts them in
                     // smaller steps.
                     if (changes.contains("max_rows") || changes.contains("max_bytes"))
                       PlanTrim(altered, kTrimmedRowsPerAlteration, plan).IgnoreError();
                     Allocator allocator = plan.allocator();
                     allocator.overdraw = overdraws;
                     allocator.share_of_spare = 0;
                     return PlanSettings(altered, allocator, plan);
                   });
}

}  // namespace tensoryard
