// Fetches tensors from other TensorFlow tasks with their RecvTensor RPC.
#pragma once

#include <map>
#include <memory>
#include <string>

#include "server/rpc/remote_server.h"
#include "server/tf_ps/host.h"

namespace tensoryard::tf_ps {

// The Puller that uses the network, with one cached connection for each route. Clients supply the
// tasks' addresses, so it dials only those clients' own hosts and the addresses that the operator
// allows. Thread-safe. No pull may be in progress when it is destroyed.
class Dialer final : public Puller {
 public:
  struct Options {
    StringList allowed;  // From --allow-dial: each HOST:PORT or HOST:*.
    bool allows_loopback = false;
    int64_t max_message_bytes = 0;
    std::shared_ptr<grpc::ResourceQuota> quota;
  };

  explicit Dialer(Options options) : options_(std::move(options)) {}

  void Pull(const Route& route, int64_t step_id, const std::string& key,
            std::shared_ptr<const Cancellation> cancellation, Done done) override;
  void HangUpIdle();

 private:
  struct Connection {
    std::shared_ptr<const RemoteServer> peer;
    Instant last_use;
  };

  // Returns the address to dial for `route`, or PERMISSION_DENIED. May block on DNS.
  absl::StatusOr<std::string> Choose(const Route& route) const;
  absl::StatusOr<std::shared_ptr<const RemoteServer>> Connect(const Route& route);

  const Options options_;
  Mutex mu_;
  std::map<Route, Connection> connections_ ABSL_GUARDED_BY(mu_);
  ThreadPool resolver_{1};
};

}  // namespace tensoryard::tf_ps
