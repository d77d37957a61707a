// Orders the cluster's states by a version history of their own. etcd's revisions cannot do that:
// they go on rising after etcd has come back from an older snapshot.
//
// A *run* is the random id of one daemon process. Each transaction takes the next version number,
// and records it under the writer's run. A daemon never writes to a state that lacks what it has
// seen. So a state descends from a version exactly if its history has that version's run with the
// same number or a higher one.
#pragma once

#include <cstdint>

#include "cluster/state.pb.h"

namespace tensoryard::cluster {

// Converts etcd's revision `written_at` to the cluster's, which keeps rising even after the keys
// have been restored into a new etcd.
int64_t RevisionOf(const state::Identity& identity, int64_t written_at);

// The version of the state that has `identity` and was written at `revision`. A state without a
// history gets the run 0, and `revision` as its number.
state::Version VersionOf(const state::Identity& identity, int64_t revision);

// Whether the state with `identity` and `revision` is `version`, or descends from it.
bool Includes(const state::Identity& identity, int64_t revision, const state::Version& version);

// Records a transaction by `run`, with a number above `after` and above all in the history.
void AddVersion(state::Identity& identity, uint64_t run, int64_t after);

// Adds the history of `other` to `identity`, so that its state counts as descending from `other`.
void MergeHistory(state::Identity& identity, const state::Identity& other);

}  // namespace tensoryard::cluster
