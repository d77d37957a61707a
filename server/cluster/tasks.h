// A shard's part in the work that a hold is for. Each of these blocks.
#pragma once

#include "cluster/peer.pb.h"
#include "server/cluster/parts.h"
#include "server/rpc/calls.h"

namespace tensoryard::cluster {

// The name that each shard has for its draft of a table.
Handle DraftOf(uint64_t hold, const Handle& table);

absl::Status MakeDraft(const Parts& parts, const peer::Task& task, peer::TaskReply& reply);
absl::Status Prepare(const Parts& parts, const peer::Task& task, peer::TaskReply& reply);
// Waits a while for SwapCommitted.
absl::Status Finish(const Parts& parts, const peer::Task& task, peer::TaskReply& reply);
absl::Status Configure(const Parts& parts, const peer::Task& task, peer::TaskReply& reply);
absl::Status SendBackupPart(const Parts& parts, const peer::Task& task, BlockingCall& call);
absl::Status ReceiveRestore(const Parts& parts, const peer::Task& task, BlockingCall& call);

// What a primary does unasked, so that it needs no other daemon to survive. For one thread.
absl::Status SwapCommitted(const Parts& parts);
absl::Status RemoveLeftovers(const Parts& parts);

}  // namespace tensoryard::cluster
