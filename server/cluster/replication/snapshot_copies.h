// Copies the files of snapshots between daemons, so that a snapshot outlives a failover or a move.
//
// A file belongs to a hash slot (see Snapshot.parts). Every daemon of the shard that owns that
// slot, or is planned to, keeps a copy. A daemon keeps its copies until the snapshot is deleted.
// All functions block.
#pragma once

#include <memory>

#include "cluster/peer.pb.h"
#include "server/cluster/core/context.h"
#include "server/rpc/calls.h"
#include "storage/snapshot_files.h"

namespace tensoryard::cluster {

// Reads the file from this daemon, or else from another. NOT_FOUND if no running daemon has it.
absl::StatusOr<std::unique_ptr<storage::ByteSource>> OpenSnapshotPart(
    const Context& context, storage::SnapshotFiles::Part part);
// Copies the files that this daemon should keep and lacks.
absl::Status FetchMissingSnapshotParts(const Context& context);

// The peer methods ReadSnapshot and FetchSnapshot. The second sends empty replies as it progresses.
absl::Status ServeReadSnapshot(const Context& context, const peer::SnapshotPart& part,
                               BlockingCall& call);
absl::Status ServeFetchSnapshot(const Context& context, const peer::SnapshotPart& part,
                                BlockingCall& call);

}  // namespace tensoryard::cluster
