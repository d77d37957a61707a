// The cluster's state as etcd holds it, and pure functions that change it. Nothing here blocks.
// protos/cluster/state.proto explains the messages.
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

// A position as (term, last write), which sorts from older to newer.
using Place = std::pair<uint64_t, uint64_t>;
inline Place PlaceOf(const state::Position& at) { return {at.term(), at.last_write()}; }

// The decoded values of all of a cluster's keys.
struct State {
  // Both return null if there is no such daemon with a live lease.
  const state::Member* MemberWith(uint64_t session) const;
  const state::Member* PrimaryOf(const std::string& shard) const;
  uint64_t TermOf(const std::string& shard) const;

  // Whether the hash slots have owners. They get them when the cluster is first written to.
  bool is_assigned() const { return hash_slots.owners_size() == kHashSlotCount; }
  HashSlotSet HashSlotsOf(const std::string& shard) const;
  HashSlotSet PlannedFor(const std::string& shard) const;
  // Whether no move is under way, and no shard that owns hash slots has leftovers: data of hash
  // slots that it does not own.
  bool IsSettled() const;

  const state::Hold* FindHold(uint64_t id) const;
  state::Hold* FindHold(uint64_t id);
  void EraseHolds(const std::function<bool(const state::Hold&)>& matches);

  state::Identity identity;
  std::map<uint64_t, state::Member> members;  // By id.
  std::map<std::string, state::Shard> shards;
  state::Slots hash_slots;
  state::Generation generation;

  // These two are written outside the transactions, so changing them here has no effect.
  std::map<std::string, state::Position> floors;  // By shard.
  std::vector<state::Objection> objections;       // Only objections whose version this state lacks.
};

// The state at one of etcd's revisions. It is shared as a ViewPtr, and never changes.
struct View : State {
  struct Owner {
    std::string shard;
    HashSlotSet hash_slots;
    const state::Member* primary = nullptr;  // Points into this view. Null if there is none.
  };

  View() = default;
  View(State state, int64_t revision, int64_t written_at);
  View(const View&) = delete;

  int64_t revision = 0;
  int64_t written_at = 0;  // The revision of the last transaction.
  // The shards that own any hash slot.
  std::vector<Owner> owners;
};
using ViewPtr = std::shared_ptr<const View>;

// A member as the in-sync set lists it.
state::Shard::Copy CopyOf(const state::Member& member);

// Divides the hash slots among the running shards, unless they already have owners.
absl::Status Assign(State& state);
// Drains and includes the shards that `request` names. Then plans the fewest moves after which the
// shards that are not drained differ by at most one hash slot.
absl::Status Rebalance(const v1::RebalanceRequest& request, State& state);

// A move of up to `most` planned hash slots that `shard` can fetch now from one other shard. The
// caller sets its id. Its `from` is empty if no move can start.
state::Move NextMove(const State& state, const std::string& shard, int most);
// Both end the current move, and mark a shard as having leftovers: the old owner after
// CompleteMove, and the would-be owner after AbortMove.
void CompleteMove(State& state);
void AbortMove(State& state, absl::string_view reason);

// Ends the move and the holds that can no longer succeed, forgets drained shards that have no
// daemons or hash slots, and unmarks diverged daemons that are in sync again. Returns whether
// anything changed.
bool Tidy(State& state);

// FAILED_PRECONDITION, with advice, if a daemon has seen a later state than `state`.
absl::Status CheckNoObjection(const State& state);
// Tells the operator which daemon to restart with --restore-etcd. `state` must have an objection.
std::string AdviseToRestore(const State& state);

// The reply to DescribeCluster. `refusal` is Directory::refusal().
v1::ClusterInfo Describe(const View& view, const absl::Status& refusal = absl::OkStatus());

}  // namespace tensoryard::cluster
