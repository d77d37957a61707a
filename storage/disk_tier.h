// The part of the data folder that holds the rows of tiered tables.
#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <mutex>
#include <set>
#include <string>

#include "base/mutex.h"
#include "base/thread_pool.h"
#include "storage/data_folder.h"
#include "storage/disk_room.h"
#include "tensor/memory.h"

namespace tensoryard::storage {

// What all of a daemon's ColdRows share: their parent folder, the threads that wait for the disk,
// and the way to sync the journal. It starts no thread until it is used. Thread-safe.
//
// Each ColdRows has a folder, named by its id. A folder is needed while its ColdRows is open or the
// checkpoint names it. Recovery rebuilds any other table from the journal.
class DiskTier {
 public:
  // The tier serves the resources that `budget` and its quotas pay for, and must outlive them. The
  // references must outlive the tier. With `is_read_only`, no file changes.
  DiskTier(const DataFolder& folder, const DiskRoom& room, const MemoryBudget& budget,
           bool is_read_only = false);
  // Finishes all tasks.
  ~DiskTier();

  // The tier that serves `budget`, or null.
  static DiskTier* Of(const MemoryBudget& budget);

  const DataFolder& folder() const { return folder_; }
  const DiskRoom& room() const { return room_; }
  bool is_read_only() const { return is_read_only_; }
  bool is_stopping() const { return is_stopping_; }
  std::string PathOf(uint64_t id) const;

  // Sets the function that SyncJournal calls. Waits for the calls of the previous one.
  void OnSyncJournal(std::function<absl::Status()> sync);
  // Waits until every effect that has been applied is on the disk.
  absl::Status SyncJournal();
  // Makes SyncJournal fail from now on, and long tasks end early.
  void Stop();

  // Runs a task that may wait for a few reads. Many run at once, to keep the disk busy.
  void Schedule(std::function<void()> task) { pool().Schedule(std::move(task)); }
  // Runs a task that may take long.
  void ScheduleLong(std::function<void()> task) { pool().ScheduleLong("", std::move(task)); }

  // For ColdRows: say whether the folder `id` is in use.
  void NoteOpen(uint64_t id);
  void NoteClosed(uint64_t id);
  // The size of the folders that are not open.
  int64_t ClosedBytes();
  // Deletes the folders that are neither open nor among `kept`.
  absl::Status Reclaim(const std::set<uint64_t>& kept);

 private:
  ThreadPool& pool();

  const DataFolder& folder_;
  const DiskRoom& room_;
  const MemoryBudget& budget_;
  const bool is_read_only_;
  std::atomic<bool> is_stopping_ = false;

  SharedMutex sync_mu_;
  std::function<absl::Status()> sync_journal_ ABSL_GUARDED_BY(sync_mu_);
  Mutex mu_;
  std::set<uint64_t> closed_ ABSL_GUARDED_BY(mu_);

  std::once_flag pool_made_;
  ThreadPool* pool_ = nullptr;  // Owned. Its last tasks still schedule others while it is deleted.
};

}  // namespace tensoryard::storage
