// The rules for which daemon may become a shard's primary, and which may drop its copy of the data.
// All are pure functions of the cluster's state.
//
// Each copy of a shard has a *position*, which its data folder stores with every write. Each
// *term*, the period of one primary, records the position that it started from, so two positions
// can be compared across failovers. The primary keeps recording a *floor*, a position that is
// safely on its disk. A folder below the floor must have been put back from an older copy.
#pragma once

#include <string>
#include <vector>

#include "server/cluster/membership/state.h"

namespace tensoryard::cluster {

// Whether its shard's in-sync set lists the current process of `member`. A restart makes it false.
bool IsInSync(const State& state, const state::Member& member);

// Whether the shard of `member` has no primary, and `member` may begin the next term.
bool MayLead(const State& state, const state::Member& member);
// Makes `member` the primary of a new term, and the only daemon in sync. Its `position` must be
// set.
void BeginTerm(State& state, const state::Member& member);
// Says why the shard has no primary, and what to do about that.
std::string ExplainVacancy(const State& state, const std::string& shard);

// Raises the floor of the term of `position`, which must be safely on the primary's disk.
void RaiseFloor(State& state, const std::string& shard, const state::Position& position);

// Whether the standby `id`, which is at `position`, may replace its data by the primary's: either
// the primary has all of the standby's acknowledged writes, or an operator has given them up.
// `contents` is as in state::Member.
bool MayDrop(const state::Shard& shard, uint64_t id, const state::Position& position,
             uint64_t contents = 0);

// `restored` is about to replace `outdated`, a state that etcd brought back from a snapshot. Marks
// in `restored` the daemons that served under `outdated` meanwhile, so that their writes are not
// dropped without an operator's consent.
void NoteDivergence(const View& outdated, State& restored);

// The standbys that are in sync and have no problem.
std::vector<const state::Member*> HealthyStandbys(const State& state, const std::string& shard);
// Takes the primary out of the in-sync set, so that a healthy standby succeeds it. ABORTED if there
// is no healthy standby.
absl::Status HandOver(State& state, const std::string& shard);

// Chooses the daemon at the request's address to lead its shard. If that would lose writes that a
// running daemon holds, or leave the shard empty, it fails with FAILED_PRECONDITION and describes
// the loss, unless the request accepts that loss.
absl::Status Promote(const v1::PromoteRequest& request, State& state);

// Describes the data of `member` for an operator. Its `position` must be set.
std::string DescribeContents(const State& state, const state::Member& member);

}  // namespace tensoryard::cluster
