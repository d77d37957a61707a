#pragma once

#include <optional>

#include "resources/durability/stream_position.h"
#include "server/cluster/core/context.h"

namespace tensoryard::cluster {

state::Position ToPosition(const StreamPosition& position);

// Keeps the shard's floor in etcd close behind the primary's acknowledged writes. For one thread.
//
// The floor has only writes that are synced here, so that no power cut can leave a folder below it.
class FloorKeeper {
 public:
  explicit FloorKeeper(const Context& context) : context_(context) {}

  // For several times a second. It writes to etcd once a second at most, and not for an idle shard.
  void Maintain(uint64_t term);
  // Syncs the journal, and raises the floor all the way.
  void Raise(uint64_t term);

 private:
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
