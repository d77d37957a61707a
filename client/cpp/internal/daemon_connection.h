// The client's connection to one daemon, and helpers for unary calls.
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

// Splits a comma-separated list of addresses. The result is never empty.
std::vector<std::string> SplitAddresses(const std::string& text);

class DaemonConnection;
using DaemonPtr = std::shared_ptr<DaemonConnection>;

// The gRPC channel to one daemon, and the pool of streams on which ops are sent to it. Retrying a
// request is left to Connection. Thread-safe.
class DaemonConnection {
 public:
  static absl::StatusOr<DaemonPtr> Open(const std::string& address, const Credentials& credentials);
  // Tries `addresses` in turn until a daemon answers, and returns its connection and server info.
  // UNAVAILABLE after `options.connect_timeout`, and UNAUTHENTICATED if the token is refused.
  static absl::StatusOr<std::pair<DaemonPtr, v1::GetServerInfoResponse>> Greet(
      absl::Span<const std::string> addresses, const ClientOptions& options);

  const std::string& address() const { return address_; }
  GrpcChannel& channel() { return *channel_; }
  StreamPool& streams() { return streams_; }

  // Returns a new connection to the same address if `daemon` is over a second old and has failed to
  // connect, and otherwise `daemon` itself. gRPC retries a name that fails to resolve ever more
  // rarely, in the end every two minutes, and only a new channel resets that back-off.
  static DaemonPtr RenewIfUnconnected(const DaemonPtr& daemon);

  // Calls GetServerInfo, waiting for the channel to connect. UNAVAILABLE after a second if
  // connecting has failed.
  absl::StatusOr<v1::GetServerInfoResponse> AskForInfo(absl::Time deadline);
  // The daemon's message limit, as of the last successful AskForInfo. 0 before that.
  int64_t max_message_bytes() const { return max_message_bytes_; }
  absl::StatusOr<v1::ClusterInfo> AskForCluster(absl::Time deadline);
  absl::StatusOr<v1::ListOpsResponse> AskForOps(absl::Time deadline);

  // Set once the ClusterMap or the ShardRouter has given up on the daemon.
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
