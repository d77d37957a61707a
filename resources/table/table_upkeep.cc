// What a table does as time passes: it expires rows, journals their use, and shrinks to a new cap.
#include <utility>

#include "resources/table/table.h"
#include "resources/table/table_effect.h"

namespace tensoryard {

std::shared_ptr<void> Table::HoldExpiry() {
  clock_.Hold();
  return {&clock_, [self = shared_from_this()](ServiceClock* clock) { clock->Release(); }};
}

void Table::NoteUse() const {
  if (!settings_.tracks_use() || usage_saver_.has_unsaved_uses()) return;
  const auto precision = sweep_ ? std::optional(sweep_->precision()) : std::nullopt;
  if (const std::optional<Instant> due = usage_saver_.NoteUse(*store_, clock_, precision))
    RequestUpkeep(std::const_pointer_cast<Resource>(shared_from_this()), *due);
}

void Table::StartFlush() {
  const ReaderLock lock(mu_);
  if (!usage_saver_.has_unsaved_uses() && !(sweep_ && store_->size() > 0)) return;
  usage_saver_.StartFlush();
  RequestUpkeep(shared_from_this(), Now());
}

void Table::PlanTick(WritePlan& plan) {
  constexpr ServiceTime kPrecision = std::chrono::milliseconds(10);
  const ServiceTime now = clock_.now();
  if (now - journaled_time_ < kPrecision) return;
  auto tick = std::make_unique<TableEffect>(TableEffect::kUsage, Rows());
  tick->usage = std::make_unique<TableUsage>(
      TableUsage{.keys = *Tensor::Allocate(spec_.key_dtype, Concat({0}, spec_.key_shape)),
                 .rows = *Tensor::Allocate(DType::kInt64, {0, TableUsage::kColumns}),
                 .time = now});
  tick->is_own_usage = true;
  tick->only_removes = true;  // On a full disk, the write that follows decides.
  plan.Add(shared_from_this(), std::move(tick));
}

Instant Table::UpkeepDue() const {
  return is_trimming_ ? Instant() : std::min(usage_saver_.due(), sweep_ ? sweep_->due() : kNever);
}

// Each write does only one of the jobs, so that a full disk, which refuses usage, does not stop
// removals.
absl::Status Table::PlanUpkeep(WritePlan& plan) {
  clock_.Start();
  const ReaderLock lock(mu_);
  if (is_trimming_) {
    // If even a short step finds no memory, later writes finish the job.
    is_trimming_ = PlanTrim(settings_, kTrimmedRowsPerWrite, plan).value_or(false);
    return absl::OkStatus();
  }
  if (sweep_ && sweep_->due() <= std::min(usage_saver_.due(), Now())) {
    TY_ASSIGN_OR_RETURN(Tensor expired, Named(sweep_->Step(*store_, clock_, plan.allocator())));
    if (expired.size() == 0) return absl::OkStatus();
    return PlanErase(std::move(expired), &Counters::expired, plan);
  }
  const RowStore* const tracked = settings_.tracks_use() ? store_.get() : nullptr;
  absl::StatusOr<std::optional<TableUsage>> usage = usage_saver_.Step(tracked, plan.allocator());
  if (sweep_ && store_->size() > 0) usage_saver_.ExpectTick(sweep_->precision());
  if (!usage.ok() || !*usage) return Named(usage.status());
  auto effect = std::make_unique<TableEffect>(TableEffect::kUsage, Rows());
  effect->usage = std::make_unique<TableUsage>(**std::move(usage));
  effect->is_own_usage = true;
  plan.Add(shared_from_this(), std::move(effect));
  return absl::OkStatus();
}

}  // namespace tensoryard
