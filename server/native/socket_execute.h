#pragma once

#include <chrono>
#include <memory>
#include <optional>

#include "server/native/execute_request.h"
#include "wire/socket_call.h"

namespace tensoryard {

// The daemon's end of an ExecuteStream call that is a SocketCall. If the call fails it just closes,
// and the client asks again through gRPC, which says why. Thread-safe.
class SocketExecute final : public OpenCalls::Call {
 public:
  struct Params {
    Backend backend;
    MemoryBudget& buffers;  // For requests that are arriving.
    std::chrono::milliseconds patience;
    int epoll;
  };

  // `terms` must outlive it. Their epoll must have `socket`, as a one-shot event of that number.
  SocketExecute(const Params& params, int socket);
  ~SocketExecute() override;

  // For each of the socket's events. False once it has ended and has no request running.
  bool Step();
  void CheckPulse();

  void Stop() override;
  void Drop() override;
  std::string client_host() const override;

 private:
  struct Running {
    std::shared_ptr<Cancellation> cancellation;  // Null while it is being parsed.
    bool waits = false;
  };

  absl::StatusOr<Tensor> MakeRoom(int64_t bytes) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  void Run(Tensor bytes, const absl::StatusOr<AccessPtr>& access);
  absl::Status Start(Tensor bytes, const absl::StatusOr<AccessPtr>& access);
  void Finish(const ExecuteRequest::Reply& reply);
  // These draw the consequences of the state, the first with the outcome of what has changed it.
  void Settle(const absl::Status& status) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  void Watch() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);

  const Params& params_;
  const int socket_;  // That of call_, for use without the lock.
  const Instant opened_ = Now();
  Mutex mu_;  // OpenCalls takes it under its own lock, so that is never called under this.
  SocketCall call_ ABSL_GUARDED_BY(mu_);
  std::optional<Running> running_ ABSL_GUARDED_BY(mu_);
  Instant silent_since_ ABSL_GUARDED_BY(mu_) = kNever;  // As CheckPulse has seen it.
  size_t unsent_bytes_ ABSL_GUARDED_BY(mu_) = 0;        // Of the reply, when Settle last looked.
  uint32_t watched_ ABSL_GUARDED_BY(mu_) = 0;           // Since the last event.
  bool has_pinged_ ABSL_GUARDED_BY(mu_) = false;
  bool is_admitted_ ABSL_GUARDED_BY(mu_) = false;
  bool has_entered_ ABSL_GUARDED_BY(mu_) = false;
  bool is_replying_ ABSL_GUARDED_BY(mu_) = false;
  bool is_stopping_ ABSL_GUARDED_BY(mu_) = false;
  bool has_ended_ ABSL_GUARDED_BY(mu_) = false;
};

}  // namespace tensoryard
