#pragma once

#include <memory>
#include <string>

#include "server/cluster/membership/peer_channel.h"

namespace tensoryard::cluster {

// A blocking client of etcd, which calls whichever endpoint answers. Not thread-safe.
class Etcd {
 public:
  explicit Etcd(const Settings& settings) : settings_(settings) {}

  // Checks that the TLS files and the login file are usable. Calls nobody.
  absl::Status CheckFiles() const;

  // `method` is SERVICE/METHOD, such as "KV/Txn". Tries each endpoint at most once, and fails with
  // UNAVAILABLE. A request may arrive twice, and a failed one may still take effect.
  absl::Status Call(const std::string& method, const google::protobuf::Message& request,
                    google::protobuf::Message& reply);
  // Whether the last call failed because etcd refused it, rather than for lack of an answer.
  bool has_refused() const { return has_refused_; }

 private:
  absl::Status Connect();
  // Short enough that several calls fit in one lease.
  Instant::duration timeout() const { return settings_.lease() / 5; }

  const Settings& settings_;
  size_t endpoint_ = 0;
  bool has_refused_ = false;
  std::shared_ptr<PeerChannel> channel_;
};

}  // namespace tensoryard::cluster
