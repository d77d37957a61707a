// The age of the cluster's state, by its own count. etcd's revisions cannot tell it: they go on
// rising after etcd has come back from an older snapshot.
//
// Each transaction takes the next number, and notes it under the run of the daemon that writes. A
// daemon never writes to a state that lacks what it has seen. So a state has a version in its past
// exactly if it shows that version's run with that number or a later one.
#pragma once

#include <cstdint>

#include "cluster/state.pb.h"

namespace tensoryard::cluster {

// The revision of a transaction that etcd calls `written_at`. It goes on rising after a
// restoration.
int64_t RevisionOf(const state::Identity& identity, int64_t written_at);

// The version of the state that the transaction of this `revision` has left. A state without a
// history has no run, and the revision for its number.
state::Version VersionOf(const state::Identity& identity, int64_t revision);

// Whether that state is `version`, or has followed from it.
bool Includes(const state::Identity& identity, int64_t revision, const state::Version& version);

// Notes a transaction by `run`, whose number is higher than `after` and than all before.
void AddVersion(state::Identity& identity, uint64_t run, int64_t after);

// Has `identity` count the past of `other` as its own, which it is to replace.
void MergeHistory(state::Identity& identity, const state::Identity& other);

}  // namespace tensoryard::cluster
