// The schedule by which a table journals how its rows are used.
#pragma once

#include <atomic>
#include <optional>

#include "resources/table/rows/row_store.h"

namespace tensoryard {

// Reads are not journaled, but they decide which rows are evicted and expire. So some time after a
// read, a *pass* goes over the store in short steps, and gives the usage of every row that has been
// used since. A table with a time to live also has *ticks*, which give only the time. An idle table
// without one has nothing to do.
//
// NoteUse, StartFlush, is_flushing and has_unsaved_uses are thread-safe. Only the table's planners
// and Apply may call the rest.
class UsageSaver {
 public:
  // A reader calls this before it uses rows. Returns when a pass is due, if none was before.
  // `precision` is that of the table's ExpirySweep, if it has one.
  std::optional<Instant> NoteUse(const RowStore& store, const ServiceClock& clock,
                                 std::optional<ServiceTime> precision);
  bool has_unsaved_uses() const { return unsaved_since_.load(std::memory_order_relaxed) != kNoUse; }
  // Makes a tick due, unless one is.
  void ExpectTick(ServiceTime precision);

  // Makes a pass or a tick due at once. is_flushing holds until a step after its last.
  void StartFlush() { ++flushes_asked_; }
  bool is_flushing() const { return flushes_done_ != flushes_asked_; }

  Instant due() const;
  // Takes the next step, and returns the usage to journal, if there is any. With null, for a table
  // that does not track use, it only drops what was due.
  absl::StatusOr<std::optional<TableUsage>> Step(const RowStore* store, const Allocator& allocator);

 private:
  static constexpr ServiceTime kNoUse = ServiceTime::max();

  std::atomic<ServiceTime> unsaved_since_ = kNoUse;
  std::atomic<Instant> pass_due_ = kNever;
  Instant tick_due_ = kNever;
  std::atomic<int64_t> flushes_asked_ = 0;
  std::atomic<int64_t> flushes_done_ = 0;
  int64_t flushes_begun_ = 0;
  Instant last_step_;
  // The state of the pass under way. There is none without a cursor.
  std::optional<RowStore::Cursor> cursor_;
  ServiceTime since_{0};
};

}  // namespace tensoryard
