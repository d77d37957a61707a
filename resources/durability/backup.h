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

// Writes the records of one daemon's part of a container, and returns the number of resources.
using PartWriter = std::function<absl::StatusOr<int64_t>(storage::ByteSink&)>;

// Writes this daemon's part of `container`. The result counts only the resources whose names hash
// to `hash_slots`, so that a sharded table counts once across shards.
absl::StatusOr<int64_t> WriteBackupPart(const StoreContext& context, const std::string& container,
                                        const HashSlotSet& hash_slots, storage::ByteSink& sink);

// Writes a backup file from `context`, and passes its bytes to `emit` in order. Blocks. NOT_FOUND
// if the container does not exist.
absl::StatusOr<BackupInfo> WriteBackup(const ContainerInfo& container, MemoryBudget& budget,
                                       absl::Span<const PartWriter> context,
                                       std::function<absl::Status(std::string)> emit);

struct Restored {
  BackupInfo info;
  std::optional<Durability> durability;  // The container's own setting at the time of the backup.
};

struct RestoreHooks {
  // Called before each change, and an error cancels the restore. Checking only between reads would
  // not do, since a few bytes of a file can stand for much work.
  std::function<absl::Status()> check_wanted;
  // Called once the whole file has been read and checked.
  std::function<absl::Status(const Restored&)> before_swap;
};

// Fills drafts from `file`, and then swaps them in for all resources of `container`. An empty
// `container` means the one named in the file. `access` needs the admin right to it, and a restored
// dataset may read only the folders of `access`. Blocks. A failure changes no resource.
absl::StatusOr<Restored> RestoreBackup(ResourceManager& manager, const Access& access,
                                       const std::string& container, const RequestId& id,
                                       storage::ByteSource& file, const RestoreHooks& hooks);

// The steps of RestoreBackup, which a cluster runs separately.

// Reads the backup's first record. An empty `container` means the one named in that record.
absl::StatusOr<Restored> ReadBackupStart(storage::ByteSource& records, const std::string& container,
                                         MemoryBudget& budget);
// Reads the remaining records, and puts the data that belongs in `hash_slots` into drafts
// in the commit scope `commit`. Returns the number of resources whose names hash to `hash_slots`.
absl::StatusOr<int64_t> FillDrafts(ResourceManager& manager, const std::string& container,
                                   storage::ByteSource& records, const HashSlotSet& hash_slots,
                                   uint64_t commit, const Folders& folders,
                                   const std::function<absl::Status()>& check_wanted);
// Convert a restore's result to and from the outputs in its receipt, which answers a retry.
Outputs ToOutputs(const Restored& restored);
absl::StatusOr<Restored> RestoredFrom(const Receipt& receipt);

}  // namespace tensoryard
