// The interface through which a cluster routes RPCs that are not ops, such as tf.data's.
#pragma once

#include <memory>
#include <string>

#include "google/protobuf/message.h"
#include "kernels/router.h"

namespace grpc {
class ByteBuffer;
}

namespace tensoryard {

// Gets each call to the daemon that serves the call's hash slot. RoutedService first tries Enter,
// and calls Forward if that fails, unless another daemon has already forwarded the call.
// Thread-safe.
class CallRouter {
 public:
  // The protobuf package under which a cluster's daemons serve forwarded calls.
  static constexpr char kPackage[] = "tensoryard.cluster";

  virtual ~CallRouter() = default;

  // Returns a permit to run a call on `hash_slot` here, or UNAVAILABLE if this daemon does not
  // serve that hash slot now. The daemon cancels `wait` to make the call end and release its
  // permit, as before its hash slot moves.
  virtual absl::StatusOr<std::unique_ptr<Router::Permit>> Enter(
      int hash_slot, std::shared_ptr<Cancellation> wait) = 0;
  // Sends `request` to the daemon that serves `hash_slot`, and puts the answer in `reply`.
  // `method` is SERVICE/METHOD within kPackage. The references must stay valid until `done` runs.
  virtual void Forward(int hash_slot, const std::string& method,
                       const google::protobuf::Message& request,
                       std::shared_ptr<const Cancellation> cancellation, grpc::ByteBuffer& reply,
                       Callback<absl::Status> done) = 0;
  // Like Forward, to every shard. Merges the answers into `reply`, even if a shard fails.
  virtual void Broadcast(const std::string& method, const google::protobuf::Message& request,
                         std::shared_ptr<const Cancellation> cancellation,
                         google::protobuf::Message& reply, Callback<absl::Status> done) = 0;

  // Changes whenever this daemon starts to serve other hash slots.
  virtual uint64_t epoch() const = 0;
};

}  // namespace tensoryard
