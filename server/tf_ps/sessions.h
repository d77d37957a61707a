#pragma once

#include <memory>
#include <string>

#include "absl/container/flat_hash_map.h"
#include "server/tf_ps/host.h"
#include "tensorflow/tasks.pb.h"

namespace tensoryard::tf_ps {

// Graphs that clients have handed over whole, to run parts of them. Thread-safe.
class Sessions {
 public:
  static constexpr absl::string_view kDevice = "/job:ps/replica:0/task:0/device:CPU:0";

  explicit Sessions(const Host& host) : host_(host) {}
  ~Sessions() { CloseExpired(/*all=*/true); }

  absl::Status Create(const tensorflow::SessionRequest& request, tensorflow::NewSession& reply);
  absl::Status Extend(const tensorflow::Extension& request, tensorflow::ExtensionReply& reply);
  // Calls `done` once, having left a StepReply in `reply` unless it failed. The references must
  // last until then.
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
