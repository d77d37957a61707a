// A backup is a snapshot of each resource of one container, taken while writes go on, and then the
// container's journal records up to one position, which make the snapshots agree.
#pragma once

#include <functional>
#include <string>

#include "absl/status/statusor.h"
#include "resources/commit/receipt.h"
#include "resources/durability/checkpointer.h"
#include "storage/byte_stream.h"

namespace tensoryard {

// Writes the records of what one daemon has of a container, and gives the number of resources.
using PartWriter = std::function<absl::StatusOr<int64_t>(storage::ByteSink&)>;

// It counts only the resources whose names are in `slots`, so that a sharded table counts once.
absl::StatusOr<int64_t> WriteBackupPart(const StoreContext& parts, const std::string& container,
                                        const HashSlotSet& slots, storage::ByteSink& sink);

// Gives the bytes of the file to `emit`, in order. Blocks. NOT_FOUND if there is no such container.
absl::StatusOr<BackupInfo> WriteBackup(const ContainerInfo& container, MemoryBudget& budget,
                                       absl::Span<const PartWriter> parts,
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
  // The most that a restored dataset may read.
  Folders folders = Folders::All();
};

// Fills drafts from `file`, and then swaps them in for all that `container` holds. An empty
// `container` is the one in the file. Blocks. A failure changes nothing.
absl::StatusOr<Restored> RestoreBackup(ResourceManager& manager, const std::string& container,
                                       const RequestId& id, storage::ByteSource& file,
                                       const RestoreHooks& hooks);

// The steps of that, for a cluster.

// Reads the first record. `container` is as above.
absl::StatusOr<Restored> ReadBackupStart(storage::ByteSource& records, const std::string& container,
                                         MemoryBudget& budget);
// Reads the others, and leaves what belongs in `slots` as the drafts of `commit`. Gives the number
// of resources whose names are in those slots.
absl::StatusOr<int64_t> FillDrafts(ResourceManager& manager, const std::string& container,
                                   storage::ByteSource& records, const HashSlotSet& slots,
                                   uint64_t commit, const Folders& folders,
                                   const std::function<absl::Status()>& check_wanted);
// For the receipt, from which a retry is answered.
Outputs ToOutputs(const Restored& restored);
absl::StatusOr<Restored> RestoredFrom(const Receipt& receipt);

}  // namespace tensoryard
