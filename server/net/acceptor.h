// Accepts connections.
#pragma once

#include <sys/socket.h>

#include <chrono>
#include <functional>
#include <memory>
#include <string>
#include <thread>
#include <vector>

namespace tensoryard {

// The listening sockets of one address, and a thread that accepts on them. For HOST:PORT, there is
// one for each IP address of the host. The daemon accepts connections itself so that it can look at
// their first bytes and choose between SocketStreams and gRPC. Accepting pauses while descriptors
// are scarce.
class Acceptor {
 public:
  // Returns null if `address` cannot be bound. The kernel closes a connection whose peer accepts no
  // sent bytes for `patience`.
  static std::unique_ptr<Acceptor> Bind(const std::string& address,
                                        std::chrono::milliseconds patience);
  ~Acceptor();

  // Also listens at `path`, as SocketAddress::OfPath reads it. Returns false if it cannot. Call it
  // before Start.
  bool AddUnixSocket(const std::string& path);

  // Starts the thread, which calls `take` with each new connection. `take` owns the socket. The
  // socket is non-blocking, and its first bytes have arrived unless the client was silent for a
  // second.
  void Start(std::function<void(int socket)> take);

  int port() const { return port_; }  // 0 for unix:PATH.

 private:
  Acceptor() = default;

  // Adds a listening socket. Returns 0, or an errno.
  int Listen(sockaddr_storage address, std::chrono::milliseconds patience);
  void Accept(const std::stop_token& stop, const std::function<void(int)>& take) const;

  std::vector<int> sockets_;
  int port_ = 0;
  std::string file_;  // The Unix socket's file, if there is one to remove at the end.
  std::jthread thread_;
};

}  // namespace tensoryard
