// The state of each row in a TieredRowStore's cache.
#pragma once

#include <atomic>
#include <cstdint>

#include "base/mutex.h"
#include "resources/table/rows/column.h"

namespace tensoryard {

// A word of flags and counts for each cached row, which threads change atomically. It also has the
// lock of the whole cache.
class RowMarks {
 public:
  static constexpr uint64_t kLoading = 1;    // The disk has not said yet what the key holds.
  static constexpr uint64_t kAbsent = 2;     // The table has no row with this key.
  static constexpr uint64_t kOnDisk = 4;     // The disk has the key, once all spills have ended.
  static constexpr uint64_t kDirty = 8;      // The row has changed since a spill last took it.
  static constexpr uint64_t kSpilling = 16;  // A spill has taken the row, and has not ended.
  static constexpr uint64_t kTaken = 32;     // With kLoading: a load has begun to read the row.
  // A row's *heat*, from 0 to 3, rises with each use and falls each time that eviction passes it.
  static constexpr uint64_t kOneHeat = 64;
  static constexpr uint64_t kHeat = 3 * kOneHeat;
  // The other bits count *pins*. A pinned row stays in the cache, under the same row number.
  static constexpr uint64_t kOnePin = 256;
  static constexpr uint64_t kPins = ~(kOnePin - 1);

  static constexpr uint64_t kNoValues = kLoading | kAbsent;
  static constexpr uint64_t kUnsaved = kDirty | kSpilling;

  explicit RowMarks(bool has_text) : column_(DType::kInt64, has_text ? 2 : 1) {}

  Column& column() { return column_; }
  SharedMutex& mutex() { return mu_; }

  std::atomic_ref<uint64_t> operator[](RowNumber row) { return std::atomic_ref(Cells(row)[0]); }
  bool Has(RowNumber row, uint64_t bits) { return ((*this)[row].load() & bits) != 0; }
  void Warm(RowNumber row) {
    // Losing the race to another change only loses one use.
    if (uint64_t mark = (*this)[row].load(std::memory_order_relaxed); (mark & kHeat) != kHeat)
      (*this)[row].compare_exchange_weak(mark, mark + kOneHeat, std::memory_order_relaxed);
  }

  // With kOnDisk: what the strings of the disk's copy of the row count toward the table's load.
  int64_t DiskTextBytes(RowNumber row) { return column_.width() > 1 ? Cells(row)[1] : 0; }
  void SetDiskTextBytes(RowNumber row, int64_t bytes) {
    if (column_.width() > 1) Cells(row)[1] = bytes;
  }

 private:
  uint64_t* Cells(RowNumber row) { return reinterpret_cast<uint64_t*>(column_.MutableAt(row)); }

  Column column_;
  SharedMutex mu_;
};

}  // namespace tensoryard
