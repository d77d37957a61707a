// The write-ahead journal, which makes writes durable before they are applied.
#pragma once

#include <condition_variable>
#include <cstdint>
#include <functional>
#include <thread>
#include <vector>

#include "absl/status/statusor.h"
#include "base/mutex.h"
#include "base/timer.h"
#include "storage/data_folder.h"
#include "storage/database.h"
#include "storage/disk_room.h"
#include "storage/journal_files.h"
#include "storage/journal_mark.h"

namespace tensoryard::storage {

// Appends records to the JournalFiles. A record is an opaque byte string, and its *position* is its
// number in one sequence without gaps. A record is *written* once the kernel has it, and *synced*
// once the disk has it. The JournalMark file notes how far both have got.
//
// Thread-safe. Append does not block: the journal's own threads write, sync and run the callbacks.
// Records that are queued together share a write and a sync, and a sync never delays a write.
//
// A record that the disk has no room for is refused. After an I/O error, the journal refuses all
// records and keeps trying to *repair* itself: it rewrites what was not synced, and replaces each
// record that was reported as failed with an empty one.
class Journal {
 public:
  struct Entry {
    // The record is these pieces joined. They must stay valid until `done` is called.
    std::vector<absl::string_view> pieces;
    // Whether `done` waits for a sync. Otherwise one starts within about half a second.
    bool sync = false;
    // Whether the record may use the disk's reserve (see DiskRoom), as a deletion may.
    bool frees_space = false;
    // For an entry without pieces: whether later records go into a new segment.
    bool ends_segment = false;
    // Receives the record's position, or an error. After UNKNOWN the record may reappear following
    // a crash. After any other error it was not stored.
    std::function<void(absl::StatusOr<uint64_t>)> done;
  };

  struct State {
    uint64_t last = 0;    // The last position given out.
    uint64_t synced = 0;  // The last position known to be on the disk.
    int64_t bytes = 0;    // The size of the records appended since Start.
    int64_t syncs = 0;    // The number of syncs since Start.
    // Rises with each I/O error. While this stays the same, every record that is given a position
    // is applied and can be read back.
    int64_t failures = 0;
    // Whether acknowledged records went missing, so that only a checkpoint lets writes go on.
    bool needs_checkpoint = false;
    absl::Status refusal;  // The error that a failed disk gives every record, or OK.
  };

  // Starts a journal that continues after position `last`, and erases any record beyond `last`. On
  // a full disk it starts out refusing records. The references must outlive it.
  static absl::StatusOr<std::unique_ptr<Journal>> Start(const DataFolder& folder,
                                                        Database& database, JournalFiles& files,
                                                        const DiskRoom& room, uint64_t last,
                                                        uint64_t synced);
  // Blocks until the queued entries are written and synced, or have failed.
  ~Journal();

  // Calls `entry.done` once, on one of the journal's threads.
  void Append(Entry entry);
  // Like Append, but if no other thread is writing, the caller's does, and may then run
  // `entry.done` too. That saves waking a thread. The caller must hold no lock.
  void AppendOnThisThread(Entry entry);
  // Waits until all that was appended before is in segments that take no more records, so that a
  // checkpoint that begins afterwards lets them be deleted.
  absl::Status EndSegment();

  // Waits until all that was appended before is synced.
  absl::Status Sync();
  // Call this once a checkpoint is published, with the state() from when it began. It clears
  // `needs_checkpoint` if that was set then and no I/O error has happened since.
  void Checkpointed(const State& began);

  State state() const;
  // Fails while the journal refuses writes, or while the disk still lacks room for a record that
  // was refused within the last minute.
  absl::Status CheckWritable() const;

 private:
  struct Outcome {
    Entry entry;
    absl::StatusOr<uint64_t> position;
  };

  Journal(const DataFolder& folder, Database& database, JournalFiles& files, const DiskRoom& room,
          uint64_t last, uint64_t synced);

  void Work();
  // Releases mu_ while it runs the callbacks.
  void Deliver(std::vector<Outcome> finished) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  bool CanWrite() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  bool CanSync() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  bool CanRepair() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);

  // These four release mu_ while they use the disk.
  std::vector<Outcome> WriteQueue() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  std::vector<Outcome> SyncWritten() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  absl::Status Repair() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  void StoreMark() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);

  absl::Status Refusal() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  void Fail(const absl::Status& error) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  void FailWritten(Outcome& outcome) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  void NoteProblem(const absl::Status& problem) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);

  const DataFolder& folder_;
  Database& database_;
  JournalFiles& files_;
  const DiskRoom& room_;
  File mark_file_;  // Used only by the thread that set storing_mark_ or repairing_.

  mutable Mutex mu_;
  std::condition_variable_any changed_;
  State state_ ABSL_GUARDED_BY(mu_);
  JournalMark mark_ ABSL_GUARDED_BY(mu_);
  std::vector<Entry> queue_ ABSL_GUARDED_BY(mu_);
  std::vector<Outcome> awaiting_sync_ ABSL_GUARDED_BY(mu_);
  Instant sync_due_ ABSL_GUARDED_BY(mu_) = kNever;
  // Not OK from an I/O error until the repair.
  absl::Status error_ ABSL_GUARDED_BY(mu_);
  std::vector<uint64_t> failed_positions_ ABSL_GUARDED_BY(mu_);
  Instant repair_due_ ABSL_GUARDED_BY(mu_);
  // The disk space that the last refused record needed, and when it was refused.
  int64_t refused_bytes_ ABSL_GUARDED_BY(mu_) = 0;
  Instant refused_at_ ABSL_GUARDED_BY(mu_);
  bool is_refusing_ ABSL_GUARDED_BY(mu_) = false;  // The state last reported in the daemon's log.
  bool writing_ ABSL_GUARDED_BY(mu_) = false;
  bool syncing_ ABSL_GUARDED_BY(mu_) = false;
  bool repairing_ ABSL_GUARDED_BY(mu_) = false;
  bool storing_mark_ ABSL_GUARDED_BY(mu_) = false;
  bool mark_is_stale_ ABSL_GUARDED_BY(mu_) = false;
  bool stopping_ ABSL_GUARDED_BY(mu_) = false;
  std::vector<std::thread> threads_;
};

}  // namespace tensoryard::storage
