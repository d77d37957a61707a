// One connection of SocketStreams.
#pragma once

#include <chrono>
#include <memory>
#include <optional>

#include "server/native/area_door.h"
#include "server/native/execute_request.h"
#include "server/net/address.h"
#include "wire/shared_memory/spinner.h"
#include "wire/socket_call.h"

namespace tensoryard {

// The daemon's end of an ExecuteStream call that runs over a SocketCall instead of the gRPC
// library. Requests and replies take turns, so at most one request runs at a time. An op's failure
// is an ordinary reply. If the call itself fails, as with a bad token, the connection just closes;
// the client then retries through gRPC, which reports the reason.
//
// A connection may have an area of shared memory. A request from there is answered there if its
// reply fits. The thread that has run it may then *watch* the area for the next one.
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
    const AreaDoor* areas = nullptr;  // Null if the daemon offers no shared memory.
    // The threads that are in Step. One may watch an area only while at most half of the machine's
    // cores are taken in this way, since each client needs a core too.
    mutable std::atomic<int> busy_threads = 0;
  };

  // Takes ownership of `socket`, which must be registered in `params.epoll` as a one-shot event
  // with the descriptor as its data. `params` must outlive this object. `tls` and `area` may be
  // null.
  SocketExecute(const Params& params, int socket, std::unique_ptr<TlsSession> tls,
                std::unique_ptr<DaemonArea> area);
  ~SocketExecute() override;

  // Handles one epoll event: reads or writes, and starts a request that has fully arrived. Returns
  // false once the connection has ended and no request is running, so that it can be destroyed.
  bool Step();
  // Pings a client that has been silent for half of `patience`, and drops it after all of it. Also
  // drops a new connection that sends no request within a few seconds, and shrinks an idle area.
  void CheckPulse();

  void Stop() override;
  void Drop() override;
  std::string client_address() const override;

 private:
  struct Running {
    std::shared_ptr<Cancellation> cancellation;  // Null while the request is being parsed.
    bool waits = false;
    bool is_from_area = false;
  };
  // A request that has arrived, and is not parsed yet.
  struct Arrival {
    absl::Span<const uint8_t> bytes;
    std::optional<Tensor> owner;  // Holds `bytes`, unless they are in the area.
    absl::StatusOr<AccessPtr> access = AccessPtr();
  };

  absl::StatusOr<Tensor> MakeRoom(int64_t bytes) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  void EnterOpenCalls();
  std::optional<Arrival> TakeArrival() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  // Runs the request that has arrived, if any, and those that follow while this thread watches.
  void Serve();
  bool HasCoreToSpare() const;
  void Run(Arrival arrival);
  absl::Status Start(Arrival arrival);
  void Finish(const ExecuteRequest::Reply& reply);
  absl::Status SendReply(const grpc::ByteBuffer& reply, bool may_use_area)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  // Settle ends the connection if `status` is an error, the client has closed it, or shutdown has
  // drained it, and cancels a request that is no longer wanted. Arm re-arms epoll.
  void Settle(const absl::Status& status) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  void Arm() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);

  const Params& params_;
  const int socket_;  // A copy of call_'s descriptor, for use without the lock.
  const std::string peer_ = DescribePeer(socket_);
  const Instant opened_ = Now();
  const std::unique_ptr<DaemonArea> area_;  // May be null. Its turns are taken under mu_.
  Spinner spinner_;                         // For the thread that watches, or else under mu_.
  // OpenCalls takes mu_ while holding its own lock, so never call Enter or Leave under mu_.
  Mutex mu_;
  SocketCall call_ ABSL_GUARDED_BY(mu_);
  std::optional<Running> running_ ABSL_GUARDED_BY(mu_);
  // When CheckPulse first ran after the last event. kNever if it has not run since.
  Instant silent_since_ ABSL_GUARDED_BY(mu_) = kNever;
  size_t unsent_bytes_ ABSL_GUARDED_BY(mu_) = 0;  // The reply's unsent bytes when Settle last ran.
  uint32_t armed_ ABSL_GUARDED_BY(mu_) = 0;  // The armed epoll events, or 0 once they have fired.
  Instant next_shrink_ ABSL_GUARDED_BY(mu_) = opened_;
  bool is_watched_ ABSL_GUARDED_BY(mu_) = false;
  bool has_pinged_ ABSL_GUARDED_BY(mu_) = false;
  bool is_admitted_ ABSL_GUARDED_BY(mu_) = false;
  bool has_entered_ ABSL_GUARDED_BY(mu_) = false;
  bool is_replying_ ABSL_GUARDED_BY(mu_) = false;
  bool is_stopping_ ABSL_GUARDED_BY(mu_) = false;
  bool has_ended_ ABSL_GUARDED_BY(mu_) = false;
};

}  // namespace tensoryard
