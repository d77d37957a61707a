// The interface over the client's two transports for ops: gRPC's library and SocketCall.
#pragma once

#include <memory>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "grpcpp/support/byte_buffer.h"
#include "wire/conversion.h"

namespace tensoryard::client {

// An ExecuteStream call on which requests and replies alternate. Send and Receive block. Use it
// from one thread at a time. After a failure it is of no further use, and destroying it cancels the
// call.
class Stream {
 public:
  virtual ~Stream() = default;

  virtual absl::Status Send(const grpc::ByteBuffer& request, absl::Time deadline) = 0;
  virtual absl::StatusOr<Attachments> Receive(absl::Time deadline, v1::ExecuteResponse& reply) = 0;
  // Returns false once the daemon is seen to have ended the call. Call it only between exchanges.
  virtual bool IsOpen() = 0;
  // Returns a stream with shared memory to take this one's place, if the daemon has offered one and
  // it opens by `deadline`, or else null. Call it only between exchanges.
  virtual std::unique_ptr<Stream> TakeUpOffer(absl::Time /*deadline*/) { return nullptr; }
};

}  // namespace tensoryard::client
