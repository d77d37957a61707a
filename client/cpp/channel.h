#pragma once

#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "client/cpp/options.h"
#include "grpcpp/channel.h"
#include "grpcpp/generic/generic_stub.h"

namespace tensoryard::client {

// A gRPC channel to one daemon, and what each call on it shows.
struct Channel {
  static absl::StatusOr<std::unique_ptr<Channel>> Open(const std::string& address,
                                                       const Credentials& credentials);

  std::shared_ptr<grpc::Channel> link;
  grpc::GenericStub stub{link};
  bool uses_tls = false;
  std::string authorization;  // Empty for none.
};

}  // namespace tensoryard::client
