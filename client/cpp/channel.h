#pragma once

#include <functional>
#include <memory>
#include <string>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "client/cpp/options.h"
#include "grpcpp/channel.h"
#include "grpcpp/generic/generic_stub.h"

namespace tensoryard::client {

// A gRPC channel to one daemon, and what each call on it shows.
struct Channel {
  enum class Use { kClient, kDaemon };

  static absl::StatusOr<std::unique_ptr<Channel>> Open(const std::string& address,
                                                       const Credentials& credentials,
                                                       Use use = Use::kClient);

  // Calls `wait` with ever later times until it gives true, the deadline has passed, or the daemon
  // is no longer worth waiting for.
  absl::Status AwaitWhileAlive(absl::Time deadline, absl::FunctionRef<bool(absl::Time)> wait) const;

  std::shared_ptr<grpc::Channel> link;
  grpc::GenericStub stub{link};
  bool uses_tls = false;
  std::string authorization;  // Empty for none.
  // If set, a call that has waited for a second asks this, and is UNAVAILABLE if it says no.
  std::function<bool()> is_worth_waiting;
};

}  // namespace tensoryard::client
