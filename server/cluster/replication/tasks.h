// A shard's part in the work that a hold is for. Each of these blocks.
#pragma once

#include "cluster/peer.pb.h"
#include "server/cluster/core/context.h"
#include "server/rpc/calls.h"

namespace tensoryard::cluster {

// The name that each shard has for its draft of a table.
Handle DraftOf(uint64_t hold, const Handle& table);

absl::Status MakeDraft(const Context& context, const peer::Task& task, peer::TaskReply& reply);
absl::Status Prepare(const Context& context, const peer::Task& task, peer::TaskReply& reply);
// Waits a while for SwapCommitted.
absl::Status Finish(const Context& context, const peer::Task& task, peer::TaskReply& reply);
absl::Status Configure(const Context& context, const peer::Task& task, peer::TaskReply& reply);
absl::Status SendBackupPart(const Context& context, const peer::Task& task, BlockingCall& call);
absl::Status ReceiveRestore(const Context& context, const peer::Task& task, BlockingCall& call);

// What a primary does unasked, so that it needs no other daemon to survive. For one thread.
absl::Status SwapCommitted(const Context& context);
absl::Status RemoveLeftovers(const Context& context);

}  // namespace tensoryard::cluster
