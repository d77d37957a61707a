#pragma once

#include "resources/durability/backup.h"
#include "server/cluster/holds.h"
#include "server/cluster/surveys.h"

namespace tensoryard::cluster {

// What concerns a whole container, and so every shard. Thread-safe. It blocks, and is otherwise as
// the Store's and the ResourceManager's.
class Containers {
 public:
  Containers(const Parts& parts, Holds& holds, Surveys& surveys)
      : parts_(parts), holds_(holds), surveys_(surveys) {}

  absl::StatusOr<int64_t> Reset(const std::string& container, const Holds::Request& request);
  absl::Status SetDurability(const std::string& container, std::optional<Durability> durability);
  // Each shard's part is of an instant of its own.
  absl::StatusOr<BackupInfo> Backup(const std::string& container,
                                    std::function<absl::Status(std::string)> emit);
  // Every shard is sent the whole file, and keeps what is in its slots.
  absl::StatusOr<BackupInfo> Restore(const Access& access, const std::string& container,
                                     const Holds::Request& request, storage::ByteSource& file);

 private:
  // So that a backup without some rows does not take the place of a whole one.
  absl::Status CheckNoPartIsLost(const std::string& container, size_t shard_count);
  absl::StatusOr<std::unique_ptr<LinkStream>> StartTask(const Holds::Hold& hold,
                                                        const View::Owner& owner,
                                                        const std::string& method,
                                                        const Folders& folders = Folders::All());

  const Parts parts_;
  Holds& holds_;
  Surveys& surveys_;
};

}  // namespace tensoryard::cluster
