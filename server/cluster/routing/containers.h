#pragma once

#include "resources/durability/backup.h"
#include "server/cluster/replication/commit_coordinator.h"
#include "server/cluster/routing/surveys.h"

namespace tensoryard::cluster {

// What concerns a whole container, and so every shard. Thread-safe. It blocks, and is otherwise as
// the Store's and the ResourceManager's.
class Containers {
 public:
  Containers(const Context& context, CommitCoordinator& holds, Surveys& surveys)
      : context_(context), coordinator_(holds), surveys_(surveys) {}

  absl::StatusOr<int64_t> Reset(const std::string& container,
                                const CommitCoordinator::Request& request);
  absl::Status SetDurability(const std::string& container, std::optional<Durability> durability);
  // Each shard's part is of an instant of its own.
  absl::StatusOr<BackupInfo> Backup(const std::string& container,
                                    std::function<absl::Status(std::string)> emit);
  // Every shard is sent the whole file, and keeps what is in its slots.
  absl::StatusOr<BackupInfo> Restore(const Access& access, const std::string& container,
                                     const CommitCoordinator::Request& request,
                                     storage::ByteSource& file);

 private:
  // So that a backup without some rows does not take the place of a whole one.
  absl::Status CheckNoPartIsLost(const std::string& container, size_t shard_count);
  absl::StatusOr<std::unique_ptr<PeerStream>> StartTask(const CommitCoordinator::Hold& hold,
                                                        const View::Owner& owner,
                                                        const std::string& method,
                                                        const Folders& folders = Folders::All());

  const Context context_;
  CommitCoordinator& coordinator_;
  Surveys& surveys_;
};

}  // namespace tensoryard::cluster
