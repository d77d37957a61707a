// What Snapshots needs from a single daemon or from a cluster.
#pragma once

#include <functional>
#include <memory>
#include <set>
#include <string>

#include "absl/functional/function_ref.h"
#include "resources/durability/backup.h"
#include "resources/durability/store.h"
#include "storage/record.pb.h"
#include "storage/snapshot_files.h"

namespace tensoryard {

// Keeps the list of snapshots and their files, and reads and replaces containers. A single daemon
// has the list in its data folder, and a cluster in etcd. Whichever keeps the list must also keep
// the containers of its undo snapshots closed; see ClosedBy.
//
// Thread-safe. All methods may block, except those that are const.
class SnapshotBackend {
 public:
  using ListPtr = std::shared_ptr<const storage::SnapshotList>;

  // The backend of a daemon that is in no cluster. `store` must outlive it.
  static std::unique_ptr<SnapshotBackend> Of(Store& store);
  virtual ~SnapshotBackend() = default;

  // Call this once, after the store's recovery and before clients are served.
  virtual absl::Status Start() { return absl::OkStatus(); }

  // The list as last seen, or null if that may be outdated. The pointer changes with the list.
  virtual ListPtr known() const = 0;
  virtual absl::StatusOr<ListPtr> List() = 0;
  // Changes the list atomically and durably, unless `change` fails. `change` must be idempotent.
  virtual absl::Status Update(absl::FunctionRef<absl::Status(storage::SnapshotList&)> change) = 0;

  // This daemon's id for Snapshot.owner, and whether the daemon with such an id still runs.
  virtual uint64_t self() const = 0;
  virtual bool IsRunning(uint64_t owner) const = 0;
  virtual int64_t shard_count() const { return 1; }

  // Writes the files of `snapshot`, which is in the list, and fills in its parts and sizes.
  virtual absl::Status Write(storage::Snapshot& snapshot,
                             const std::function<absl::Status()>& check_wanted) = 0;
  // Reads a file from whichever daemon has it.
  virtual absl::StatusOr<std::unique_ptr<storage::ByteSource>> Open(
      storage::SnapshotFiles::Part part) = 0;
  // Copies the files that this daemon should keep and lacks.
  virtual absl::Status FetchMissingFiles() { return absl::OkStatus(); }

  virtual absl::StatusOr<ContainerInfo> Describe(const std::string& container) = 0;
  // Calls ResourceManager::EmptyContainer wherever the container of `undo` is. Can be repeated.
  virtual absl::Status Empty(const storage::Snapshot& undo) = 0;
  // False only if the container is sure to have its old contents or its new ones.
  virtual bool MayBeEmptied(const storage::Snapshot& undo) const = 0;
  // As Store::Restore.
  virtual absl::StatusOr<BackupInfo> Restore(const RestoreOptions& options,
                                             storage::ByteSource& file) = 0;
};

// The containers that have an undo snapshot in `list`.
std::set<std::string, std::less<>> ClosedBy(const storage::SnapshotList& list);
// Null if `list` has no such snapshot.
const storage::Snapshot* FindSnapshot(const storage::SnapshotList& list, uint64_t id);
storage::Snapshot* FindSnapshot(storage::SnapshotList& list, uint64_t id);
void EraseSnapshot(storage::SnapshotList& list, uint64_t id);

}  // namespace tensoryard
