// A backup is a dump of each resource of one container, taken while writes go on, and then the
// container's journal records up to one position, which make the dumps agree.
#pragma once

#include <functional>
#include <string>

#include "absl/container/flat_hash_set.h"
#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "resources/commit/receipt.h"
#include "resources/durability/checkpointer.h"
#include "storage/byte_stream.h"

namespace tensoryard {

// Writes one daemon's *part* of a backup or a snapshot, in steps: WriteResources, Cut and then
// WriteJournal. Between the first two, the shards of a cluster wait for each other, so that all cut
// at one instant. The journal is kept for as long as this object exists. Every method blocks.
class ContainerDump {
 public:
  // Only an `is_undo` dump may read a closed container.
  ContainerDump(const StoreContext& context, const std::string& container, bool is_undo = false);

  absl::Status WriteResources(const HashSlotSet& hash_slots, storage::ByteSink& sink);
  // Makes the present instant the one that the dump shows. It is quick, and can be repeated.
  absl::Status Cut();
  // Returns the number of resources whose names hash to the `hash_slots` of WriteResources, so that
  // a sharded table counts once across shards.
  absl::StatusOr<int64_t> WriteJournal(storage::ByteSink& sink);
  // All three steps, on a daemon that has the whole container.
  absl::StatusOr<int64_t> WriteAll(storage::ByteSink& sink);
  // Call this while waiting between steps: a dump that is idle for a minute is aborted.
  absl::Status KeepAlive() { return tail_.Renew(); }

 private:
  absl::Status CheckOpen() const;
  // Runs `write` with a sink that keeps the dump alive, and passes its bytes on to `sink`.
  absl::Status WriteTo(storage::ByteSink& sink,
                       absl::FunctionRef<absl::Status(storage::ByteSink&)> write);
  absl::Status CopyRecord(uint64_t position, storage::ByteSource& source, storage::ByteSink& sink);

  const StoreContext context_;
  const std::string container_;
  const bool is_undo_;
  const int64_t failures_;
  DurableLog::Tail tail_;
  uint64_t end_ = 0;
  absl::flat_hash_set<uint64_t> named_;  // The generations that are not drafts.
};

// The records that frame a backup's parts: its first, the one before a part's records if there are
// several parts, and its last. `resumed` is as in Record.resumed_part.
absl::Status WriteBackupStart(const ContainerInfo& container, MemoryBudget& budget,
                              storage::ByteSink& sink);
absl::Status WritePartStart(uint32_t resumed, MemoryBudget& budget, storage::ByteSink& sink);
absl::Status WriteBackupEnd(MemoryBudget& budget, storage::ByteSink& sink);

// Writes a backup file, and passes its bytes to `emit` in order. `write_parts` writes what lies
// between the first and the last record, and returns the number of resources. Blocks. NOT_FOUND if
// the container does not exist.
absl::StatusOr<BackupInfo> WriteBackup(
    const ContainerInfo& container, MemoryBudget& budget,
    absl::FunctionRef<absl::StatusOr<int64_t>(storage::ByteSink&)> write_parts,
    std::function<absl::Status(std::string)> emit);

struct Restored {
  BackupInfo info;
  std::optional<Durability> durability;  // The container's own setting at the time of the backup.
};

struct RestoreOptions {
  // Needs the admin right to the container. A restored dataset may read only its folders.
  const Access& access;
  std::string container;  // Empty means the one named in the file.
  RequestId id;
  // Called before each change, and an error cancels the restore. Checking only between reads would
  // not do, since a few bytes of a file can stand for much work.
  std::function<absl::Status()> check_wanted = absl::OkStatus;
  // For a restore in place: the id of the undo snapshot that keeps the container closed.
  uint64_t undo = 0;
  // Whether the file is that undo snapshot. Leases then stay, and the memory limit does not apply.
  bool is_undoing = false;
};

// Fills drafts from `file`, and then swaps them in for all resources of the container.
// `before_swap` is called once the whole file has been read and checked. Blocks. A failure changes
// no resource.
absl::StatusOr<Restored> RestoreBackup(
    ResourceManager& manager, const RestoreOptions& options, storage::ByteSource& file,
    const std::function<absl::Status(const Restored&)>& before_swap);

// The steps of RestoreBackup, which a cluster runs separately.

// Reads the backup's first record. An empty `container` means the one named in that record.
absl::StatusOr<Restored> ReadBackupStart(storage::ByteSource& records, const std::string& container,
                                         MemoryBudget& budget);
// Reads the remaining records, and puts the data that belongs in `hash_slots` into drafts
// in the commit scope `commit`. Returns the number of resources whose names hash to `hash_slots`.
absl::StatusOr<int64_t> FillDrafts(ResourceManager& manager, const std::string& container,
                                   storage::ByteSource& records, const HashSlotSet& hash_slots,
                                   uint64_t commit, const Folders& folders, bool is_undoing,
                                   const std::function<absl::Status()>& check_wanted);
// Convert a restore's result to and from the outputs in its receipt, which answers a retry.
Outputs ToOutputs(const Restored& restored);
absl::StatusOr<Restored> RestoredFrom(const Receipt& receipt);

}  // namespace tensoryard
