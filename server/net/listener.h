// Serves gRPC services on one address.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "server/access/tls.h"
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
class AreaBudget;
class AreaDoor;
class SocketStreams;

// A gRPC server on one address, with the message, memory and timeout limits of the Options. Its
// Acceptor offers each new connection to SocketStreams, if the listener has them, and gives the
// rest to the gRPC library. It serves from Start until it is destroyed.
class Listener {
 public:
  struct Params {
    std::string address;
    std::string flag;                        // The flag that set `address`, for error messages.
    const Watched<TlsFiles>* tls = nullptr;  // Null for no TLS. Must outlive the listener.
    std::vector<grpc::Service*> services;    // The services must outlive the listener.
    // If set, SocketStreams serves the native clients' own connections.
    std::optional<Backend> native;
    // If set, native clients on this host are offered shared memory. Ignored with `tls`, since a
    // client that asks for encryption gets it.
    AreaBudget* areas = nullptr;
  };

  // Returns the memory and thread quota that all of a daemon's gRPC connections share.
  static std::shared_ptr<grpc::ResourceQuota> MakeQuota(const Options& options);
  static absl::StatusOr<std::unique_ptr<Listener>> Start(const Options& options,
                                                         const Params& params,
                                                         const grpc::ResourceQuota& quota);
  // Gives calls a second to finish, cancels the rest, and waits for ops that are running.
  ~Listener();

  // Pings silent SocketStreams clients, and drops dead ones. Call several times a second.
  void Sweep();

  // The address with the port that was actually bound.
  const std::string& address() const { return address_; }

 private:
  Listener();

  void OpenAreaDoor(AreaBudget& budget);

  std::shared_ptr<grpc::ServerCredentials> credentials_;
  std::unique_ptr<grpc::Server> server_;
  std::unique_ptr<AreaDoor> area_door_;            // May be null.
  std::unique_ptr<SocketStreams> socket_streams_;  // May be null.
  std::unique_ptr<Acceptor> acceptor_;
  std::string address_;
};

}  // namespace tensoryard
