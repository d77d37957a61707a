// The coordinator's side of a backup or a snapshot that spans shards.
#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "cluster/peer.pb.h"
#include "server/cluster/membership/peer_channel.h"
#include "storage/byte_stream.h"

namespace tensoryard::cluster {

// Takes the ContainerDumps of all shards through their steps, so that they show one instant.
//
// Each shard first writes its resources while writes go on. Then all shards *pause*: they admit no
// new request. Once all have paused, each *cuts* its journal and goes on. So a request that follows
// from a write after one shard's cut is after every other shard's cut too. Last, each writes its
// journal up to the cut. If a pause runs out before its cut, the two steps are repeated.
//
// Not thread-safe. Both methods block, and only one may be called.
class ClusterDump {
 public:
  // `shards` are calls of the peer method Dump, whose first requests have been sent.
  explicit ClusterDump(std::vector<std::unique_ptr<PeerStream>> shards)
      : shards_(std::move(shards)) {}

  // For a backup: writes the shards' parts to `sink`, and returns the number of resources.
  absl::StatusOr<int64_t> WriteTo(storage::ByteSink& sink, MemoryBudget& budget);
  // For a snapshot, whose files the shards write side by side. Returns the shards' totals.
  absl::StatusOr<peer::TaskReply> WriteFiles(const std::function<absl::Status()>& check_wanted);

 private:
  using OnData = std::function<absl::Status(absl::string_view)>;

  absl::Status Ask(size_t shard, peer::Task::Step step);
  // Reads a shard's replies to the end of its step, and keeps the other shards' dumps alive.
  absl::StatusOr<peer::TaskReply> AwaitStep(size_t shard, const OnData& on_data);
  // Has all shards take `step` at the same time, and adds up their last replies.
  absl::StatusOr<peer::TaskReply> TakeStep(peer::Task::Step step, const OnData& on_data);
  absl::Status CutAtOneInstant();

  std::vector<std::unique_ptr<PeerStream>> shards_;
  size_t ending_count_ = 0;  // How many of the first shards have been asked for their last step.
  Instant kept_alive_ = Now();
};

}  // namespace tensoryard::cluster
