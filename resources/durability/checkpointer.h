// Checkpoints: copies of the stored resources, which let the older journal be deleted.
#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <map>
#include <thread>

#include "resources/durability/checkpoint_policy.h"
#include "resources/durability/dump_writer.h"
#include "resources/durability/durable_log.h"
#include "resources/durability/recovery.h"
#include "storage/disk_tier.h"
#include "storage/journal.h"

namespace tensoryard {

// References to the components of a running Store, for checkpoints, backups and replication.
struct StoreContext {
  ResourceManager& manager;
  DurableLog& log;
  storage::Database& database;
  storage::JournalFiles& journal_files;
  storage::Journal& journal;
  storage::DiskRoom& room;
  storage::DiskTier& tier;
};

// Takes a checkpoint whenever IsCheckpointDue says so, on a thread of its own, and then deletes the
// dumps and journal records that are no longer needed. A failed checkpoint is tried again.
//
// A checkpoint consists of a *root* dump, which holds the settings, the receipts and the small
// resources, and one dump for each large resource. Later checkpoints reuse a large resource's
// dump while the resource is unchanged. A tiered table has no dump: it writes its changed rows into
// its own folder, which the root names.
//
// Writes continue during a checkpoint, so its dumps are consistent only together with the
// journal. It is therefore published only once the journal is synced through its end.
//
// Thread-safe. One checkpoint runs at a time.
class Checkpointer {
 public:
  // `stream_position` must return a position whose records have all been handed to the journal.
  Checkpointer(StoreContext context, Recovered recovered, int64_t threshold_bytes,
               std::function<StreamPosition()> stream_position);
  ~Checkpointer();

  // Takes a checkpoint on the caller's thread, after any that is running. Blocks.
  absl::Status TakeNow();
  // Makes the running checkpoint and all later ones fail.
  void Stop();

  int64_t count() const { return count_; }

 private:
  using Files = std::vector<std::unique_ptr<storage::DumpFile>>;

  struct Sizes {
    int64_t live = 0;
    int64_t to_write = 0;
  };

  void Work();
  absl::Status Tick() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  absl::Status Take() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  // Deletes the dumps, folders and journal records that neither the checkpoint nor a backup needs.
  absl::Status Reclaim() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);

  // The bytes journaled since the daemon started, plus an allowance for records that are slow to
  // replay.
  int64_t JournalBytes(const storage::Journal::State& journal) const;
  std::vector<EntryPtr> StoredEntries(const std::map<std::string, uint64_t>& raising) const;
  Sizes Measure(const std::vector<EntryPtr>& entries) const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  // The resource's dump in the last checkpoint, or null if it has none or has changed since.
  const StoredCheckpoint::Dump* Unchanged(const Resource& resource) const
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);

  absl::Status WritePreamble(uint64_t position, const std::map<std::string, uint64_t>& raising,
                             storage::ByteSink& root) const;
  // `files[0]` is the root dump. A large resource's own file is appended to `files`.
  absl::Status WriteResource(const DumpWriter& writer, const DumpWriter::PendingResource& pending,
                             uint64_t spool, StoredCheckpoint& next, Files& files)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);

  const StoreContext context_;
  const int64_t threshold_bytes_;
  const std::function<StreamPosition()> stream_position_;
  std::atomic<int64_t> count_ = 0;
  std::atomic<bool> stopping_ = false;

  Mutex mu_;  // Held throughout a checkpoint.
  StoredCheckpoint stored_ ABSL_GUARDED_BY(mu_);
  uint64_t next_id_ ABSL_GUARDED_BY(mu_);
  // Set if publishing a checkpoint failed. It may still have reached the disk, so nothing is
  // deleted until a later one is published.
  bool is_in_doubt_ ABSL_GUARDED_BY(mu_) = false;
  std::optional<uint64_t> trimmed_ ABSL_GUARDED_BY(mu_);
  // JournalBytes and DurableLog::drop_count when the last checkpoint began.
  int64_t journal_bytes_ ABSL_GUARDED_BY(mu_);
  int64_t drop_count_ ABSL_GUARDED_BY(mu_) = -1;
  Instant finished_ ABSL_GUARDED_BY(mu_) = Now();
  int64_t entry_count_ ABSL_GUARDED_BY(mu_) = 0;  // The number of stored entries at the last Tick.
  // The journal's last position, and when Tick first saw it. They tell whether the daemon is idle.
  uint64_t seen_position_ ABSL_GUARDED_BY(mu_) = 0;
  Instant seen_since_ ABSL_GUARDED_BY(mu_) = Now();

  Mutex sleep_mu_;
  std::condition_variable_any stopped_;
  std::thread thread_;
};

}  // namespace tensoryard
