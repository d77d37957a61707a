// The interfaces through which an RPC handler uses its call. They hide gRPC's types.
#pragma once

#include <chrono>
#include <functional>
#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "base/cancellation.h"
#include "google/protobuf/message.h"
#include "kernels/router.h"
#include "resources/access/access.h"

namespace grpc {
class ByteBuffer;
}

namespace tensoryard {

// A call with one request and one reply. Its handler must not block. The handler either returns the
// call's status, or returns `Later()` and arranges for End to be called exactly once, on any
// thread. The call and its messages stay valid until then.
class UnaryCall {
 public:
  virtual const AccessPtr& access() const = 0;
  virtual std::chrono::system_clock::time_point deadline() const = 0;
  // The caller's IP address, in brackets if it is IPv6.
  virtual std::string peer_host() const = 0;

  // The serialized messages. A method added with AddRaw parses request_bytes itself. Any handler
  // may fill reply_bytes, which is then sent in place of the typed reply.
  virtual grpc::ByteBuffer& request_bytes() = 0;
  virtual grpc::ByteBuffer& reply_bytes() = 0;
  virtual void AddTrailer(const std::string& name, const std::string& value) = 0;

  // Registers the call in OpenCalls, or returns RESOURCE_EXHAUSTED at their limit. `cancellation`
  // is cancelled if the client leaves. If `waits`, meaning that the call can wait for other
  // clients, it is also cancelled when the daemon stops.
  virtual absl::Status Open(std::shared_ptr<Cancellation> cancellation, bool waits) = 0;

  // For a cluster: holds `permit` until End, which checks it. Cancelling `recall` cancels the call
  // once it is open.
  virtual void RunUnder(std::unique_ptr<Router::Permit> permit,
                        std::shared_ptr<Cancellation> recall) = 0;

  virtual absl::Status Later() = 0;
  virtual void End(const absl::Status& status) = 0;

 protected:
  ~UnaryCall() = default;
};

// A callback that ends `call` with its status.
inline std::function<void(absl::Status)> Ending(UnaryCall& call) {
  return std::bind_front(&UnaryCall::End, &call);
}

// A call whose handler has a thread of its own and may block. If a write or a timed read takes
// longer than --client-timeout, the call is cancelled.
class BlockingCall {
 public:
  virtual const Access& access() const = 0;
  // Returns CANCELLED once the client has gone.
  virtual absl::Status CheckWanted() const = 0;

  // Blocks for the next message. Returns false if the client has no more.
  virtual absl::StatusOr<bool> Read(google::protobuf::Message& message, bool is_timed) = 0;
  // Blocks until gRPC has taken the message. Always timed.
  virtual absl::Status Write(const google::protobuf::Message& message) = 0;
  // Makes Read and Write fail. Any thread may call this. Another thread may also Read while the
  // handler's thread is in Write.
  virtual void Cancel() = 0;

 protected:
  ~BlockingCall() = default;
};

}  // namespace tensoryard
