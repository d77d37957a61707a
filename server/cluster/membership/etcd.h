#pragma once

#include <memory>
#include <string>

#include "absl/functional/function_ref.h"
#include "server/cluster/membership/peer_channel.h"

namespace tensoryard::cluster {

// Calls etcd at whichever of its endpoints answers. Not thread-safe.
class Etcd {
 public:
  explicit Etcd(const Settings& settings) : settings_(settings) {}

  // Whether the files that it will need can be used.
  absl::Status CheckFiles() const;

  // `method` is SERVICE/METHOD. It tries each endpoint once, so a request may arrive twice, and one
  // that fails may still take effect.
  absl::Status Call(const std::string& method, const google::protobuf::Message& request,
                    google::protobuf::Message& reply);
  // As Call, for Lease/LeaseKeepAlive.
  absl::Status KeepAlive(const google::protobuf::Message& request,
                         google::protobuf::Message& reply);
  // Whether the last call failed by etcd's own decision, and not for want of an answer.
  bool has_refused() const { return has_refused_; }

 private:
  absl::Status OnAnyEndpoint(absl::FunctionRef<absl::Status()> call);
  absl::Status Connect();
  // Several calls must fit one lease.
  Instant::duration timeout() const { return settings_.lease() / 5; }

  const Settings& settings_;
  size_t endpoint_ = 0;
  bool has_refused_ = false;
  std::shared_ptr<PeerChannel> link_;
};

}  // namespace tensoryard::cluster
