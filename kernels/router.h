// How the executor learns where in a cluster an op is to run. server/cluster/ implements it.
#pragma once

#include <atomic>
#include <chrono>
#include <memory>
#include <optional>

#include "kernels/op_call.h"
#include "resources/access/access.h"
#include "resources/commit/effect.h"

namespace tensoryard {

// The fields of a request that control where in a cluster its ops run.
struct Routing {
  // The sender chose this daemon. An op that is not served here fails with UNAVAILABLE instead of
  // being forwarded, unless it needs several shards.
  bool is_direct = false;
  // Set if the request is one shard's part of ops on sharded tables: the hash slots that it covers.
  std::optional<HashSlotSet> hash_slots;
  // Another daemon has relayed this request, whose op is number `first_op` of the client's request.
  bool is_relayed = false;
  uint32_t first_op = 0;
  bool has_begun = false;  // Set by the executor once an op of the request has run.
  int reply_encoding = 0;  // The client's v1::TensorEncoding.
};

// Decides whether an op runs on this daemon, and runs it on other daemons if not.
//
// The executor calls Admit before each op. With a permit, it runs the kernel here and then calls
// Permit::Check. Without one, or if that check fails, it passes the op to Dispatch; a direct
// request gets the check's error instead. Thread-safe.
class Router {
 public:
  // Leave to run one op on this daemon. While the permit exists, the op's hash slots do not move.
  class Permit {
   public:
    virtual ~Permit() = default;
    // Call after the op. UNAVAILABLE if the op's `outcome` must be discarded, because another
    // daemon may have been serving meanwhile, or because a move interrupted the op's wait.
    virtual absl::Status Check(const absl::Status& outcome) const = 0;

    // For a sharded table, the hash slots to run the op for.
    std::optional<HashSlotSet> hash_slots;
    uint64_t epoch = 0;  // Changes when this daemon's hash slots do.
  };

  // An op that has been authorized, and is to run elsewhere.
  struct ForwardedOp {
    ForwardedOp With(const OpCall& other) const {
      ForwardedOp forwarded = *this;
      forwarded.call = &other;
      return forwarded;
    }

    const OpCall* call = nullptr;  // Must stay valid until Dispatch calls `done`.
    bool is_direct = false;        // As in Routing: forward only an op that needs several shards.
    AccessPtr access;
    RequestId id;
    uint32_t number = 0;  // The op's index in the client's request.
    uint64_t scope = 0;
    std::shared_ptr<const Cancellation> cancellation;  // May be null.
    std::chrono::microseconds waited{0};
    std::function<void()> on_wait;    // As in OpList.
    int64_t reply_bytes = INT64_MAX;  // The room left in the reply, measured in `reply_encoding`.
    int reply_encoding = 0;
    // May be null. Set if an earlier attempt of the client had applied the op, wholly or in part.
    std::atomic<bool>* is_repeated = nullptr;
  };

  virtual ~Router() = default;

  // Returns a permit to run the op here, null if the op must go to Dispatch, or an error if a
  // direct request cannot be served here. `wait`, which may be null, is cancelled when the router
  // needs the permit back, so that a parked op does not hold up a move.
  virtual absl::StatusOr<std::unique_ptr<Permit>> Admit(const OpCall& call, const Routing& routing,
                                                        std::shared_ptr<Cancellation> wait) = 0;
  // Runs the op on the shards that it concerns, waiting for them if they fail over or move.
  virtual void Dispatch(ForwardedOp forwarded, Callback<absl::StatusOr<Outputs>> done) = 0;
  // Lends an id to a request that writes and has none, so that the cluster can safely resend its
  // ops. No other request gets the id until the pointer is released.
  virtual std::shared_ptr<const RequestId> LendId() = 0;
  // As ResourceManager::ResetContainer, on every shard.
  virtual void ResetContainer(const std::string& container, const RequestId& id, Instant deadline,
                              Callback<absl::StatusOr<int64_t>> done) = 0;
};

}  // namespace tensoryard
