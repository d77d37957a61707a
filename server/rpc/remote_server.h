// Outgoing unary gRPC calls, to TensorFlow's tasks and dispatchers.
#pragma once

#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "base/cancellation.h"
#include "google/protobuf/message.h"
#include "resources/commit/effect.h"

namespace grpc {
class ByteBuffer;
class Channel;
class ResourceQuota;
}  // namespace grpc

namespace tensoryard {

// A client of one gRPC server, without TLS. It connects on the first call. Thread-safe.
class RemoteServer {
 public:
  // `address` is HOST:PORT. HTTP proxies and DNS service configs are ignored, so that calls go only
  // to that address.
  RemoteServer(std::string address, int64_t max_reply_bytes,
               const grpc::ResourceQuota* quota = nullptr);

  // Starts a call, and runs `done` once on a gRPC thread. The reply is valid until `done` returns.
  // An unreachable server gives FAILED_PRECONDITION. This object may be destroyed before `done`
  // runs. `cancellation` may be null.
  void Call(const std::string& path, const google::protobuf::Message& request, Instant deadline,
            const Cancellation* cancellation,
            Callback<absl::StatusOr<grpc::ByteBuffer*>> done) const;

 private:
  std::string address_;
  std::shared_ptr<grpc::Channel> channel_;
};

}  // namespace tensoryard
