// Runs a list of ops in order.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <vector>

#include "kernels/op_call.h"
#include "kernels/op_context.h"
#include "kernels/router.h"

namespace tensoryard {

inline constexpr size_t kMaxOpsPerRequest = 4096;

// Hears of every op that has ended, on the thread that ends it.
class OpObserver {
 public:
  virtual ~OpObserver() = default;
  virtual void OnOp(const OpCall& call, const absl::Status& status,
                    std::chrono::nanoseconds took) = 0;
};

struct OpList {
  AccessPtr access;           // Required.
  std::vector<OpCall> calls;  // Each complete.
  RequestId id;
  std::shared_ptr<const Cancellation> cancellation;  // May be null.
  std::chrono::microseconds waited{0};  // In earlier requests, by its first op that can wait.
  uint64_t scope = 0;
  DatasetEngine* datasets = nullptr;
  OpObserver* observer = nullptr;
  // The op whose outputs would take the reply past this fails.
  int64_t max_message_bytes = INT64_MAX;
  // What one output adds to the reply, in the door's encoding.
  std::function<int64_t(const Value&)> reply_bytes;
  // How many copies of those bytes the door makes.
  int reply_copies = 0;
  // The outputs stay in the daemon, so they need not fit a message, and outlast the request.
  bool keeps_outputs = false;
  std::function<void()> on_wait;  // As in Origin.
  Router* router = nullptr;       // Null outside a cluster.
  Routing routing;
  // For a relayed op, what is left of its client's reply, in place of the message limit.
  std::optional<int64_t> max_reply_bytes;
};

struct OpListResult {
  // Of each op that succeeded; empty for those that discard theirs.
  std::vector<Outputs> outputs;
  absl::Status status;
  std::optional<size_t> failed_op;
  Reservation reply_room;  // For the door's copies.
};

// Stops at the first failure. Calls `done` once: before returning if every op is short and none
// has to queue, otherwise from the thread that finishes the last. No thread waits meanwhile.
//
// A retry of a list that has written goes on after its last write. The ops before that give the
// outputs that they gave, except that reads whose outputs were too large to keep run again.
void Execute(ResourceManager& manager, OpList list, Callback<OpListResult> done);

// `status`, saying which of `count` ops it comes from.
absl::Status BlameOp(const absl::Status& status, absl::string_view op, size_t index, size_t count);

}  // namespace tensoryard
