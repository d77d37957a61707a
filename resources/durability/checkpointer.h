#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <map>
#include <thread>

#include "resources/durability/checkpoint_policy.h"
#include "resources/durability/durable_log.h"
#include "resources/durability/recovery.h"
#include "resources/durability/snapshot_writer.h"
#include "storage/journal.h"

namespace tensoryard {

// The parts of a running store, for those that read or write it whole.
struct StoreContext {
  ResourceManager& manager;
  DurableLog& log;
  storage::Database& database;
  storage::Journal& journal;
  storage::DiskRoom& room;
};

// Takes checkpoints on a thread of its own, and frees what they make needless. Thread-safe.
//
// A checkpoint is a root snapshot, which holds the settings, the receipts and the small resources,
// and a snapshot for each large resource, which later checkpoints share while it is unchanged.
class Checkpointer {
 public:
  // `stream_position` gives a position whose records have all been handed to the journal.
  Checkpointer(StoreContext parts, Recovered recovered, int64_t threshold_bytes,
               std::function<StreamPosition()> stream_position);
  ~Checkpointer();

  // Takes one that begins after this call, on the caller's thread.
  absl::Status TakeNow();
  // Makes the running one, and all later ones, fail.
  void Stop();

  int64_t count() const { return count_; }

 private:
  using Clock = std::chrono::steady_clock;
  using Files = std::vector<std::unique_ptr<storage::SnapshotFile>>;

  struct Sizes {
    int64_t live = 0;
    int64_t to_write = 0;
  };

  void Work();
  absl::Status Tick() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  absl::Status Take() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  // Deletes the snapshots and the journal that neither the checkpoint nor a follower needs.
  absl::Status Reclaim() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);

  // Since the start, with an allowance for records that take long to replay.
  int64_t JournalBytes(const storage::Journal::State& journal) const;
  std::vector<EntryPtr> StoredEntries(const std::map<std::string, uint64_t>& raising) const;
  Sizes Measure(const std::vector<EntryPtr>& entries) const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  // Its snapshot in the last checkpoint, if it has not changed since.
  const StoredCheckpoint::Snapshot* Unchanged(const Resource& resource) const
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);

  absl::Status WritePreamble(uint64_t position, const std::map<std::string, uint64_t>& raising,
                             storage::ByteSink& root) const;
  // `files` starts with the root.
  absl::Status WriteResource(const SnapshotWriter& writer, const SnapshotWriter::Subject& subject,
                             uint64_t spool, StoredCheckpoint& next, Files& files)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);

  const StoreContext parts_;
  const int64_t threshold_bytes_;
  const std::function<StreamPosition()> stream_position_;
  std::atomic<int64_t> count_ = 0;
  std::atomic<bool> stopping_ = false;

  Mutex mu_;  // Held throughout a checkpoint.
  StoredCheckpoint stored_ ABSL_GUARDED_BY(mu_);
  uint64_t next_id_ ABSL_GUARDED_BY(mu_);
  // A publication that failed may have gone through, so nothing is deleted until one succeeds.
  bool is_in_doubt_ ABSL_GUARDED_BY(mu_) = false;
  std::optional<uint64_t> trimmed_ ABSL_GUARDED_BY(mu_);
  // As the last checkpoint found them.
  int64_t journal_bytes_ ABSL_GUARDED_BY(mu_);
  int64_t drop_count_ ABSL_GUARDED_BY(mu_) = -1;
  Clock::time_point finished_ ABSL_GUARDED_BY(mu_) = Clock::now();
  int64_t entry_count_ ABSL_GUARDED_BY(mu_) = 0;  // At the last tick.
  // The journal's last position, and since when it has been that.
  uint64_t seen_position_ ABSL_GUARDED_BY(mu_) = 0;
  Clock::time_point seen_since_ ABSL_GUARDED_BY(mu_) = Clock::now();

  Mutex sleep_mu_;
  std::condition_variable_any stopped_;
  std::thread thread_;
};

}  // namespace tensoryard
