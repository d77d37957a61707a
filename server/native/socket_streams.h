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

// Serves the connections that our clients open for one ExecuteStream call each, with a thread for
// each core. One thread reads a request, runs it and writes the reply, where gRPC would hand it
// between two. gRPC can serve these connections too. Thread-safe.
class SocketStreams {
 public:
  // Requests that are still arriving may take `buffer_bytes`, and the connections as much again. A
  // client that answers no ping is dropped after `patience`.
  SocketStreams(const Backend& backend, int64_t buffer_bytes, std::chrono::milliseconds patience);
  // Cancels the calls, and waits for ops that are running.
  ~SocketStreams();

  // Takes `socket` if it starts such a call and there is room for one more.
  bool Adopt(int socket);
  // Pings and drops silent clients. For several times a second.
  void Sweep();
  void AwaitEnd(std::chrono::system_clock::time_point deadline);

 private:
  std::vector<std::shared_ptr<SocketExecute>> All();
  void Work();

  MemoryBudget buffers_;
  const SocketExecute::Params params_;
  const int closing_;  // An eventfd, which ends the threads.
  std::mutex mu_;
  std::condition_variable one_has_ended_;
  // By socket. An event may outlast its call, which costs the socket's next one an idle step.
  absl::flat_hash_map<int, std::shared_ptr<SocketExecute>> calls_;
  std::vector<std::jthread> threads_;
};

}  // namespace tensoryard
