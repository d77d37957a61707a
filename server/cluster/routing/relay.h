#pragma once

#include <functional>

#include "kernels/router.h"
#include "server/cluster/routing/guest_scopes.h"
#include "server/cluster/routing/placement.h"

namespace tensoryard::cluster {

// Sends ops to the shards that are to run them. Thread-safe. The slots must have owners.
class Relay {
 public:
  using Done = Callback<absl::StatusOr<Outputs>>;

  Relay(const Context& context, GuestScopes& scopes) : context_(context), scopes_(scopes) {}

  // As it is, to the one shard that has the slots.
  void Forward(const Router::ForwardedOp& forwarded, const Placement& placement, Done done);
  // An op on a sharded table: a part to each shard, and their outputs put together.
  void Split(const Router::ForwardedOp& forwarded, Placement placement, Done done);
  // ReadChanges. Its position is one of each shard's.
  void ReadFeed(const Router::ForwardedOp& forwarded, Done done);

 private:
  struct Fan {
    HashSlotSet slots;
    bool is_in_parts = true;
    // Makes the op into that shard's part.
    std::function<absl::Status(const ShardCaller::Part&, OpCall&)> shape;
    std::function<absl::Status(const ShardCaller::Part&, Outputs)> take;
    absl::Status if_divided;
    std::optional<std::chrono::microseconds> longest_wait;
  };

  void Send(const Router::ForwardedOp& forwarded, Fan fan, Callback<absl::Status> done);
  absl::Status Write(const Router::ForwardedOp& forwarded, const Fan& fan, Instant began,
                     const ShardCaller::Part& part, grpc::ByteBuffer& bytes);
  Allocator AllocatorFor(const OpDef& def) const;

  const Context context_;
  GuestScopes& scopes_;
};

}  // namespace tensoryard::cluster
