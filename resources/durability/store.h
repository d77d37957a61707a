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
struct StoreContext;

// A resource manager together with the data folder that makes it durable. Thread-safe.
//
// Methods that give a status block, so they are not for gRPC's callback threads or the pool.
class Store {
 public:
  struct Options {
    std::string data_dir;
    Durability durability = Durability::kJournal;  // Of containers that have none of their own.
    // The garbage that a checkpoint waits for, at least. An eighth of a small disk takes its place.
    int64_t checkpoint_threshold = 64 << 20;
    int thread_count = 2;
    // If not 0, it is part of a cluster, and its stream may hold this much for those that follow.
    int64_t stream_bytes = 0;
  };

  struct Health {
    int64_t disk_used_bytes = 0;
    absl::Status disk_problem;  // Why a write would be refused now.
    int64_t sync_count = 0;
    int64_t checkpoint_count = 0;
    int64_t journal_bytes = 0;  // Like the two counts, since the start.
    int64_t journal_failures = 0;
  };

  // Locks the folder, and sets it up if it is new. `budget` must outlive the store.
  static absl::StatusOr<std::unique_ptr<Store>> Open(const Options& options, MemoryBudget& budget);

  // Checks every file of a folder that no daemon has open, and rebuilds its resources in memory.
  // Changes nothing. Gives the number of resources.
  static absl::StatusOr<int64_t> Verify(const std::string& data_dir);

  // Every call and every shared write must have finished. Syncs.
  ~Store();

  // Must succeed before anything below is used, or the manager is written to.
  absl::Status Recover();

  const std::string& path() const;
  ResourceManager& manager();
  Health health() const;
  // As Journal::CheckWritable. It is quick.
  absl::Status CheckDisk() const;
  // For replication. The first is null outside a cluster.
  EffectStream* stream();
  StoreContext parts();

  absl::Status Checkpoint();
  // Makes checkpoints fail from now on, so that no call keeps the daemon from stopping.
  void StopCheckpoints();

  // None goes back to the default. Leaving `memory` takes a checkpoint first.
  absl::Status SetDurability(const std::string& container, std::optional<Durability> durability);

  // A restored container that has no durability of its own takes the backup's, unless that is
  // lower.
  static bool Adopts(const ContainerInfo& container, std::optional<Durability> backed_up) {
    return !container.has_own_durability && backed_up >= container.durability;
  }

  // As in resources/durability/backup.h. `access` is checked once the container is known.
  absl::StatusOr<BackupInfo> Backup(const std::string& container,
                                    std::function<absl::Status(std::string)> emit);
  absl::StatusOr<BackupInfo> Restore(const Access& access, const std::string& container,
                                     const RequestId& id, storage::ByteSource& file,
                                     std::function<absl::Status()> check_wanted);

 private:
  struct Impl;

  explicit Store(std::unique_ptr<Impl> parts);

  const std::unique_ptr<Impl> impl_;
};

}  // namespace tensoryard
