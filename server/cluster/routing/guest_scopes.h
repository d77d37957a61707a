#pragma once

#include <map>
#include <set>

#include "cluster/peer.pb.h"
#include "server/cluster/core/context.h"

namespace tensoryard::cluster {

// A client's scope is open at one daemon, but its drafts must be where their resources are. So each
// daemon that is relayed an op with that scope opens one of its own to stand in for it, until the
// first says that it has ended, or falls silent. Thread-safe.
class GuestScopes {
 public:
  explicit GuestScopes(const Context& context) : context_(context) {}

  // This daemon's `scope` is being relayed to that one.
  void NoteRelayed(uint64_t scope, uint64_t session);
  // The scope here that stands in for another daemon's.
  uint64_t StandIn(uint64_t session, uint64_t scope);
  void Hear(const peer::Scopes& news);

  // For several times a second.
  void Sweep();

 private:
  struct Guest {
    uint64_t scope = 0;
    Instant heard;
  };

  const Context context_;
  Mutex mu_;
  std::map<uint64_t, std::set<uint64_t>> relayed_ ABSL_GUARDED_BY(mu_);  // Scopes, by session.
  Instant next_news_ ABSL_GUARDED_BY(mu_);
  std::map<std::pair<uint64_t, uint64_t>, Guest> guests_
      ABSL_GUARDED_BY(mu_);  // By session and scope.
};

}  // namespace tensoryard::cluster
