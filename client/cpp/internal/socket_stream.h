// Private to the library.
#pragma once

#include <atomic>
#include <memory>
#include <string>

#include "client/cpp/internal/stream.h"
#include "wire/grpc_channel.h"

namespace tensoryard::client {

// Where gRPC has found a daemon.
struct Endpoint {
  std::string host;  // Numeric, as the port is.
  std::string port;
  std::string authority;
  // By any stream to it.
  std::atomic<bool> has_answered = false;
  std::atomic<bool> has_failed = false;
};

// A stream on a SocketCall, or null. `channel` gives it the token and the patience, and must
// outlive it.
std::unique_ptr<Stream> OpenSocketStream(std::shared_ptr<Endpoint> endpoint,
                                         const GrpcChannel& channel, absl::Time deadline);

}  // namespace tensoryard::client
