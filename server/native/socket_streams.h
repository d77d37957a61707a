#pragma once

#include <algorithm>
#include <chrono>
#include <condition_variable>
#include <list>
#include <mutex>
#include <thread>

#include "server/native/backend.h"

namespace tensoryard {

// Serves ExecuteStream on the connections that our clients open for one call each, which are
// SocketCalls. Each has a thread that reads a request, runs it and writes the reply, where gRPC
// would hand it between two. gRPC can serve them too, and is what says why a call fails: these
// just close, and the client asks again there.
class SocketStreams {
 public:
  // Requests that are still arriving may take `buffer_bytes`. A client that answers no ping is
  // dropped after `patience`.
  SocketStreams(const Backend& backend, int64_t buffer_bytes, std::chrono::milliseconds patience);
  // Cancels the calls, and waits for ops that are running.
  ~SocketStreams();

  // Takes `socket` if it starts such a call and there is room for one more.
  bool Adopt(int socket);
  void AwaitEnd(std::chrono::system_clock::time_point deadline);

 private:
  class Connection;

  // One for each core. GCC 12's std::counting_semaphore can lose a wake-up.
  class Turns {
   public:
    void lock();
    void unlock();

   private:
    std::mutex mu_;
    std::condition_variable one_is_free_;
    unsigned free_ = std::max(2U, std::thread::hardware_concurrency());
  };

  const Backend backend_;
  MemoryBudget buffers_;
  Turns parsers_;  // A parsed request can take a hundred times its bytes, which nothing counts.
  const std::chrono::milliseconds patience_;
  std::mutex mu_;
  std::condition_variable one_has_ended_;
  std::list<Connection> connections_;
};

}  // namespace tensoryard
