#pragma once

#include "resources/durability/backup.h"
#include "server/cluster/replication/commit_coordinator.h"
#include "server/cluster/routing/cluster_dump.h"
#include "server/cluster/routing/surveys.h"

namespace tensoryard::cluster {

// Operations on a whole container, which involve every shard. Each does for the cluster what the
// Store or the ResourceManager does for one daemon, under a hold that keeps hash slots from moving.
// Thread-safe. Every method blocks on etcd and the shards.
class Containers {
 public:
  Containers(const Context& context, CommitCoordinator& coordinator, Surveys& surveys)
      : context_(context), coordinator_(coordinator), surveys_(surveys) {}

  // Deletes all of the container's resources, and returns their number.
  absl::StatusOr<int64_t> Reset(const std::string& container,
                                const CommitCoordinator::Request& request);
  absl::Status SetDurability(const std::string& container, std::optional<Durability> durability);
  // Passes the backup file to `emit` in pieces. It shows one instant across all shards.
  absl::StatusOr<BackupInfo> Backup(const std::string& container,
                                    std::function<absl::Status(std::string)> emit);
  // Has each shard's in-sync daemons store its part of `snapshot`, and fills in the parts and
  // sizes.
  absl::Status WriteSnapshot(storage::Snapshot& snapshot,
                             const std::function<absl::Status()>& check_wanted);
  // Empties the container of `undo` on every shard.
  absl::Status Empty(const storage::Snapshot& undo);
  // Sends the whole file to every shard, which keeps the data of its own hash slots.
  absl::StatusOr<BackupInfo> Restore(const RestoreOptions& options, storage::ByteSource& file);

 private:
  // Fails if a shard has lost its piece of a sharded table, so that a backup with missing rows does
  // not replace a complete one.
  absl::Status CheckNoPartIsLost(const std::string& container, size_t shard_count);
  absl::StatusOr<std::unique_ptr<PeerStream>> StartTask(const CommitCoordinator::Hold& hold,
                                                        const View::Owner& owner,
                                                        const std::string& method,
                                                        const peer::Task& task);
  // With a `snapshot` other than 0, the shards write that snapshot's files.
  absl::StatusOr<ClusterDump> StartDump(const CommitCoordinator::Hold& hold, uint64_t snapshot);
  absl::Status CopyToStandbys(const CommitCoordinator::Hold& hold, uint64_t snapshot);

  const Context context_;
  CommitCoordinator& coordinator_;
  Surveys& surveys_;
};

}  // namespace tensoryard::cluster
