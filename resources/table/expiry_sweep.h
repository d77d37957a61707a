// The schedule by which a table expires unused rows.
#pragma once

#include <algorithm>
#include <atomic>
#include <optional>

#include "resources/table/rows/row_store.h"
#include "tensor/status.h"

namespace tensoryard {

// Finds the rows that have gone unused for longer than the time to live, by sweeping the store in
// short steps. Not thread-safe, except for Hold and Release.
class ExpirySweep {
 public:
  explicit ExpirySweep(double seconds_to_live)
      : time_to_live_(std::chrono::duration_cast<Instant::duration>(
            std::chrono::duration<double>(seconds_to_live))) {}

  // When the next step should be taken. A row outlives its time by a tenth, or 0.1 s, at most.
  Instant due() const { return due_; }
  // Every row counts as used at the next step, which is due at once.
  void Restart() {
    first_step_.reset();
    due_ = {};
  }
  // No row expires between Hold and the matching Release, at which every row counts as used.
  void Hold() { ++holds_; }
  void Release() {
    released_ = Now();
    --holds_;
  }

  // Examines the next stretch of rows, and returns the keys of the expired ones for the caller to
  // erase.
  absl::StatusOr<Tensor> Step(const RowStore& store, const Allocator& allocator) {
    const Instant now = Now();
    due_ = now + kShortestPause;
    if (holds_ > 0) return Tensor();
    first_step_ = std::max(first_step_.value_or(now), released_.load());
    if (now < *first_step_ + time_to_live_) {
      due_ = *first_step_ + time_to_live_;
      return Tensor();
    }
    if (cursor_.position == 0) started_ = oldest_use_ = now;
    TY_ASSIGN_OR_RETURN(RowStore::Unused unused,
                        store.FindUnused(cursor_, now - time_to_live_, allocator));
    oldest_use_ = std::min(oldest_use_, unused.oldest_use);
    cursor_ = unused.next.value_or(RowStore::Cursor());
    const Instant::duration pause = std::max(time_to_live_ / 10, kShortestPause);
    due_ = unused.next ? now : std::max(oldest_use_ + time_to_live_, started_ + pause);
    return std::move(unused.keys);
  }

 private:
  static constexpr Instant::duration kShortestPause = std::chrono::milliseconds(100);

  const Instant::duration time_to_live_;
  std::atomic<int> holds_ = 0;
  std::atomic<Instant> released_ = Instant();
  Instant due_;
  // Every row counts as used no earlier than this, because nobody could use a row while its table
  // was being loaded.
  std::optional<Instant> first_step_;
  // The state of the sweep under way.
  RowStore::Cursor cursor_;
  Instant started_;
  Instant oldest_use_;
};

}  // namespace tensoryard
