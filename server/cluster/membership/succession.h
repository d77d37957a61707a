// Who may become a shard's primary, and who may drop what it holds. All are pure functions of the
// cluster's state.
//
// Each copy of a shard has a *position*, which its data folder stores with every write. Each term
// records the position that it started from, so two positions can be compared across failovers. The
// primary keeps noting a *floor*, a position that its folder has reached for good, by which a
// folder that has been put back from an older copy is recognized.
#pragma once

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "server/cluster/membership/state.h"

namespace tensoryard::cluster {

// Whether `member` has been in its shard's in-sync set since it last started.
bool IsInSync(const State& state, const state::Member& member);

// Whether `member`, of a shard without a primary, is to begin the next term.
bool MayLead(const State& state, const state::Member& member);
// Makes `member` the primary. It must have its position.
void BeginTerm(State& state, const state::Member& member);
// Says why the shard has no primary, and what to do about that.
std::string ExplainVacancy(const State& state, const std::string& shard);

// For a position that the primary's folder has reached for good.
void RaiseFloor(State& state, const std::string& shard, const state::Position& position);

// Whether the standby `id`, which is at `position`, may replace what it holds by the primary's
// copy: the primary has all of it that was acknowledged, or an operator has given the rest up.
// `contents` is as in state::Member.
bool MayDrop(const state::Shard& shard, uint64_t id, const state::Position& position,
             uint64_t contents = 0);

// For the state that is to replace `outdated`, which etcd has brought back from a snapshot. Notes
// the daemons that have served under that one meanwhile, so that their writes are not dropped
// unasked.
void NoteDivergence(const View& outdated, State& restored);

// The standbys that are in sync and have no problem.
std::vector<const state::Member*> HealthyStandbys(const State& state, const std::string& shard);
// Takes the primary out of the in-sync set, so that one of those succeeds it.
absl::Status HandOver(State& state, const std::string& shard);

// Has the daemon at the request's address lead its shard. If that costs writes that a running
// daemon holds, or all there were, it fails and says which, unless the request accepts that loss.
absl::Status Promote(const v1::PromoteRequest& request, State& state);

// What `member`, which has a position, holds. For people.
std::string DescribeHoldings(const State& state, const state::Member& member);

}  // namespace tensoryard::cluster
