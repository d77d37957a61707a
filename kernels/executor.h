// The executor, which runs the ops of one request in order.
//
// A door (a front end, such as the native API or TensorFlow's services) parses a request into an
// OpList and calls Execute. For each op, the executor checks the caller's rights, charges the
// inputs to a memory budget, and runs the kernel or, in a cluster, forwards the op. The ops take
// effect one at a time, and may take the outputs of earlier ones; ahead.h has how large ops on
// different resources share the cores all the same. If an op fails, the writes before it stay;
// transaction.h makes one op of several that must apply together. Any thread may call Execute, and
// the ops may continue on other threads.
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

// Is told of every op that has ended, on the thread that ends the op.
class OpObserver {
 public:
  virtual ~OpObserver() = default;
  virtual void OnOp(const OpCall& call, const Sender& sender, const absl::Status& status,
                    std::chrono::nanoseconds took) = 0;
};

// One request: its ops, who sent them, and the limits on the reply.
struct OpList {
  AccessPtr access;                                  // Required.
  std::vector<OpCall> calls;                         // Each must have passed OpCall::CheckComplete.
  RequestId id;                                      // Identifies retries of this request.
  std::shared_ptr<const Cancellation> cancellation;  // May be null.
  // How long the first op that can wait has already waited, in earlier requests.
  std::chrono::microseconds waited{0};
  uint64_t scope = 0;  // Owns the request's private resources; 0 if there is none.
  DatasetEngine* datasets = nullptr;
  const FileRoot* checkpoint_root = nullptr;
  OpObserver* observer = nullptr;
  absl::string_view peer;  // As in Sender.
  // An op fails if its outputs would make the reply larger than this.
  int64_t max_message_bytes = INT64_MAX;
  // Returns the bytes that one output adds to the reply, in the door's encoding.
  std::function<int64_t(const Value&)> reply_bytes;
  // How many copies of the outputs the door makes to send the reply. Memory is reserved for them.
  int reply_copies = 0;
  // The outputs stay in the daemon, so they need not fit a message, and outlast the request.
  bool keeps_outputs = false;
  std::function<void()> on_wait;  // May be null. Called whenever an op parks; must be quick.
  // May be null. Only for a request whose outputs go nowhere but into the reply.
  ReplyMemory* reply_memory = nullptr;
  Router* router = nullptr;  // Null outside a cluster.
  Routing routing;
  // For an op relayed by another daemon: the room left in the client's reply, which then takes the
  // place of `max_message_bytes` as the reply's limit.
  std::optional<int64_t> max_reply_bytes;
};

struct OpListResult {
  // One entry for each op that succeeded. The entry is empty if the op set `discard_outputs`.
  std::vector<Outputs> outputs;
  absl::Status status;
  std::optional<size_t> failed_op;
  bool is_repeated = false;  // For a relayed write: whether an earlier attempt had applied it.
  Reservation reply_room;    // Memory reserved for the door's copies of the outputs.
};

// Runs the ops of `list`, and stops at the first failure. Calls `done` once: before returning if
// every op is short and none has to queue, otherwise from the thread that finishes the last op. An
// op that waits holds no thread.
//
// A retry of a request that has already written resumes after its last write. The ops up to that
// write return the outputs that were kept from the earlier attempt. A read whose outputs were not
// kept would see the request's own later writes, so it fails with UNKNOWN.
void Execute(ResourceManager& manager, OpList list, Callback<OpListResult> done);

// Returns `status` annotated with the op's name and, if the request has several ops, its index.
absl::Status BlameOp(const absl::Status& status, absl::string_view op, size_t index, size_t count);

}  // namespace tensoryard
