#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "client/cpp/internal/socket_stream.h"

namespace tensoryard::client {

// Lends each calling thread a stream of its own, which saves the set-up of a call for each request
// and lets a timeout simply end the stream. Thread-safe, and private to the library.
class StreamPool {
 public:
  // `channel` must outlive it and its streams.
  StreamPool(GrpcChannel& channel, std::string address)
      : channel_(channel), address_(std::move(address)) {}

  // Has streams use connections of their own, to wherever a call through gRPC has got its answer.
  // Only for an address that leads to one daemon.
  void AllowSockets();

  std::unique_ptr<Stream> Borrow(bool needs_grpc, absl::Time deadline);
  // For a stream that has answered all that it was sent.
  void Return(std::unique_ptr<Stream> stream);

  // Of the idle streams that were found to have ended.
  int64_t lost_count() const { return lost_count_; }

 private:
  struct Idle {
    std::unique_ptr<Stream> stream;
    absl::Time since;
  };

  // These give null if they have none.
  std::unique_ptr<Stream> TakeIdle(std::vector<Idle>& streams);
  std::unique_ptr<Stream> OpenSocket(absl::Time deadline);
  // The daemon may have moved, and another may have its place. Needs mu_.
  void ForgetDoubtfulEndpoint(absl::Time now);

  GrpcChannel& channel_;
  const std::string address_;
  std::atomic<int64_t> lost_count_ = 0;
  std::mutex mu_;  // Guards the rest.
  std::vector<Idle> idle_calls_;
  std::vector<Idle> idle_sockets_;
  std::shared_ptr<Endpoint> endpoint_;  // Shared with each socket.
  absl::Time last_answer_;
  absl::Time sockets_from_ = absl::InfiniteFuture();
};

}  // namespace tensoryard::client
