// Which rows leave a bounded table.
#pragma once

#include <atomic>
#include <optional>
#include <vector>

#include "resources/table/row_store.h"
#include "resources/table/table_settings.h"

namespace tensoryard {

// The rows to remove so that `excess` goes, each the least used of a random sample, and none among
// `kept`. None if the others are too few.
absl::StatusOr<std::optional<std::vector<RowNumber>>> ChooseVictims(const RowStore& store,
                                                                    Eviction policy,
                                                                    RowStore::Load excess,
                                                                    std::vector<RowNumber> kept,
                                                                    const Allocator& allocator);

// Finds the rows that have gone unused for too long, by passes over the store in short steps.
class ExpirySweep {
 public:
  explicit ExpirySweep(double seconds_to_live);

  // When the next step should be taken. A row outlives its time by a tenth, or 0.1 s, at most.
  Instant due() const { return due_; }
  std::vector<RowNumber> Step(const RowStore& store);
  // Every row counts as used at the next step.
  void Restart() { first_step_.reset(); }
  // Nothing expires between the two, and every row counts as used at the second. Thread-safe.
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
  // Nobody could use a row while its table was being loaded, however long that took.
  std::optional<Instant> first_step_;
  // Of the pass under way.
  int64_t next_row_ = 0;
  int64_t moved_rows_ = 0;  // The store's count at the start.
  Instant started_;
  Instant oldest_;
};

}  // namespace tensoryard
