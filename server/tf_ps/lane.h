// Runs an eager client's enqueued ops in order.
#pragma once

#include <atomic>
#include <deque>
#include <memory>

#include "server/tf_ps/contexts.h"

namespace tensoryard::tf_ps {

// The queue of one Enqueue or StreamingEnqueue call. The call sends batches of items, such as
// running an op, storing a tensor or defining a function, and the lane runs one item at a time.
//
// A lane has no thread. The thread that adds a batch to an idle lane, or that finishes an item,
// becomes the "driver" and starts the next item. A waiting item therefore blocks no thread and no
// other lane.
//
// Once an item fails, all later batches end with its error, and no later item runs unless the error
// was a cancellation. On a stream, the failure of an op without outputs is instead held in the
// context for a later call to report. Thread-safe.
class Lane : public std::enable_shared_from_this<Lane> {
 public:
  // How long a function may keep running after its client has gone.
  static constexpr std::chrono::seconds kGrace{2};

  Lane(Contexts& contexts, Caller caller, bool is_stream)
      : contexts_(contexts), caller_(std::move(caller)), is_stream_(is_stream) {}

  // Queues a batch. Calls to Add must not overlap. `done` runs once, in the order of the batches,
  // and `batch` and `reply` must stay valid until then.
  void Add(const eager::Batch& batch, eager::BatchReply& reply, Callback<absl::Status> done);
  // Queues an error in place of a batch that could not be parsed.
  void AddFailure(const absl::Status& status, Callback<absl::Status> done);

  // Tells the context that the stream was cut off, so its last batches may have been lost.
  void NoteBreak();
  // Call when the client has gone. A client exits without waiting for its last writes, so queued
  // items still run, but any wait is cancelled.
  void Abandon();
  void AbandonOn(const Cancellation& cancellation);

 private:
  struct Entry {
    absl::StatusOr<ContextPtr> context;
    const eager::Batch& batch;
    eager::BatchReply* reply;
    Callback<absl::Status> done;
    int items_begun = 0;
    int items_finished = 0;  // How many items have been reported to OpOrder::Finish.
  };

  void Push(Entry entry);
  // Runs items until one will finish later, or none remain. Moves to the pool after a long run.
  void Drive();
  void Start(const ContextPtr& context, const eager::Item& item, eager::BatchReply::Result& result,
             const Callback<absl::Status>& done);
  absl::Status Store(Context& context, const eager::Item::Tensors& tensors) const;
  void RunOperation(const ContextPtr& context, const eager::Operation& operation,
                    eager::BatchReply::Result& result, const Callback<absl::Status>& done);
  std::shared_ptr<Step> NewStep(Context& context, bool is_plain_op);
  // Returns the status to report for an item without outputs. On a stream, an error is held in the
  // context instead, and the result is OK.
  absl::Status Defer(Context& context, const absl::Status& status) const;
  void NoteDropped(const Entry& entry) const;

  void NoteWait();
  static void FinishItems(Entry& entry, int count);

  Contexts& contexts_;
  const Host& host_ = contexts_.host();
  const Caller caller_;
  const bool is_stream_;
  // Only Add writes these two, under mu_.
  ContextPtr last_context_;
  uint64_t view_id_ = 0;

  // Only the driver uses these two.
  absl::Status failure_;
  // No more items run. A cancelled wait does not set this, so the writes behind it still run.
  bool is_halted_ = false;
  std::atomic<int> parties_ = 0;

  Mutex mu_;
  std::deque<Entry> entries_ ABSL_GUARDED_BY(mu_);
  bool is_driven_ ABSL_GUARDED_BY(mu_) = false;
  bool has_failed_ ABSL_GUARDED_BY(mu_) = false;
  bool is_waiting_ ABSL_GUARDED_BY(mu_) = false;
  std::weak_ptr<Step> step_ ABSL_GUARDED_BY(mu_);
  bool step_is_plain_op_ ABSL_GUARDED_BY(mu_) = false;
  Instant end_of_grace_ ABSL_GUARDED_BY(mu_) = kNever;
};

}  // namespace tensoryard::tf_ps
