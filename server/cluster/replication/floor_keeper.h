#pragma once

#include <optional>

#include "resources/durability/stream_position.h"
#include "server/cluster/core/context.h"

namespace tensoryard::cluster {

state::Position ToPosition(const StreamPosition& position);

// Keeps the shard's floor in etcd close behind the primary's acknowledged writes. The floor is a
// position in the shard's history of writes. A data folder below it is an outdated copy; see
// membership/succession.h.
//
// The floor covers only writes that are synced to this disk, so a power cut cannot leave the folder
// below it. Not thread-safe. Both methods block on etcd, and ignore its failures.
class FloorKeeper {
 public:
  explicit FloorKeeper(const Context& context) : context_(context) {}

  // Call it several times a second. It writes to etcd at most once a second, and only after new
  // writes. `term` numbers this daemon's period as primary; other terms' positions are ignored.
  void Maintain(uint64_t term);
  // Syncs the journal, and raises the floor to the last acknowledged write unless the sync fails.
  void Raise(uint64_t term);

 private:
  // An acknowledged position that becomes the floor once it is synced.
  struct Candidate {
    StreamPosition position;
    uint64_t journal_position = 0;  // It is on the disk once the journal is synced through here.
  };

  void Put(const StreamPosition& position, uint64_t term);

  const Context context_;
  std::optional<Candidate> candidate_;
  StreamPosition synced_;
  Instant due_;
};

}  // namespace tensoryard::cluster
