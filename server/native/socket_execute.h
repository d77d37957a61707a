// One connection of SocketStreams.
#pragma once

#include <chrono>
#include <memory>
#include <optional>

#include "server/native/execute_request.h"
#include "wire/socket_call.h"

namespace tensoryard {

// The daemon's end of an ExecuteStream call that runs over a SocketCall instead of the gRPC
// library. Requests and replies take turns, so at most one request runs at a time. An op's failure
// is an ordinary reply. If the call itself fails, as with a bad token, the connection just closes;
// the client then retries through gRPC, which reports the reason.
//
// Thread-safe. The threads of SocketStreams call Step, the housekeeper calls CheckPulse, and the
// thread that finishes a request starts sending its reply. Socket I/O never blocks.
class SocketExecute final : public OpenCalls::Call {
 public:
  struct Params {
    Backend backend;
    MemoryBudget& buffers;  // The budget for requests that are still arriving.
    std::chrono::milliseconds patience;
    int epoll;
  };

  // Takes ownership of `socket`, which must be registered in `params.epoll` as a one-shot event
  // with the descriptor as its data. `params` must outlive this object.
  SocketExecute(const Params& params, int socket);
  ~SocketExecute() override;

  // Handles one epoll event: reads or writes, and starts a request that has fully arrived. Returns
  // false once the connection has ended and no request is running, so that it can be destroyed.
  bool Step();
  // Pings a client that has been silent for half of `patience`, and drops it after all of it. Also
  // drops a new connection that sends no request within a few seconds.
  void CheckPulse();

  void Stop() override;
  void Drop() override;
  std::string client_address() const override;

 private:
  struct Running {
    std::shared_ptr<Cancellation> cancellation;  // Null while the request is being parsed.
    bool waits = false;
  };

  absl::StatusOr<Tensor> MakeRoom(int64_t bytes) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  void Run(Tensor bytes, const absl::StatusOr<AccessPtr>& access);
  absl::Status Start(Tensor bytes, const absl::StatusOr<AccessPtr>& access);
  void Finish(const ExecuteRequest::Reply& reply);
  // Settle ends the connection if `status` is an error, the client has closed it, or shutdown has
  // drained it, and cancels a request that is no longer wanted. Watch re-arms epoll.
  void Settle(const absl::Status& status) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  void Watch() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);

  const Params& params_;
  const int socket_;  // A copy of call_'s descriptor, for use without the lock.
  const Instant opened_ = Now();
  // OpenCalls takes mu_ while holding its own lock, so never call Enter or Leave under mu_.
  Mutex mu_;
  SocketCall call_ ABSL_GUARDED_BY(mu_);
  std::optional<Running> running_ ABSL_GUARDED_BY(mu_);
  // When CheckPulse first ran after the last event. kNever if it has not run since.
  Instant silent_since_ ABSL_GUARDED_BY(mu_) = kNever;
  size_t unsent_bytes_ ABSL_GUARDED_BY(mu_) = 0;  // The reply's unsent bytes when Settle last ran.
  uint32_t watched_ ABSL_GUARDED_BY(mu_) = 0;  // The armed epoll events, or 0 once they have fired.
  bool has_pinged_ ABSL_GUARDED_BY(mu_) = false;
  bool is_admitted_ ABSL_GUARDED_BY(mu_) = false;
  bool has_entered_ ABSL_GUARDED_BY(mu_) = false;
  bool is_replying_ ABSL_GUARDED_BY(mu_) = false;
  bool is_stopping_ ABSL_GUARDED_BY(mu_) = false;
  bool has_ended_ ABSL_GUARDED_BY(mu_) = false;
};

}  // namespace tensoryard
