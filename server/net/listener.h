#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "server/native/backend.h"
#include "server/options.h"

namespace grpc {
class ResourceQuota;
class Server;
class ServerCredentials;
class Service;
}  // namespace grpc

namespace tensoryard {

class Acceptor;
class SocketStreams;

// A gRPC server on one address, within the limits of the options.
class Listener {
 public:
  struct Params {
    std::string address;
    std::string flag;                                      // That gave the address.
    std::shared_ptr<grpc::ServerCredentials> credentials;  // Null for none.
    std::vector<grpc::Service*> services;                  // They must outlive it.
    std::optional<Backend> native;  // For SocketStreams, which need it to have no credentials.
  };

  // One for all of a daemon's connections.
  static std::shared_ptr<grpc::ResourceQuota> MakeQuota(const Options& options);
  static absl::StatusOr<std::unique_ptr<Listener>> Start(const Options& options,
                                                         const Params& params,
                                                         const grpc::ResourceQuota& quota);
  // Gives calls a second to finish, cancels the rest, and waits for ops that are running.
  ~Listener();

  // For several times a second.
  void Sweep();

  // With the port that was really bound.
  const std::string& address() const { return address_; }

 private:
  Listener();

  std::shared_ptr<grpc::ServerCredentials> credentials_;
  std::unique_ptr<grpc::Server> server_;
  std::unique_ptr<SocketStreams> socket_streams_;  // May be null.
  std::unique_ptr<Acceptor> acceptor_;
  std::string address_;
};

}  // namespace tensoryard
