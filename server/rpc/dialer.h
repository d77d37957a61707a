// Calls the TensorFlow servers whose addresses clients supply.
#pragma once

#include <map>
#include <memory>
#include <string>

#include "base/thread_pool.h"
#include "server/rpc/remote_server.h"
#include "tensor/value.h"

namespace tensoryard {

// Makes outgoing calls, with one cached connection for each route. Clients supply the addresses, so
// it dials only those clients' own hosts and the addresses that the operator allows. Thread-safe.
// No call may be in progress when it is destroyed.
class Dialer {
 public:
  struct Options {
    StringList allowed;  // From --allow-dial: each HOST:PORT or HOST:*.
    bool allows_loopback = false;
    int64_t max_message_bytes = 0;
    std::shared_ptr<grpc::ResourceQuota> quota;
  };

  // An address, and the client hosts that decide whether it may be dialled.
  struct Route {
    std::string address;  // As the client wrote it.
    std::string creator;  // The host that sent the address.
    std::string caller;   // The host whose call makes it necessary to dial.

    auto operator<=>(const Route&) const = default;  // NOLINT(modernize-use-nullptr)
  };

  explicit Dialer(Options options) : options_(std::move(options)) {}

  // Gives PERMISSION_DENIED unless `route` may be dialled. Sends nothing.
  void Check(const Route& route, Callback<absl::Status> done);
  // As RemoteServer::Call.
  void Call(const Route& route, const std::string& path,
            std::shared_ptr<const google::protobuf::Message> request, Instant deadline,
            std::shared_ptr<const Cancellation> cancellation,
            Callback<absl::StatusOr<grpc::ByteBuffer*>> done);
  void HangUpIdle();

 private:
  using Peer = absl::StatusOr<std::shared_ptr<const RemoteServer>>;

  struct Connection {
    std::shared_ptr<const RemoteServer> peer;
    Instant last_use;
  };

  // Returns the address to dial for `route`, or PERMISSION_DENIED. May block on DNS.
  absl::StatusOr<std::string> Choose(const Route& route) const;
  Peer Connect(const Route& route);
  void FindOrConnect(const Route& route, Callback<Peer> done);

  const Options options_;
  Mutex mu_;
  std::map<Route, Connection> connections_ ABSL_GUARDED_BY(mu_);
  ThreadPool resolver_{1};
};

}  // namespace tensoryard
