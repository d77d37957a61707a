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

// Another gRPC server, without TLS. It connects on the first call. Thread-safe.
class RemoteServer {
 public:
  // `address` is HOST:PORT. Neither a proxy nor a name server's records send calls anywhere else.
  RemoteServer(std::string address, int64_t max_reply_bytes,
               const grpc::ResourceQuota* quota = nullptr);

  // Calls `done` once, on one of gRPC's threads, with a reply that lasts until it returns. This
  // object need not live that long. `cancellation` may be null.
  void Call(const std::string& path, const google::protobuf::Message& request, Instant deadline,
            const Cancellation* cancellation,
            Callback<absl::StatusOr<grpc::ByteBuffer*>> done) const;

 private:
  std::string address_;
  std::shared_ptr<grpc::Channel> channel_;
};

}  // namespace tensoryard
