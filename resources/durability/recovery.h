// Loads the newest checkpoint and the journal after it.
#pragma once

#include <cstdint>
#include <set>

#include "absl/container/flat_hash_map.h"
#include "absl/status/statusor.h"
#include "resources/durability/stream_position.h"
#include "resources/resource_manager.h"
#include "storage/data_folder.h"
#include "storage/journal_files.h"

namespace tensoryard {

// Describes the newest checkpoint on the disk.
struct StoredCheckpoint {
  struct Dump {
    uint64_t id = 0;
    TargetVersion version;  // The resource is unchanged while it has this version.
  };

  uint64_t position = 0;  // Replay starts after this journal position.
  uint64_t root = 0;      // The dump that lists the others. 0 if there is no checkpoint.
  // The dumps of the resources that are large enough to have their own, by generation.
  absl::flat_hash_map<uint64_t, Dump> dumps;
  std::set<uint64_t> tier_folders;  // Those of the tiered tables.
};

struct Recovered {
  StoredCheckpoint checkpoint;
  uint64_t last = 0;    // The journal's last position.
  uint64_t synced = 0;  // The last journal position that is known to be synced.
  int64_t journal_bytes = 0;
  int64_t repeated_bytes = 0;  // As in Effect.
  int64_t resource_count = 0;
  StreamPosition stream;  // In a cluster, how much of the shard's stream the folder holds.
};

// Loads the data folder into `manager`, which must be empty and not yet logging. Changes no file,
// reports progress in the daemon's log, and may overdraw the memory budget. Damage is a DATA_LOSS
// error that names the file. Drafts are dropped, except that `keeps_commits` keeps those in commit
// scopes.
absl::StatusOr<Recovered> Recover(const storage::DataFolder& folder, storage::Database& database,
                                  const storage::JournalFiles& journal, ResourceManager& manager,
                                  bool keeps_commits = false);

}  // namespace tensoryard
