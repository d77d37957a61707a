#include "resources/table/usage_saver.h"

#include <algorithm>

#include "tensor/status.h"

namespace tensoryard {
namespace {

// A pass journals about 32 bytes for each row that was used, so these allow about 3 MB a second.
constexpr ServiceTime kShortestDelay = std::chrono::seconds(1);
constexpr ServiceTime kDelayPerRow = std::chrono::microseconds(10);

constexpr ServiceTime kLongestTick = std::chrono::minutes(1);

}  // namespace

std::optional<Instant> UsageSaver::NoteUse(const RowStore& store, const ServiceClock& clock,
                                           std::optional<ServiceTime> precision) {
  ServiceTime none = kNoUse;
  if (has_unsaved_uses() || !unsaved_since_.compare_exchange_strong(none, clock.now()))
    return std::nullopt;
  const ServiceTime delay = std::max(kShortestDelay, store.size() * kDelayPerRow);
  return pass_due_ = Now() + std::min(delay, precision.value_or(delay));
}

void UsageSaver::ExpectTick(ServiceTime precision) {
  if (tick_due_ == kNever) tick_due_ = Now() + std::min(precision, kLongestTick);
}

Instant UsageSaver::due() const {
  return cursor_ || is_flushing() ? last_step_ : std::min(pass_due_.load(), tick_due_);
}

absl::StatusOr<std::optional<TableUsage>> UsageSaver::Step(const RowStore* store,
                                                           const Allocator& allocator) {
  last_step_ = Now();
  if (store == nullptr) cursor_.reset();
  if (!cursor_) {
    flushes_done_ = flushes_begun_;
    flushes_begun_ = flushes_asked_;
    const bool begins_pass = is_flushing() || pass_due_.load() <= last_step_;
    if (!begins_pass && tick_due_ > last_step_) return std::nullopt;
    tick_due_ = kNever;
    if (begins_pass) pass_due_ = kNever;
    since_ = begins_pass ? unsaved_since_.exchange(kNoUse) : kNoUse;
    if (store == nullptr) return std::nullopt;
    // A tick starts beyond the last row.
    if (since_ == kNoUse) cursor_ = {.position = RowStore::kEndOfHashSlots};
  }
  TY_ASSIGN_OR_RETURN(TableUsage usage, store->ReadUsage(cursor_, since_, allocator));
  if (cursor_ && usage.keys.size() == 0) return std::nullopt;
  return usage;
}

}  // namespace tensoryard
