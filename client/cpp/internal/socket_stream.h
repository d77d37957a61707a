// A Stream on a connection of its own, which bypasses gRPC's library (see wire/socket_call.h).
#pragma once

#include <atomic>
#include <memory>
#include <string>

#include "client/cpp/internal/stream.h"
#include "wire/grpc_channel.h"
#include "wire/unix_socket.h"

namespace tensoryard::client {

// The address at which gRPC reached a daemon, shared by the socket streams that connect to it.
struct Endpoint {
  SocketAddress address;
  int port = 0;  // 0 for a Unix socket.
  std::string authority;
  std::shared_ptr<const TlsContext> tls;  // Null without TLS.
  std::string server_name;
  // Whether any stream to this endpoint has had a reply, and whether any has failed.
  std::atomic<bool> has_answered = false;
  std::atomic<bool> has_failed = false;
};

// Connects to `endpoint` and returns a stream on a SocketCall, or null if connecting fails.
// `channel` supplies the token and the is_worth_waiting check, and must outlive the stream.
std::unique_ptr<Stream> OpenSocketStream(std::shared_ptr<Endpoint> endpoint,
                                         const GrpcChannel& channel, absl::Time deadline);

}  // namespace tensoryard::client
