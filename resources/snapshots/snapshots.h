// Snapshots of containers, and restores of containers that do not fit in memory twice.
#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <thread>
#include <vector>

#include "resources/snapshots/snapshot_backend.h"
#include "tensoryard/v1/backups.pb.h"

namespace tensoryard {

// Takes, lists, deletes and rolls back to snapshots, on a single daemon or a cluster alike.
//
// A *snapshot* is an entry in the backend's list and one file for each shard. The entry comes
// first, and becomes *whole* once the files are written. Files without an entry are removed.
//
// A restore or a rollback fills drafts beside the container's old contents if both fit in memory.
// Otherwise it works *in place*: it adds an *undo* snapshot, which closes the container, writes the
// old contents into it, empties the container, and restores. If that fails, it restores the undo
// snapshot. Clients wait meanwhile, and so see the old contents or the new.
//
// A thread finishes what a failure, a crash or a lost daemon has left undone: it drops entries that
// never became whole, and restores undo snapshots whose owner has gone.
//
// Thread-safe. All methods block, and none checks rights, except that a restore checks those in its
// options.
class Snapshots {
 public:
  // In all containers together. A cluster keeps the list in one value in etcd.
  static constexpr int kMaxCount = 1024;

  // `store` and `backend` must outlive this object.
  Snapshots(Store& store, SnapshotBackend& backend, int64_t max_per_container)
      : store_(store), backend_(backend), max_per_container_(max_per_container) {}

  // Call Start after the store's recovery and before serving clients. Stop makes work that is under
  // way fail soon, and does not block.
  absl::Status Start();
  void Stop() { is_stopping_ = true; }

  // A retry with the same `id` gets the first answer. An error from `check_wanted` cancels the
  // call.
  absl::StatusOr<v1::SnapshotInfo> Take(const v1::TakeSnapshotRequest& request, const RequestId& id,
                                        const std::function<absl::Status()>& check_wanted);
  // Oldest first.
  absl::StatusOr<std::vector<v1::SnapshotInfo>> List(const std::string& container);
  // The snapshots of all containers as last seen, oldest first. Does not block.
  std::vector<v1::SnapshotInfo> Known() const;
  absl::Status Delete(const std::string& container, const std::string& name);

  // Both replace all that the container holds, or change nothing.
  absl::StatusOr<v1::SnapshotInfo> Rollback(const RestoreOptions& options, const std::string& name);
  absl::StatusOr<BackupInfo> Restore(RestoreOptions options, storage::ByteSource& file);

 private:
  // Starts reading a backup file from its beginning.
  using Reopen = std::function<std::unique_ptr<storage::ByteSource>()>;

  // Only the thread that has claimed an entry works on it. Claim is false if another thread has.
  bool Claim(uint64_t id);
  void Release(uint64_t id);
  // Runs `work` on a new, claimed entry for `container`, and then cleans up after it.
  absl::Status WithNewEntry(const std::string& container,
                            absl::FunctionRef<absl::Status(storage::Snapshot&)> work);
  // Writes the files of a listed entry, and makes it whole. `check` runs in the same update.
  absl::Status Complete(storage::Snapshot& snapshot,
                        const std::function<absl::Status()>& check_wanted,
                        absl::FunctionRef<absl::Status(storage::SnapshotList&)> check);
  absl::Status CheckRoomFor(const v1::TakeSnapshotRequest& request,
                            const storage::SnapshotList& list) const;
  // Drops the entry unless it is a whole, named snapshot. An undo snapshot is restored first, if
  // the container needs that. Does nothing if another running daemon owns the entry.
  absl::Status CleanUp(uint64_t id);
  void KeepClean(const std::stop_token& stop);
  void RemoveUnlistedFiles() const;

  // The rest are defined in restore_in_place.cc.

  // Whether emptying the container would free enough memory to matter to a restore.
  bool IsLarge(const ContainerInfo& container) const;
  absl::StatusOr<BackupInfo> RestoreFrom(const RestoreOptions& options, int64_t file_bytes,
                                         const Reopen& reopen);
  absl::StatusOr<BackupInfo> RestoreInPlace(RestoreOptions options, const Reopen& reopen);
  // The id of the container's undo snapshot, if that has turned out to be unreadable.
  std::optional<uint64_t> LostUndoOf(const std::string& container) const;
  // Ends the restore in place of such an undo snapshot with the contents of `file`.
  absl::StatusOr<BackupInfo> RestoreInsteadOf(uint64_t lost, RestoreOptions options,
                                              storage::ByteSource& file);

  Store& store_;
  SnapshotBackend& backend_;
  const int64_t max_per_container_;
  std::atomic<bool> is_stopping_ = false;
  Mutex mu_;
  std::set<uint64_t> claimed_ ABSL_GUARDED_BY(mu_);
  std::jthread cleaner_;
};

}  // namespace tensoryard
