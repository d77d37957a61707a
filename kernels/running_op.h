// Internal to the executor: the state of a request in progress, and of its current op.
#pragma once

#include <memory>
#include <optional>

#include "kernels/ahead.h"
#include "kernels/executor.h"
#include "kernels/reply_account.h"
#include "kernels/retry_state.h"

namespace tensoryard {

// The state that the ops of one request share. Only the running op uses it, so it has no lock.
struct RunningRequest {
  RunningRequest(ResourceManager& manager, OpList list) : manager(manager), list(std::move(list)) {}
  virtual ~RunningRequest() = default;

  // The allocator for the outputs of `call`.
  Allocator AllocatorFor(const OpCall& call, MemoryBudget& budget) const;

  // Takes the outcome of the op that is running, and may destroy that op and this request.
  virtual void OnOpEnd(absl::StatusOr<Outputs> outputs) = 0;

  ResourceManager& manager;
  OpList list;
  ReplyAccount reply{list, manager.budget()};
  RetryState retry{manager.ledger(), list.id};
  size_t writes_end = 0;                    // One past the index of the last op that writes.
  std::optional<Reservation> waiting_room;  // Reserved by the first op that can wait.
  // The first op that has read a resource in this attempt, instead of returning kept outputs.
  std::optional<size_t> first_fresh_read;
  bool is_at_repeated_write =
      false;                 // Whether an earlier attempt had applied the last op, a write.
  std::optional<Wave> wave;  // The last that has been formed.
  int64_t cost_bytes = 0;    // The work done since the request last yielded its thread.
};

// One op of a request, from its start to its outcome, and the context that its kernel sees.
//
// Start checks the caller's rights and then runs the kernel, unless an earlier attempt at the
// request has completed the op. In a cluster it first asks the Router for a permit to run here, and
// forwards the op if it gets none or loses it. The op may continue on any thread, and holds none
// while it waits.
class RunningOp final : public OpContext {
 public:
  RunningOp(RunningRequest& request, size_t index)
      : request_(request), list_(request.list), index_(index), budget_(&request.manager.budget()) {}

  // Leads to one call of RunningRequest::OnOpEnd, now or later. The op's inputs must all be values.
  void Start();

  const OpCall& call() const override { return list_.calls[index_]; }
  ResourceManager& manager() const override { return request_.manager; }
  absl::StatusOr<DatasetEngine*> datasets() const override {
    return list_.datasets != nullptr ? list_.datasets : OpContext::datasets();
  }
  const FileRoot* checkpoint_root() const override { return list_.checkpoint_root; }
  int64_t max_message_bytes() const override { return list_.max_message_bytes; }
  const Access& access() const override { return *list_.access; }
  const ShardPart* part() const override { return part_ ? &*part_ : nullptr; }
  bool is_in_cluster() const override { return list_.router != nullptr; }
  ReplyRoom reply_room() const override { return request_.reply.RoomFor(call()); }
  bool is_repeated() const override { return request_.retry.IsDone(number()) || is_part_done_; }
  const Outputs* earlier_result() const override;
  Origin origin() const override;
  Allocator allocator() const override { return request_.AllocatorFor(call(), *budget_); }
  void MustDeliver() override { must_deliver_ = true; }
  void Finish(absl::StatusOr<Outputs> outputs) override;

 private:
  uint64_t scope() const override { return list_.scope; }
  void AddCost(int64_t bytes) override { request_.cost_bytes += bytes; }
  absl::Status RunLong(std::function<absl::Status()> work) override;
  // Holds no thread while the disk reads.
  absl::Status LoadRows(const std::shared_ptr<Resource>& resource, const Tensor& keys,
                        std::function<absl::Status()> rest) override;

  const OpDef& def() const { return *call().def; }
  Sender sender() const { return {def().name, list_.access.get(), list_.peer}; }
  // The op's number in the client's request, of which a relayed request is only a part.
  uint32_t number() const { return list_.routing.first_op + index_; }
  // Whether the request is one shard's part of ops on sharded tables.
  bool is_one_part() const { return list_.routing.hash_slots.has_value(); }

  // Like a kernel, each of these either returns an error or leads to Finish.
  absl::Status Begin();
  absl::Status RunKernel();
  absl::Status AskForPermit();
  absl::Status RunWithPermit();

  absl::Status CheckWanted() const;
  // Updates the request's `first_fresh_read` and `is_at_repeated_write` for an op that has
  // succeeded.
  void NoteForRetries(const Outputs& outputs);
  // Releases the permit. Returns UNAVAILABLE if `outcome` must be discarded and the op tried again.
  absl::Status HandBackPermit(const absl::Status& outcome);
  void Forward();

  RunningRequest& request_;
  OpList& list_;
  const size_t index_;
  const Instant started_ = Now();
  MemoryBudget* budget_;
  bool must_deliver_ = false;
  bool returns_kept_ = false;

  // These are used only in a cluster.
  std::unique_ptr<Router::Permit> permit_;
  // Cancelled with the request, or when the router needs the permit.
  std::shared_ptr<Cancellation> wait_;
  std::optional<ShardPart> part_;
  bool is_part_done_ = false;  // Earlier attempts completed the op in all the permit's hash slots.
  bool is_forwarded_ = false;
  std::atomic<bool> is_repeated_elsewhere_ = false;
};

}  // namespace tensoryard
