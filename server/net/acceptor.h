#pragma once

#include <sys/socket.h>

#include <chrono>
#include <functional>
#include <memory>
#include <string>
#include <thread>
#include <vector>

namespace tensoryard {

// The listening sockets of one address.
class Acceptor {
 public:
  // Null if it cannot be had. The kernel ends a connection that takes no bytes for `patience`.
  static std::unique_ptr<Acceptor> Bind(const std::string& address,
                                        std::chrono::milliseconds patience);
  ~Acceptor();

  // Passes each connection to `take`, which owns it, on a thread of its own. It does not block, and
  // its first bytes have come unless the client has been silent for a second.
  void Start(std::function<void(int socket)> take);

  int port() const { return port_; }

 private:
  Acceptor() = default;

  // Gives an errno, or 0.
  int Listen(sockaddr_storage address, std::chrono::milliseconds patience);
  void Accept(const std::stop_token& stop, const std::function<void(int)>& take) const;

  std::vector<int> sockets_;
  int port_ = 0;
  std::jthread thread_;
};

}  // namespace tensoryard
