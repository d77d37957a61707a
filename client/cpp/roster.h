#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "client/cpp/request.h"
#include "client/cpp/split.h"

namespace tensoryard::client {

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

  void NoteTable(const ResourceInfo& info);

  // One attempt, as Exchange, at the shards that the request concerns. None if it has to go home.
  std::optional<absl::Status> TryDirect(Request& request, absl::Time deadline,
                                        absl::Duration grace);

 private:
  struct Routes {
    struct Shard {
      SlotSet slots;
      LinkPtr primary;  // Null if it has none, or cannot be reached.
    };
    int64_t revision = 0;
    std::vector<Shard> shards;  // Those that have slots.
    absl::Time fetched = absl::Now();
  };
  struct Shun {
    absl::Time until;
    absl::Duration length;
  };
  // A table's container, name and incarnation, or a draft's with its scope.
  using TableKey = std::tuple<std::string, std::string, uint64_t>;

  absl::StatusOr<LinkPtr> Connect(const std::string& address);
  void Watch(Link& link);
  // These need refresh_mu_.
  absl::Status RefreshLocked(absl::Time deadline);
  void Adopt(const v1::ClusterInfo& info);
  LinkPtr PrimaryAt(const std::string& address, absl::Time deadline);

  std::shared_ptr<const Routes> routes() const;
  void RefreshIfDue();
  std::vector<KeyedOp> AsKeyed(absl::Span<const Op> ops) const;

  const std::vector<std::string> given_;
  const Credentials credentials_;
  const int64_t max_message_bytes_;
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
  std::map<TableKey, KeyedOp::Shapes> sharded_;
};

}  // namespace tensoryard::client
