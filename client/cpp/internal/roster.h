#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "client/cpp/internal/daemon_connection.h"
#include "wire/hash_slots.h"

namespace tensoryard::client {

struct Routes {
  struct Shard {
    HashSlotSet slots;
    LinkPtr primary;  // Null if it has none, or cannot be reached.
  };

  bool IsCutOffFrom(const HashSlotSet& wanted) const;

  int64_t revision = 0;
  std::vector<Shard> shards;  // Those that have slots.
  absl::Time fetched = absl::Now();
};

// What a client knows of a cluster's daemons, and its links to them. Thread-safe. Private to the
// library.
class Roster {
 public:
  Roster(std::vector<std::string> addresses, Credentials credentials, const LinkPtr& first);

  // Takes the calls that are for no shard in particular, and forwards what cannot go directly. It
  // changes only when it fails, so that the scopes there last.
  LinkPtr home() const;

  // Finds a daemon that has a lease, and takes its map. FAILED_PRECONDITION if some answer, but
  // none has.
  absl::Status Refresh(absl::Time deadline);
  // Rises with each failover or move that it learns of. They end scopes and cursors, though no call
  // may have met them.
  int64_t CountChanges(bool looks_again);
  // What could be holding calls up, if anything. It asks a daemon.
  std::string Trouble();

  // Looks again first if the map is old, or lacks a way to some of the `wanted` slots.
  std::shared_ptr<const Routes> RoutesFor(const HashSlotSet& wanted, absl::Time deadline);

 private:
  struct Shun {
    absl::Time until;
    absl::Duration length;
  };

  absl::StatusOr<LinkPtr> Connect(const std::string& address);
  void Watch(DaemonConnection& link);
  // These need refresh_mu_.
  absl::Status RefreshLocked(absl::Time deadline);
  void Adopt(const v1::ClusterInfo& info);
  LinkPtr PrimaryAt(const std::string& address, absl::Time deadline);

  std::shared_ptr<const Routes> routes() const;
  void RefreshIfDue();

  const std::vector<std::string> given_;
  const Credentials credentials_;
  std::atomic<int64_t> changes_ = 0;

  std::timed_mutex refresh_mu_;  // Held throughout a refresh, and guards these.
  std::vector<std::string> addresses_;
  v1::ClusterInfo info_;
  std::map<std::string, Shun> shunned_;
  absl::Time refreshed_ = absl::InfinitePast();  // When the last that succeeded began.
  absl::Time next_refresh_ = absl::InfinitePast();

  mutable std::mutex mu_;  // Guards these.
  LinkPtr home_;
  std::shared_ptr<const Routes> routes_ = std::make_shared<Routes>();
};

}  // namespace tensoryard::client
