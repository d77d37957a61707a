// What the handler of an RPC sees of its call.
#pragma once

#include <chrono>
#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "base/cancellation.h"
#include "google/protobuf/message.h"
#include "resources/access/access.h"

namespace grpc {
class ByteBuffer;
}

namespace tensoryard {

// One request and its reply. A handler returns the outcome, or else `Later()` and sees to it that
// End is called once, on any thread. The call and its messages last until then.
class UnaryCall {
 public:
  virtual const AccessPtr& access() const = 0;
  virtual std::chrono::system_clock::time_point deadline() const = 0;
  // As PeerHost gives it.
  virtual std::string peer_host() const = 0;

  // For a method without message types. A reply left here goes in place of the typed one.
  virtual grpc::ByteBuffer& request_bytes() = 0;
  virtual grpc::ByteBuffer& reply_bytes() = 0;
  virtual void AddTrailer(const std::string& name, const std::string& value) = 0;

  // Counts it among the open calls, which may refuse it. `cancellation` hears if the client leaves
  // and, for a call that `waits` for others, if the daemon stops.
  virtual absl::Status Open(std::shared_ptr<Cancellation> cancellation, bool waits) = 0;

  virtual absl::Status Later() = 0;
  virtual void End(const absl::Status& status) = 0;

 protected:
  ~UnaryCall() = default;
};

// A call that has a thread of its own. A client that holds a timed step up for too long is dropped.
class BlockingCall {
 public:
  virtual const Access& access() const = 0;
  // CANCELLED once the client has gone.
  virtual absl::Status CheckWanted() const = 0;

  // False if the client has sent its last message.
  virtual absl::StatusOr<bool> Read(google::protobuf::Message& message, bool is_timed) = 0;
  // Timed.
  virtual absl::Status Write(const google::protobuf::Message& message) = 0;
  // Makes both fail. Another thread may call this, and one may read while the call's own writes.
  virtual void Cancel() = 0;

 protected:
  ~BlockingCall() = default;
};

}  // namespace tensoryard
