#pragma once

#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <functional>
#include <thread>
#include <vector>

#include "absl/status/statusor.h"
#include "base/mutex.h"
#include "storage/data_folder.h"
#include "storage/database.h"
#include "storage/disk_room.h"
#include "storage/journal_mark.h"

namespace tensoryard::storage {

// Numbers records and writes them in that order, on threads of its own. Thread-safe.
//
// Records that wait together share a write and a sync, and a sync holds up no write. After an I/O
// error the journal refuses records, and keeps trying to reopen the database and to blank the
// records whose writers heard of a failure.
class Journal {
 public:
  struct Entry {
    // Must stay valid until `done` is called.
    std::vector<absl::string_view> pieces;
    // Whether `done` waits for a sync. Otherwise one starts within about half a second.
    bool sync = false;
    // Whether it may use the disk's reserve.
    bool frees_space = false;
    // Gets the record's position. UNKNOWN means that it may be there after a crash; with any other
    // error it is not.
    std::function<void(absl::StatusOr<uint64_t>)> done;
  };

  struct State {
    uint64_t last = 0;    // The last position given out.
    uint64_t synced = 0;  // The last that is known to be on the disk.
    int64_t bytes = 0;    // Of the records since the start.
    int64_t syncs = 0;    // Since the start.
    // Rises with each I/O error. While this stays the same, every record that is given a position
    // is applied and can be read back.
    int64_t failures = 0;
    // Whether acknowledged records went missing, so that only a checkpoint lets writes go on.
    bool needs_checkpoint = false;
    absl::Status refusal;  // That a failed disk gives every record.
  };

  // Goes on after position `last`, and drops any record beyond it. On a full disk it starts out
  // refusing records. The arguments must outlive it.
  static absl::StatusOr<std::unique_ptr<Journal>> Start(const DataFolder& folder,
                                                        Database& database, const DiskRoom& room,
                                                        uint64_t last, uint64_t synced);
  // Finishes the entries that it has, and syncs them.
  ~Journal();

  // Calls `entry.done` once, on one of the journal's threads.
  void Append(Entry entry);

  // Waits until all that was appended before is synced.
  absl::Status Sync();
  // To be called once a checkpoint that began in state `began` has been published.
  void Checkpointed(const State& began);

  State state() const;
  // Fails while the disk refuses writes, or still lacks the room for one that it refused within the
  // last minute.
  absl::Status CheckWritable() const;

 private:
  using Clock = std::chrono::steady_clock;

  struct Outcome {
    Entry entry;
    absl::StatusOr<uint64_t> position;
  };

  Journal(const DataFolder& folder, Database& database, const DiskRoom& room, uint64_t last,
          uint64_t synced);

  void Work();
  bool CanWrite() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  bool CanSync() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  bool CanRepair() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);

  // These let go of the lock while they use the disk.
  std::vector<Outcome> WriteQueue() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  std::vector<Outcome> SyncWritten() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  absl::Status Repair() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  void StoreMark() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);

  // Gives whether the records from `first` through `last` are all there.
  absl::StatusOr<bool> Reopen(absl::Span<const uint64_t> failed, uint64_t first, uint64_t last);
  absl::Status Refusal() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  void Fail(const absl::Status& error) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  void FailWritten(Outcome& outcome) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  void NoteProblem(const absl::Status& problem) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);

  const DataFolder& folder_;
  Database& database_;
  const DiskRoom& room_;
  File mark_file_;  // For whoever has set storing_mark_, or is repairing.

  mutable Mutex mu_;
  std::condition_variable_any changed_;
  State state_ ABSL_GUARDED_BY(mu_);
  JournalMark mark_ ABSL_GUARDED_BY(mu_);
  std::vector<Entry> queue_ ABSL_GUARDED_BY(mu_);
  std::vector<Outcome> awaiting_sync_ ABSL_GUARDED_BY(mu_);
  Clock::time_point sync_due_ ABSL_GUARDED_BY(mu_) = Clock::time_point::max();
  // Not OK from an I/O error until the repair.
  absl::Status error_ ABSL_GUARDED_BY(mu_);
  std::vector<uint64_t> failed_positions_ ABSL_GUARDED_BY(mu_);
  Clock::time_point repair_due_ ABSL_GUARDED_BY(mu_);
  // The room that the last write wanted in vain, and when.
  int64_t refused_bytes_ ABSL_GUARDED_BY(mu_) = 0;
  Clock::time_point refused_at_ ABSL_GUARDED_BY(mu_);
  bool is_refusing_ ABSL_GUARDED_BY(mu_) = false;  // As the log was last told.
  bool writing_ ABSL_GUARDED_BY(mu_) = false;
  bool syncing_ ABSL_GUARDED_BY(mu_) = false;
  bool repairing_ ABSL_GUARDED_BY(mu_) = false;
  bool storing_mark_ ABSL_GUARDED_BY(mu_) = false;
  bool mark_is_stale_ ABSL_GUARDED_BY(mu_) = false;
  bool stopping_ ABSL_GUARDED_BY(mu_) = false;
  std::vector<std::thread> threads_;
};

}  // namespace tensoryard::storage
