// Chooses the rows that a table evicts to stay within its cap, or expires as unused.
#pragma once

#include <atomic>
#include <optional>
#include <vector>

#include "resources/table/row_store.h"
#include "resources/table/table_settings.h"

namespace tensoryard {

// Chooses enough rows to free `excess`: the least used of a random sample, by `policy`, and none
// among `kept`. Returns nullopt if removing all other rows would not be enough. `store` must track
// use.
absl::StatusOr<std::optional<std::vector<RowNumber>>> ChooseVictims(const RowStore& store,
                                                                    Eviction policy,
                                                                    RowStore::Load excess,
                                                                    std::vector<RowNumber> kept,
                                                                    const Allocator& allocator);

// Finds the rows that have gone unused for longer than the time to live, by sweeping the store in
// short steps. Not thread-safe, except for Hold and Release.
class ExpirySweep {
 public:
  explicit ExpirySweep(double seconds_to_live);

  // When the next step should be taken. A row outlives its time by a tenth, or 0.1 s, at most.
  Instant due() const { return due_; }
  // Examines the next stretch of rows, and returns the expired ones for the caller to erase.
  std::vector<RowNumber> Step(const RowStore& store);
  // Every row counts as used at the next step.
  void Restart() { first_step_.reset(); }
  // No row expires between Hold and the matching Release, at which every row counts as used.
  void Hold() { ++holds_; }
  void Release() {
    released_ = Now();
    --holds_;
  }

 private:
  const Instant::duration time_to_live_;
  std::atomic<int> holds_ = 0;
  std::atomic<Instant> released_ = Instant();
  Instant due_;
  // Every row counts as used no earlier than this, because nobody could use a row while its table
  // was being loaded.
  std::optional<Instant> first_step_;
  // The state of the sweep under way.
  int64_t next_row_ = 0;
  int64_t moved_rows_ = 0;  // RowStore::moved_rows() when the sweep began.
  Instant started_;
  Instant oldest_;
};

}  // namespace tensoryard
