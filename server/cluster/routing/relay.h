#pragma once

#include <functional>

#include "kernels/router.h"
#include "server/cluster/routing/guest_scopes.h"
#include "server/cluster/routing/placement.h"

namespace tensoryard::cluster {

// Sends ops to the shards that are to run them, by the peer service's Run, and assembles their
// outputs. ShardCaller retries across moves and failovers, and the request id keeps a write from
// applying twice. The hash slots must have owners.
//
// Thread-safe. No method blocks. `done` runs once, on any thread, and `forwarded.call` must stay
// valid until then. If a split op fails, some shards may have applied their parts.
class Relay {
 public:
  using Done = Callback<absl::StatusOr<Outputs>>;

  Relay(const Context& context, GuestScopes& scopes) : context_(context), scopes_(scopes) {}

  // Sends the op unchanged to the one shard that owns its hash slots.
  void Forward(const Router::ForwardedOp& forwarded, const Placement& placement, Done done);
  // Splits an op on a sharded table into a part for each shard, and merges their outputs.
  void Split(const Router::ForwardedOp& forwarded, Placement placement, Done done);
  // Runs ReadChanges on every shard and merges the pages. A position in the merged feed lists one
  // position for each shard, as "SHARD=POSITION,...".
  void ReadFeed(const Router::ForwardedOp& forwarded, Done done);

 private:
  // How one op fans out to the shards.
  struct FanOut {
    HashSlotSet hash_slots;
    // Whether each request names the hash slots that it is for.
    bool is_in_parts = true;
    // If set, rewrites a copy of the op into one shard's part.
    std::function<absl::Status(const ShardCaller::Part&, OpCall&)> shape;
    // Receives one part's outputs.
    std::function<absl::Status(const ShardCaller::Part&, Outputs)> take;
    // As in ShardCaller::Question.
    absl::Status if_on_several_shards;
    // If set, caps each request's timeout.
    std::optional<std::chrono::microseconds> longest_wait;
  };

  void Send(const Router::ForwardedOp& forwarded, FanOut fan_out, Callback<absl::Status> done);
  absl::Status Write(const Router::ForwardedOp& forwarded, const FanOut& fan_out, Instant began,
                     const ShardCaller::Part& part, grpc::ByteBuffer& bytes);
  Allocator AllocatorFor(const OpDef& def) const;

  const Context context_;
  GuestScopes& scopes_;
};

}  // namespace tensoryard::cluster
