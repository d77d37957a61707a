// The client's way to one daemon. Private to the library.
#pragma once

#include <atomic>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "absl/time/clock.h"
#include "absl/types/span.h"
#include "client/cpp/internal/stream_pool.h"
#include "client/cpp/options.h"
#include "tensoryard/v1/service.pb.h"
#include "wire/grpc_call.h"

namespace tensoryard::client {

inline std::string MethodPath(const std::string& method) {
  return "/tensoryard.v1.Tensoryard/" + method;
}

grpc::ByteBuffer Serialize(const google::protobuf::Message& message);
absl::Status Parse(grpc::ByteBuffer& bytes, google::protobuf::Message& message);
// Sends a call's only request, and reads its reply.
absl::Status Ask(GrpcCall& call, const google::protobuf::Message& request,
                 google::protobuf::Message& response, absl::Time deadline);

// At least one.
std::vector<std::string> SplitAddresses(const std::string& text);

class DaemonConnection;
using LinkPtr = std::shared_ptr<DaemonConnection>;

// Thread-safe.
class DaemonConnection {
 public:
  static absl::StatusOr<LinkPtr> Open(const std::string& address, const Credentials& credentials);
  // The first of the daemons to answer, and what it has said.
  static absl::StatusOr<std::pair<LinkPtr, v1::GetServerInfoResponse>> Greet(
      absl::Span<const std::string> addresses, const ClientOptions& options);

  const std::string& address() const { return address_; }
  GrpcChannel& channel() { return *channel_; }
  StreamPool& streams() { return streams_; }

  // A link to take the place of `link`, if that is over a second old and cannot connect. Otherwise
  // `link` itself. gRPC looks up a name that has failed to resolve ever more rarely, in the end
  // every two minutes, and only a new channel starts afresh.
  static LinkPtr RenewIfUnconnected(const LinkPtr& link);

  // Waits for a connection too, but is UNAVAILABLE after a second if connecting has failed.
  absl::StatusOr<v1::GetServerInfoResponse> AskForInfo(absl::Time deadline);
  // As its last answer to that had it.
  int64_t max_message_bytes() const { return max_message_bytes_; }
  absl::StatusOr<v1::ClusterInfo> AskForCluster(absl::Time deadline);

  // Set once a Roster has given up on the daemon.
  std::atomic<bool> is_dropped = false;

 private:
  DaemonConnection(std::string address, Credentials credentials,
                   std::unique_ptr<GrpcChannel> channel)
      : address_(std::move(address)),
        credentials_(std::move(credentials)),
        channel_(std::move(channel)) {}

  bool HasFailedToConnect() const;

  const std::string address_;
  const Credentials credentials_;
  const absl::Time opened_ = absl::Now();
  const std::unique_ptr<GrpcChannel> channel_;
  std::atomic<int64_t> max_message_bytes_ = 0;
  StreamPool streams_{*channel_, address_};
};

}  // namespace tensoryard::client
