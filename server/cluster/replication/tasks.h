// The tasks that a shard's primary runs for a CommitCoordinator, which calls them through the peer
// service. Each belongs to a hold, and all but Finish fail if that hold has been dropped. All
// block.
#pragma once

#include "cluster/peer.pb.h"
#include "server/cluster/core/context.h"
#include "server/rpc/calls.h"

namespace tensoryard::cluster {

// One task's hold, and the permit under which it runs on this shard.
struct AdmittedTask {
  static absl::StatusOr<AdmittedTask> Begin(const Context& context, const peer::Task& task);

  absl::Status CheckWanted() const;
  // Returns `outcome`, unless this daemon has lost its lease or its term meanwhile.
  absl::Status End(const absl::Status& outcome) const;

  const Directory& directory;
  state::Hold hold;
  HashSlotSet hash_slots;
  std::shared_ptr<Cancellation> wait;
  Admission::PermitPtr permit;
};

// The handle of the draft of `table` under `hold`, which is the same on every shard.
Handle DraftOf(uint64_t hold, const Handle& table);

// Creates this shard's empty draft from the task's table definition.
absl::Status MakeDraft(const Context& context, const peer::Task& task, peer::TaskReply& reply);
// Adds the task's page to this shard's draft.
absl::Status FillDraft(const Context& context, const peer::Task& task, peer::TaskReply& reply);
// The first phase of a swap: waits for running ops, checks that the swap can go ahead, and makes
// the drafts durable. If the request has already committed, reports that outcome instead.
absl::Status Prepare(const Context& context, const peer::Task& task, peer::TaskReply& reply);
// Waits up to one lease for SwapCommitted to swap this shard's drafts in.
absl::Status Finish(const Context& context, const peer::Task& task, peer::TaskReply& reply);
// Sets the durability of the hold's container.
absl::Status Configure(const Context& context, const peer::Task& task, peer::TaskReply& reply);
// Runs the steps of a ContainerDump of the hold's container as `call` asks for them. The records go
// to `call`, or to a snapshot's file.
absl::Status DumpInSteps(const Context& context, const peer::Task& task, BlockingCall& call);
// Empties the hold's container, for a restore in place.
absl::Status EmptyContainer(const Context& context, const peer::Task& task, peer::TaskReply& reply);
// Reads a backup's records from `call`, and fills drafts with the data of this shard's hash slots.
absl::Status ReceiveRestore(const Context& context, const peer::Task& task, BlockingCall& call);

// A primary runs these two by itself, from one thread, so they complete even if the coordinator
// dies. SwapCommitted swaps in the drafts of committed holds, and drops the drafts whose holds are
// gone. RemoveLeftovers deletes the data of hash slots that the shard does not own.
absl::Status SwapCommitted(const Context& context);
absl::Status RemoveLeftovers(const Context& context);

}  // namespace tensoryard::cluster
