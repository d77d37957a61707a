// A backup is a snapshot of each resource of one container, taken while writes go on, and then the
// container's journal records up to one position, which make the snapshots agree.
#pragma once

#include <functional>
#include <string>

#include "absl/status/statusor.h"
#include "resources/durability/checkpointer.h"
#include "resources/receipt.h"
#include "storage/byte_stream.h"

namespace tensoryard {

// Gives the bytes of the file to `emit`, in order. Blocks. NOT_FOUND if there is no such container.
absl::StatusOr<BackupInfo> WriteBackup(const StoreParts& parts, const std::string& container,
                                       std::function<absl::Status(std::string)> emit);

struct Restored {
  BackupInfo info;
  std::optional<Durability> durability;  // That the container had as its own when backed up.
};

struct RestoreHooks {
  // Asked before each change, since one small part of a file can stand for much work.
  std::function<absl::Status()> check_wanted;
  // Called as soon as the container is known.
  std::function<absl::Status(const std::string&)> check_container;
  // Called once the whole file has been read and checked.
  std::function<absl::Status(const Restored&)> before_swap;
};

// Fills drafts from `file`, and then swaps them in for all that `container` holds. An empty
// `container` is the one in the file. Blocks. A failure changes nothing.
absl::StatusOr<Restored> RestoreBackup(ResourceManager& manager, const std::string& container,
                                       const RequestId& id, storage::ByteSource& file,
                                       const RestoreHooks& hooks);

}  // namespace tensoryard
