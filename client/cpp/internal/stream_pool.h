// Reuses the streams on which ops are sent to one daemon.
#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "client/cpp/internal/socket_stream.h"

namespace tensoryard::client {

// Lends each calling thread a stream of its own. That saves setting up a call for each request, and
// lets a timeout simply destroy the stream. Thread-safe.
//
// A stream is either a call on the gRPC channel or a faster *socket stream*, which has its own
// connection. The pool starts with gRPC calls. After AllowSockets, it learns the daemon's
// *endpoint* from a gRPC call that was answered, and opens socket streams to it. It falls back to
// gRPC whenever it has no endpoint or cannot connect.
class StreamPool {
 public:
  // `channel` must outlive the pool and its streams.
  StreamPool(GrpcChannel& channel, std::string address)
      : channel_(channel), address_(std::move(address)) {}

  // Enables socket streams, if the address is a plain HOST:PORT or unix:PATH.
  // Call it only if the address always leads to the same daemon.
  void AllowSockets();

  // Returns an idle stream or a new one, never null. Opening a socket may block for up to a second.
  std::unique_ptr<Stream> Borrow(bool needs_grpc, absl::Time deadline);
  // Keeps `stream` for reuse. It must have received the reply to every request sent on it.
  void Return(std::unique_ptr<Stream> stream);

  // The number of idle streams that were found to have ended.
  int64_t lost_count() const { return lost_count_; }

 private:
  struct Idle {
    std::unique_ptr<Stream> stream;
    absl::Time since;
  };

  // These return null if no stream is available.
  std::unique_ptr<Stream> TakeIdle(std::vector<Idle>& streams);
  std::unique_ptr<Stream> OpenSocket(absl::Time deadline);
  // Returns the endpoint for gRPC's `peer`, or null if only gRPC can reach it. Requires mu_.
  std::shared_ptr<Endpoint> EndpointOf(const std::string& peer);
  // Forgets an endpoint that has failed or has been idle for long: the daemon may have moved, and
  // another may have its address. Requires mu_.
  void ForgetDoubtfulEndpoint(absl::Time now);

  GrpcChannel& channel_;
  const std::string address_;
  std::atomic<int64_t> lost_count_ = 0;
  std::mutex mu_;  // Guards the rest.
  std::vector<Idle> idle_calls_;
  std::vector<Idle> idle_sockets_;
  std::shared_ptr<Endpoint> endpoint_;     // Shared with each socket.
  std::shared_ptr<const TlsContext> tls_;  // Made with the first endpoint.
  absl::Time last_answer_;
  absl::Time sockets_from_ = absl::InfiniteFuture();
};

}  // namespace tensoryard::client
