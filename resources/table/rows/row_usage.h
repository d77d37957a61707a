// The usage statistics by which a table evicts and expires rows.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>

#include "resources/table/rows/column.h"
#include "resources/table/rows/service_clock.h"

namespace tensoryard {

// When and how often each row has been used. Readers update it concurrently under the table's
// shared lock, which can lose a count.
//
// A row's *rank* is its number of uses on top of the *floor*, which rises to the rank of each
// evicted row. So rows that were popular long ago give way in the end (LFU with dynamic ageing).
class RowUsage {
 public:
  Column& column() { return column_; }

  void Set(RowNumber row, ServiceTime used_at, int64_t rank) {
    Time(row).store(used_at.count(), kRelaxed);
    Rank(row).store(rank, kRelaxed);
  }
  void Touch(RowNumber row, ServiceTime now, int64_t uses = 1) {
    Set(row, now, std::max(RankOf(row), floor()) + uses);
  }
  int64_t floor() const { return floor_.load(kRelaxed); }
  void RaiseFloor(int64_t rank) { floor_.store(std::max(rank, floor()), kRelaxed); }

  ServiceTime UsedAt(RowNumber row) { return ServiceTime(Time(row).load(kRelaxed)); }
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
