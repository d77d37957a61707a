// What etcd holds of a cluster, and the changes to it that need nothing else.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "cluster/state.pb.h"
#include "tensoryard/v1/cluster.pb.h"
#include "wire/hash_slots.h"

namespace tensoryard::cluster {

struct State {
  // Null if it has no lease.
  const state::Member* MemberWith(uint64_t session) const;
  const state::Member* PrimaryOf(const std::string& shard) const;
  uint64_t TermOf(const std::string& shard) const;

  bool is_assigned() const { return slots.owners_size() == kHashSlotCount; }
  HashSlotSet HashSlotsOf(const std::string& shard) const;
  HashSlotSet PlannedFor(const std::string& shard) const;
  // Whether no slot is on its way, and no shard that has slots holds anything else.
  bool IsSettled() const;

  const state::Hold* FindHold(uint64_t id) const;
  state::Hold* FindHold(uint64_t id);
  void EraseHolds(const std::function<bool(const state::Hold&)>& matches);

  state::Identity identity;
  std::map<uint64_t, state::Member> members;  // By id.
  std::map<std::string, state::Shard> shards;
  state::Slots slots;
  state::Generation generation;

  // These two are written outside the transactions, so changing them here has no effect.
  std::map<std::string, state::Position> floors;  // By shard.
  std::vector<state::Objection> objections;       // Those that this state does not meet.
};

// The state at one of etcd's revisions.
struct View : State {
  struct Owner {
    std::string shard;
    HashSlotSet slots;
    const state::Member* primary = nullptr;  // Within this view, if there is one.
  };

  View() = default;
  View(State state, int64_t revision, int64_t written_at);
  View(const View&) = delete;

  int64_t revision = 0;
  int64_t written_at = 0;  // The revision of the last transaction.
  std::vector<Owner> owners;
};
using ViewPtr = std::shared_ptr<const View>;

// A member as the in-sync set lists it.
state::Shard::Copy CopyOf(const state::Member& member);

// Shares the slots among the shards that are there now, unless they have owners.
absl::Status Assign(State& state);
// Plans the fewest moves that leave the shards that are not drained within one slot of each other.
absl::Status Rebalance(const v1::RebalanceRequest& request, State& state);

// Up to `most` slots that `shard` can fetch now from one other. It has no id, and none if it has
// no `from`.
state::Move NextMove(const State& state, const std::string& shard, int most);
// Both end the move, and leave one of its shards with leftovers.
void CompleteMove(State& state);
void AbortMove(State& state, absl::string_view reason);

// Ends the move and the holds that can no longer succeed, and forgets drained shards that have
// gone. Gives whether that changed anything.
bool Tidy(State& state);

// What is wrong and what to do, if a daemon has seen a later state than this.
absl::Status CheckNoObjection(const State& state);
// Names the daemon whose objection has the latest state. There must be one.
std::string AdviseToRestore(const State& state);

// `refusal` is why etcd takes no writes, if so.
v1::ClusterInfo Describe(const View& view, const absl::Status& refusal = absl::OkStatus());

}  // namespace tensoryard::cluster
