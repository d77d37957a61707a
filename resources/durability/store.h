// The daemon's durable state: its resources and its data folder.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "resources/resource_manager.h"
#include "storage/byte_stream.h"

namespace tensoryard {

class EffectStream;
struct RestoreOptions;
struct StoreContext;
namespace storage {
class SnapshotFiles;
}

// A ResourceManager together with the data folder that makes it durable. The store owns the
// journal, the DurableLog, the Checkpointer and, in a cluster, the EffectStream. Call Open and then
// Recover; after that, writes to the manager are journaled as their containers' durability
// requires.
//
// Thread-safe. Methods that return a status block, so do not call them on gRPC's callback threads
// or on the pool.
class Store {
 public:
  struct Options {
    std::string data_dir;
    Durability durability = Durability::kJournal;  // For containers without their own setting.
    // The bytes of garbage that make a busy daemon take a checkpoint; see IsCheckpointDue. Capped
    // at an eighth of the disk.
    int64_t checkpoint_threshold = 64 << 20;
    int thread_count = 2;
    // The size of the EffectStream's buffer. 0 if the daemon is not in a cluster.
    int64_t stream_bytes = 0;
  };

  struct Health {
    int64_t disk_used_bytes = 0;
    absl::Status disk_problem;  // Why a write would be refused now.
    int64_t sync_count = 0;
    int64_t checkpoint_count = 0;
    int64_t journal_bytes = 0;  // This and the two counts above are totals since the start.
    int64_t journal_failures = 0;
  };

  // Locks the folder, and sets it up if it is new. `budget` must outlive the store.
  static absl::StatusOr<std::unique_ptr<Store>> Open(const Options& options, MemoryBudget& budget);

  // Checks every file of a folder that no daemon has open, and rebuilds its resources in memory.
  // Changes nothing. Gives the number of resources.
  static absl::StatusOr<int64_t> Verify(const std::string& data_dir);

  // Syncs the journal. Every call and every write to shared state must have finished.
  ~Store();

  // Loads the data folder. Must succeed before the methods below are used or the manager is written
  // to.
  absl::Status Recover();

  const std::string& path() const;
  ResourceManager& manager();
  const storage::SnapshotFiles& snapshot_files() const;
  Health health() const;
  // Calls Journal::CheckWritable, which is quick.
  absl::Status CheckDisk() const;
  // For replication. stream() is null outside a cluster.
  EffectStream* stream();
  StoreContext context();

  absl::Status Checkpoint();
  // Makes checkpoints fail from now on, so that no call keeps the daemon from stopping.
  void StopCheckpoints();

  // Sets the container's durability; nullopt returns it to the default. Raising a non-empty
  // container from `memory` takes a checkpoint first.
  absl::Status SetDurability(const std::string& container, std::optional<Durability> durability);

  // Whether a restore gives `container` the backup's durability. It does if the container has no
  // setting of its own and the backup's level is not lower than the current one.
  static bool Adopts(const ContainerInfo& container, std::optional<Durability> backed_up) {
    return !container.has_own_durability && backed_up >= container.durability;
  }

  // See WriteBackup and RestoreBackup in backup.h. Restore checks for the admin right as
  // soon as the container's name is known.
  absl::StatusOr<BackupInfo> Backup(const std::string& container,
                                    std::function<absl::Status(std::string)> emit);
  absl::StatusOr<BackupInfo> Restore(const RestoreOptions& options, storage::ByteSource& file);

 private:
  struct Impl;

  explicit Store(std::unique_ptr<Impl> impl);

  const std::unique_ptr<Impl> impl_;
};

}  // namespace tensoryard
