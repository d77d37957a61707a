// The usage statistics by which a table evicts and expires rows.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>

#include "base/timer.h"
#include "resources/table/rows/column.h"

namespace tensoryard {

// When and how often each row has been used. None of this is written to disk. Readers update it
// concurrently under the table's shared lock, which can lose a count.
//
// A row's *rank* is its number of uses on top of the *floor*, which rises to the rank of each
// evicted row. So rows that were popular long ago give way in the end (LFU with dynamic ageing).
class RowUsage {
 public:
  Column& column() { return column_; }

  void Start(RowNumber row) { Rank(row).store(0, kRelaxed); }
  void Touch(RowNumber row, Instant now) {
    Time(row).store(now.time_since_epoch().count(), kRelaxed);
    Rank(row).store(std::max(Rank(row).load(kRelaxed), floor_.load(kRelaxed)) + 1, kRelaxed);
  }
  void RaiseFloor(int64_t rank) { floor_.store(std::max(rank, floor_.load(kRelaxed)), kRelaxed); }

  Instant UsedAt(RowNumber row) { return Instant(Instant::duration(Time(row).load(kRelaxed))); }
  int64_t RankOf(RowNumber row) { return Rank(row).load(kRelaxed); }

 private:
  static constexpr std::memory_order kRelaxed = std::memory_order_relaxed;

  int64_t* Cells(RowNumber row) { return reinterpret_cast<int64_t*>(column_.MutableAt(row)); }
  std::atomic_ref<int64_t> Time(RowNumber row) { return std::atomic_ref(Cells(row)[0]); }
  std::atomic_ref<int64_t> Rank(RowNumber row) { return std::atomic_ref(Cells(row)[1]); }

  Column column_{DType::kInt64, 2};
  std::atomic<int64_t> floor_ = 0;
};

}  // namespace tensoryard
