// TensorFlow 1 sessions whose target is the daemon.
#pragma once

#include <memory>
#include <string>

#include "absl/container/flat_hash_map.h"
#include "server/tf_ps/host.h"
#include "tensorflow/tasks.pb.h"

namespace tensoryard::tf_ps {

// The open sessions. A client sends a session's whole graph, and may extend it later. Each Run
// executes the part of the graph that its fetches and targets need, which is compiled on first use.
// An unknown session gives ABORTED, and an idle one expires after a day. Thread-safe.
class Sessions {
 public:
  static constexpr absl::string_view kDevice = "/job:ps/replica:0/task:0/device:CPU:0";

  explicit Sessions(const Host& host) : host_(host) {}
  ~Sessions() { CloseExpired(/*all=*/true); }

  absl::Status Create(const tensorflow::SessionRequest& request, tensorflow::NewSession& reply);
  absl::Status Extend(const tensorflow::Extension& request, tensorflow::ExtensionReply& reply);
  // Calls `done` once; on success `reply` holds a StepReply. The references must stay valid until
  // then.
  void Run(const tensorflow::StepRequest& request, Caller caller, const Cancellation& cancellation,
           grpc::ByteBuffer& reply, Callback<absl::Status> done);
  void Close(const std::string& id);
  void CloseExpired(bool all = false);

 private:
  class Session;
  using SessionPtr = std::shared_ptr<Session>;

  absl::StatusOr<SessionPtr> Find(const std::string& id) const;

  const Host& host_;
  mutable Mutex mu_;
  absl::flat_hash_map<std::string, SessionPtr> sessions_ ABSL_GUARDED_BY(mu_);
};

}  // namespace tensoryard::tf_ps
