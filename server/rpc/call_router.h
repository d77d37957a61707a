#pragma once

#include <memory>
#include <string>

#include "google/protobuf/message.h"
#include "kernels/router.h"

namespace grpc {
class ByteBuffer;
}

namespace tensoryard {

// For a door whose calls are not ops: takes each to the daemon that serves its slot. Thread-safe.
class CallRouter {
 public:
  // The package in which the daemons of a cluster serve such a door for each other.
  static constexpr char kPackage[] = "tensoryard.cluster";

  virtual ~CallRouter() = default;

  // UNAVAILABLE unless this daemon serves it now. `wait` is as in Router::Admit.
  virtual absl::StatusOr<std::unique_ptr<Router::Permit>> Enter(
      int slot, std::shared_ptr<Cancellation> wait) = 0;
  // `method` is SERVICE/METHOD within that package. The references must last until `done`.
  virtual void Forward(int slot, const std::string& method,
                       const google::protobuf::Message& request,
                       std::shared_ptr<const Cancellation> cancellation, grpc::ByteBuffer& reply,
                       Callback<absl::Status> done) = 0;
};

}  // namespace tensoryard
