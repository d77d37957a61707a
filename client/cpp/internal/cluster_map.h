// The client's map of a cluster, and its connections to the cluster's daemons.
#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "client/cpp/internal/daemon_connection.h"
#include "wire/hash_slots.h"

namespace tensoryard::client {

// One version of the cluster's map: each shard's hash slots, and a connection to its primary.
struct Routes {
  struct Shard {
    HashSlotSet hash_slots;
    DaemonPtr primary;  // Null if the shard has no primary, or it cannot be reached.
  };

  // Whether any of the `wanted` hash slots is on a shard with no usable primary.
  bool IsCutOffFrom(const HashSlotSet& wanted) const;

  int64_t revision = 0;
  std::vector<Shard> shards;  // Only the shards that own hash slots.
  absl::Time fetched = absl::Now();
};

// Tracks a cluster's daemons and holds the client's connections to them.
//
// One daemon is the *home*: it supplies the cluster's map, takes the calls that concern no
// particular shard, and forwards the requests that the client cannot send directly. A primary that
// this process cannot reach is *shunned*, that is, not tried again until a back-off ends.
//
// Thread-safe. There is no background thread: callers refresh the map, one at a time, so every
// method but home() may block on the network.
class ClusterMap {
 public:
  ClusterMap(std::vector<std::string> addresses, Credentials credentials, const DaemonPtr& first);

  // The home daemon. It changes only when it fails, so that the scopes opened on it last.
  DaemonPtr home() const;

  // Finds a daemon that holds its etcd lease, makes it the home and adopts its map.
  // FAILED_PRECONDITION if some daemons answer but none has a lease, and UNAVAILABLE if none
  // answers.
  absl::Status Refresh(absl::Time deadline);
  // Returns a counter that rises with each failover or move seen in the map. Such a change ends
  // scopes and cursors even if no call has lost its connection. `looks_again` refreshes the map
  // first.
  int64_t CountChanges(bool looks_again);
  // For error messages: asks the home daemon what could be delaying calls. Empty if nothing is
  // known.
  std::string DescribeProblem();

  // Returns the map. It first tries to refresh a map that is old, or has no usable primary for some
  // of the `wanted` hash slots.
  std::shared_ptr<const Routes> RoutesFor(const HashSlotSet& wanted, absl::Time deadline);

 private:
  struct Shun {
    absl::Time until;
    absl::Duration length;
  };

  absl::StatusOr<DaemonPtr> Connect(const std::string& address);
  void Watch(DaemonConnection& daemon);
  // These three require refresh_mu_.
  absl::Status RefreshLocked(absl::Time deadline);
  void Adopt(const v1::ClusterInfo& info);
  DaemonPtr PrimaryAt(const std::string& address, absl::Time deadline);

  std::shared_ptr<const Routes> routes() const;
  void RefreshIfDue();

  const std::vector<std::string> given_;
  const Credentials credentials_;
  std::atomic<int64_t> changes_ = 0;

  // Held throughout a refresh. Guards the members from here through next_refresh_.
  std::timed_mutex refresh_mu_;
  std::vector<std::string> addresses_;
  v1::ClusterInfo info_;
  std::map<std::string, Shun> shunned_;
  absl::Time refreshed_ = absl::InfinitePast();  // When the last successful refresh began.
  absl::Time next_refresh_ = absl::InfinitePast();

  mutable std::mutex mu_;  // Guards home_ and routes_.
  DaemonPtr home_;
  std::shared_ptr<const Routes> routes_ = std::make_shared<Routes>();
};

}  // namespace tensoryard::client
