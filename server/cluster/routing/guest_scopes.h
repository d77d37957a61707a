#pragma once

#include <map>
#include <set>

#include "cluster/peer.pb.h"
#include "server/cluster/core/context.h"

namespace tensoryard::cluster {

// Extends clients' scopes across daemons. A client's scope is open at one daemon, but its drafts
// must live on the shards of their resources. So a daemon that is relayed an op with a scope opens
// a local *stand-in* scope. It closes the stand-in when the relaying daemon reports that the
// original has closed, or has not mentioned it for three leases. This class plays both sides.
// Thread-safe.
class GuestScopes {
 public:
  explicit GuestScopes(const Context& context) : context_(context) {}

  // Records that this daemon's `scope` is being relayed to the daemon with `session`.
  void NoteRelayed(uint64_t scope, uint64_t session);
  // Returns the local stand-in for `scope` of the daemon with `session`, opening it if needed.
  uint64_t StandIn(uint64_t session, uint64_t scope);
  // Handles KeepScopes: keeps the stand-ins of open scopes alive, and closes the others it names.
  void Hear(const peer::Scopes& news);

  // Closes expired stand-ins, and sends KeepScopes to other daemons. Call it several times a
  // second.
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
  // By session and scope.
  std::map<std::pair<uint64_t, uint64_t>, Guest> guests_ ABSL_GUARDED_BY(mu_);
};

}  // namespace tensoryard::cluster
