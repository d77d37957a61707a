// How the executor learns where in a cluster an op is to run. server/cluster/ implements it.
#pragma once

#include <chrono>
#include <memory>
#include <optional>

#include "kernels/op_call.h"
#include "resources/access/access.h"
#include "resources/commit/effect.h"

namespace tensoryard {

// What a request says of its way.
struct Routing {
  // An op that is not served here fails with UNAVAILABLE, and is not forwarded.
  bool is_direct = false;
  // Set if the request is one shard's part of ops on sharded tables.
  std::optional<HashSlotSet> slots;
  // It is op number `first_op` of a request that another daemon is running.
  bool is_relayed = false;
  uint32_t first_op = 0;
  int reply_encoding = 0;  // As the door numbers them.
};

// Thread-safe.
class Router {
 public:
  // Keeps the slots of one op at this daemon while it lasts.
  class Permit {
   public:
    virtual ~Permit() = default;
    // For after the op. UNAVAILABLE if its `outcome` does not count: another daemon may have been
    // serving meanwhile, or its wait was ended for a move.
    virtual absl::Status Check(const absl::Status& outcome) const = 0;

    std::optional<HashSlotSet> slots;  // Of a sharded table, those that the op is to deal with.
    uint64_t epoch = 0;                // Changes when this daemon's slots do.
  };

  // An op that has been authorized, and is to run elsewhere.
  struct ForwardedOp {
    ForwardedOp With(const OpCall& other) const {
      ForwardedOp forwarded = *this;
      forwarded.call = &other;
      return forwarded;
    }

    const OpCall* call = nullptr;  // Lasts until the errand is done.
    bool is_direct = false;        // Only what no shard can do alone may leave this daemon.
    AccessPtr access;
    RequestId id;
    uint32_t number = 0;  // In its request.
    uint64_t scope = 0;
    std::shared_ptr<const Cancellation> cancellation;  // May be null.
    std::chrono::microseconds waited{0};
    std::function<void()> on_wait;    // As in Origin.
    int64_t reply_bytes = INT64_MAX;  // What is left of the reply, in that encoding.
    int reply_encoding = 0;
  };

  virtual ~Router() = default;

  // Null if the op is to be dispatched. `wait`, which may be null, is cancelled when the pass is
  // wanted back.
  virtual absl::StatusOr<std::unique_ptr<Permit>> Admit(const OpCall& call, const Routing& routing,
                                                        std::shared_ptr<Cancellation> wait) = 0;
  // Runs the op on the shards that it concerns, waiting for them if they fail over or move.
  virtual void Dispatch(ForwardedOp forwarded, Callback<absl::StatusOr<Outputs>> done) = 0;
  // For a request that writes and has no id. It is the request's until it is destroyed.
  virtual std::shared_ptr<const RequestId> LendId() = 0;
  // As ResourceManager::ResetContainer, on every shard.
  virtual void ResetContainer(const std::string& container, const RequestId& id,
                              Callback<absl::StatusOr<int64_t>> done) = 0;
};

}  // namespace tensoryard
