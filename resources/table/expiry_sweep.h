// The schedule by which a table expires rows.
#pragma once

#include <algorithm>
#include <optional>

#include "resources/table/rows/row_store.h"
#include "tensor/status.h"

namespace tensoryard {

// Finds the rows that have outlived the time to live, by sweeping the store in short steps. Not
// thread-safe.
class ExpirySweep {
 public:
  explicit ExpirySweep(double seconds_to_live)
      : time_to_live_(std::chrono::duration_cast<ServiceTime>(
            std::chrono::duration<double>(seconds_to_live))) {}

  // The most by which a row outlives its time.
  ServiceTime precision() const { return std::max(time_to_live_ / 10, kShortestPause); }
  // When the next step should be taken.
  Instant due() const { return due_; }

  // Examines the next stretch of rows, and returns the keys of the expired ones for the caller to
  // erase. No row expires while `clock` stands.
  absl::StatusOr<Tensor> Step(const RowStore& store, const ServiceClock& clock,
                              const Allocator& allocator) {
    due_ = Now() + kShortestPause;
    if (!clock.is_running()) return Tensor();
    const ServiceTime now = clock.now();
    if (!cursor_) started_ = oldest_ = now;
    TY_ASSIGN_OR_RETURN(RowStore::Expired expired,
                        store.FindExpired(cursor_, now - time_to_live_, allocator));
    oldest_ = std::min(oldest_, expired.oldest);
    const ServiceTime next =
        cursor_ ? now : std::max(oldest_ + time_to_live_, started_ + precision());
    due_ = Now() + (next - now);
    return std::move(expired.keys);
  }

 private:
  static constexpr ServiceTime kShortestPause = std::chrono::milliseconds(100);

  const ServiceTime time_to_live_;
  Instant due_;
  // The state of the sweep under way. There is none without a cursor.
  std::optional<RowStore::Cursor> cursor_;
  ServiceTime started_{0};
  ServiceTime oldest_{0};
};

}  // namespace tensoryard
