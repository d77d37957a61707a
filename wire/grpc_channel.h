// Opens gRPC channels for clients and for daemons that call other servers.
#pragma once

#include <functional>
#include <memory>
#include <string>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "base/cancellation.h"
#include "grpcpp/channel.h"
#include "grpcpp/generic/generic_stub.h"
#include "wire/tls_session.h"

namespace tensoryard {

// A gRPC channel to one server, and the token that each call on it sends. Thread-safe once its
// members are set.
struct GrpcChannel {
  // Who is calling. A daemon's channel notices a dead server sooner, and ignores HTTP proxies.
  enum class Use { kClient, kDaemon };
  // The fields have the same meanings as in client::Credentials.
  struct Security {
    std::string token;
    bool tls = false;
    std::string ca_cert;
    std::string client_cert;
    std::string client_key;
    std::string server_name;
  };
  // Receives a call's status and its reply. `reply` is valid only until the callback returns.
  using OnReply = std::function<void(const grpc::Status&, grpc::ByteBuffer& reply)>;

  static absl::StatusOr<std::unique_ptr<GrpcChannel>> Open(const std::string& address,
                                                           const Security& security,
                                                           Use use = Use::kClient);

  // Calls `wait(until)` repeatedly until it returns true. DEADLINE_EXCEEDED if `deadline` passes
  // first, and UNAVAILABLE if is_worth_waiting returns false.
  absl::Status AwaitWhileAlive(absl::Time deadline, absl::FunctionRef<bool(absl::Time)> wait) const;

  // Starts a unary call, and calls `done` once, on one of gRPC's threads. The call ends early if
  // `cancellation`, which may be null, is cancelled, or if the returned function is called. The
  // call may outlive this object.
  std::function<void()> StartCall(const std::string& path, grpc::ByteBuffer request,
                                  Instant deadline, const Cancellation* cancellation,
                                  OnReply done) const;

  std::shared_ptr<grpc::Channel> channel;
  grpc::GenericStub stub{channel};
  bool uses_tls = false;
  // What a SocketCall needs in order to use TLS as this channel does.
  TlsContext::Pem pem;
  std::string server_name;    // Empty for the address's host.
  std::string authorization;  // Empty for none.
  // If set, AwaitWhileAlive calls this after each second of waiting, and gives up if it returns
  // false.
  std::function<bool()> is_worth_waiting;
};

}  // namespace tensoryard
