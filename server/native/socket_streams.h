// A faster transport for ExecuteStream, which bypasses the gRPC library.
#pragma once

#include <chrono>
#include <condition_variable>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "server/native/socket_execute.h"

namespace tensoryard {

// Serves the connections that tensoryard's clients open for a single ExecuteStream call, each as a
// SocketExecute. There is one epoll thread for each core. A single thread reads a short request,
// runs it and writes the reply, whereas gRPC would hand it between two threads. The protocol is
// plain gRPC, so the gRPC library serves any connection that Adopt declines. Thread-safe.
class SocketStreams {
 public:
  // Requests that are still arriving may use `buffer_bytes` in all. The number of connections is
  // limited to one for each 64 KiB of `buffer_bytes`. A client that is silent and answers no ping
  // is dropped after `patience`. `areas` may be null, and must otherwise outlive this object.
  SocketStreams(const Backend& backend, int64_t buffer_bytes, std::chrono::milliseconds patience,
                const AreaDoor* areas);
  // Cancels the calls, and waits for ops that are running.
  ~SocketStreams();

  // Takes ownership of `socket` and returns true if its first bytes announce such a call and the
  // connection limit allows it. With `tls`, only a call in TLS will do.
  bool Adopt(int socket, const TlsContext* tls);
  // Pings silent clients, and drops dead ones. Call several times a second.
  void Sweep();
  // Blocks until all connections have ended, or until `deadline`.
  void AwaitEnd(std::chrono::system_clock::time_point deadline);

 private:
  std::vector<std::shared_ptr<SocketExecute>> All();
  void Work();

  MemoryBudget buffers_;
  const SocketExecute::Params params_;
  const int closing_;  // An eventfd that tells the threads to exit.
  std::mutex mu_;
  std::condition_variable one_has_ended_;
  // Keyed by descriptor. A stale event may reach a new call that reuses the descriptor, which only
  // costs that call a Step with nothing to do.
  absl::flat_hash_map<int, std::shared_ptr<SocketExecute>> calls_;
  std::vector<std::jthread> threads_;
};

}  // namespace tensoryard
