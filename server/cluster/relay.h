#pragma once

#include <functional>

#include "kernels/router.h"
#include "server/cluster/guest_scopes.h"
#include "server/cluster/placement.h"

namespace tensoryard::cluster {

// Sends ops to the shards that are to run them. Thread-safe. The slots must have owners.
class Relay {
 public:
  using Done = Callback<absl::StatusOr<Outputs>>;

  Relay(const Parts& parts, GuestScopes& scopes) : parts_(parts), scopes_(scopes) {}

  // As it is, to the one shard that has the slots.
  void Forward(const Router::Errand& errand, const Placement& placement, Done done);
  // An op on a sharded table: a part to each shard, and their outputs put together.
  void Split(const Router::Errand& errand, Placement placement, Done done);
  // ReadChanges. Its position is one of each shard's.
  void ReadFeed(const Router::Errand& errand, Done done);

 private:
  struct Fan {
    SlotSet slots;
    bool is_in_parts = true;
    // Makes the op into that shard's part.
    std::function<absl::Status(const Peers::Part&, OpCall&)> shape;
    std::function<absl::Status(const Peers::Part&, Outputs)> take;
    absl::Status if_divided;
    std::optional<std::chrono::microseconds> longest_wait;
  };

  void Send(const Router::Errand& errand, Fan fan, Callback<absl::Status> done);
  absl::Status Write(const Router::Errand& errand, const Fan& fan, Instant began,
                     const Peers::Part& part, grpc::ByteBuffer& bytes);
  Allocator AllocatorFor(const OpDef& def) const;

  const Parts parts_;
  GuestScopes& scopes_;
};

}  // namespace tensoryard::cluster
