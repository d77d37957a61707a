#pragma once

#include <atomic>
#include <deque>
#include <memory>

#include "server/tf_ps/contexts.h"

namespace tensoryard::tf_ps {

// Carries out the batches of one call, item by item. An item that waits holds up no thread and no
// other lane. After the first failure nothing runs, and every batch ends with that. Thread-safe.
class Lane : public std::enable_shared_from_this<Lane> {
 public:
  // How long the functions of a client that has gone may still run.
  static constexpr std::chrono::seconds kGrace{2};

  Lane(Contexts& contexts, Caller caller, bool is_stream)
      : contexts_(contexts), caller_(std::move(caller)), is_stream_(is_stream) {}

  // One call at a time. Calls `done` once, in order, and the messages must last until then.
  void Add(const eager::Batch& batch, eager::BatchReply& reply, Callback<absl::Status> done);
  // In place of a batch that could not be read.
  void AddFailure(const absl::Status& status, Callback<absl::Status> done);

  // For when a stream has been cut off, so that its last batches may never have come.
  void NoteBreak();
  // For when the client has gone, as it does at exit without waiting for its last writes. They
  // still run, but nothing waits any more.
  void Abandon();
  void AbandonOn(const Cancellation& cancellation);

 private:
  struct Entry {
    absl::StatusOr<ContextPtr> context;
    const eager::Batch& batch;
    eager::BatchReply* reply;
    Callback<absl::Status> done;
    int items_begun = 0;
    int items_finished = 0;  // As far as the context's order knows.
  };

  void Push(Entry entry);
  // Runs items until one is left to finish later, or none remain.
  void Drive();
  void Start(const ContextPtr& context, const eager::Item& item, eager::BatchReply::Result& result,
             const Callback<absl::Status>& done);
  absl::Status Store(Context& context, const eager::Item::Tensors& tensors) const;
  void RunOperation(const ContextPtr& context, const eager::Operation& operation,
                    eager::BatchReply::Result& result, const Callback<absl::Status>& done);
  std::shared_ptr<Step> NewStep(Context& context, bool is_plain_op);
  // What to answer for an item without outputs.
  absl::Status Defer(Context& context, const absl::Status& status) const;
  void NoteDropped(const Entry& entry) const;

  void NoteWait();
  static void FinishItems(Entry& entry, int count);

  Contexts& contexts_;
  const Host& host_ = contexts_.host();
  const Caller caller_;
  const bool is_stream_;
  // Only Add changes these, under the lock.
  ContextPtr last_context_;
  uint64_t view_id_ = 0;

  // These are the driver's.
  absl::Status failure_;
  bool is_halted_ = false;  // A wait that was abandoned does not take the writes behind it along.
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
