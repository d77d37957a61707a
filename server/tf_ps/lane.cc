#include "server/tf_ps/lane.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "base/log.h"
#include "base/text.h"
#include "server/tf_ps/values.h"

namespace tensoryard::tf_ps {
namespace {

constexpr int kItemsPerTurn = 64;

std::optional<int64_t> OpIdOf(const eager::Item& item) {
  if (item.has_run()) return item.run().id();
  return item.has_store() ? std::optional(item.store().op_id()) : std::nullopt;
}

int64_t CostOf(const eager::Item& item) {
  int64_t bytes = tf_ps::CostOf(item.run()) + std::ssize(item.define().function());
  for (const graph::Tensor& tensor : item.store().tensors()) bytes += tf_ps::CostOf(tensor);
  return bytes;
}

// Logs an op's error, at a limited rate. A streaming client often shows only that something failed.
void Log(const absl::Status& status) {
  static std::atomic<Instant> next_line;
  if (absl::IsCancelled(status) || Now() < next_line.load()) return;
  next_line = Now() + std::chrono::milliseconds(100);
  LogWarning("an op from TensorFlow failed: %s", Printable(Truncate(status.message(), 2000)));
}

}  // namespace

void Lane::Add(const eager::Batch& batch, eager::BatchReply& reply, Callback<absl::Status> done) {
  if (static_cast<size_t>(batch.items_size()) > kMaxOpsPerRequest) {
    return AddFailure(Invalid("a request may have at most %d items, got %d", kMaxOpsPerRequest,
                              batch.items_size()),
                      std::move(done));
  }
  absl::StatusOr<ContextPtr> context = contexts_.Find(batch.context_id());
  if (!context.ok())
    return Push({context, eager::Batch::default_instance(), nullptr, std::move(done)});
  if (is_stream_ && last_context_ != *context) {
    (*context)->order().NoteStream();
    const MutexLock lock(mu_);
    last_context_ = *context;
    view_id_ = last_context_->view_id();
  }
  for (const eager::Item& item : batch.items()) {
    if (const auto id = OpIdOf(item)) (*context)->order().Receive(*id);
  }
  Push({std::move(context), batch, &reply, std::move(done)});
}

void Lane::AddFailure(const absl::Status& status, Callback<absl::Status> done) {
  if (last_context_ != nullptr) last_context_->HoldError(status);
  Push({status, eager::Batch::default_instance(), nullptr, std::move(done)});
}

void Lane::Push(Entry entry) {
  {
    const MutexLock lock(mu_);
    Entry& added = entries_.emplace_back(std::move(entry));
    if (is_waiting_) FinishItems(added, added.batch.items_size());
    if (std::exchange(is_driven_, true)) return;
  }
  Drive();
}

void Lane::Drive() {
  const std::shared_ptr<Lane> self = shared_from_this();
  for (int turn = 0; turn < kItemsPerTurn; ++turn) {
    Entry* entry = nullptr;
    {
      const MutexLock lock(mu_);
      is_waiting_ = false;
      if (entries_.empty()) {
        is_driven_ = false;
        return;
      }
      entry = &entries_.front();
      failure_.Update(entry->context.status());
      is_halted_ |= !entry->context.ok();
      has_failed_ = is_halted_;
      if (is_halted_) NoteDropped(*entry);
      FinishItems(*entry, is_halted_ ? entry->batch.items_size() : entry->items_begun);
    }
    if (is_halted_ || entry->items_begun == entry->batch.items_size()) {
      const Callback<absl::Status> done = std::move(entry->done);
      {
        const MutexLock lock(mu_);
        entries_.pop_front();
      }
      done(failure_);
      continue;
    }
    // The item's completion races with this thread. Whichever comes second drives the lane on.
    parties_ = 2;
    const eager::Item& item = entry->batch.items(entry->items_begun++);
    host_.Run(CostOf(item), [self, entry, &item] {
      self->Start(*entry->context, item, *entry->reply->add_results(),
                  [self](const absl::Status& status) {
                    if (!status.ok() && self->is_stream_) Log(status);
                    self->failure_.Update(status);
                    self->is_halted_ = !status.ok() && !absl::IsCancelled(status);
                    if (self->parties_.fetch_sub(1) == 1) self->Drive();
                  });
    });
    if (parties_.fetch_sub(1) != 1) return;
  }
  host_.manager.pool().Schedule([self] { self->Drive(); });
}

void Lane::Start(const ContextPtr& context, const eager::Item& item,
                 eager::BatchReply::Result& result, const Callback<absl::Status>& done) {
  absl::Status status;
  switch (item.kind_case()) {
    case eager::Item::kRun:
      return RunOperation(context, item.run(), result, done);
    case eager::Item::kStore:
      status = Store(*context, item.store());
      break;
    case eager::Item::kRelease:
      context->Release(item.release());
      break;
    case eager::Item::kDefine:
      status = context->library().Define(item.define().function());
      for (const std::string& function : item.define().library().functions())
        status.Update(context->library().Define(function));
      // Ignore errors on a stream: most functions sent there never run here, and calling one that
      // is missing fails with its name.
      if (is_stream_) status = absl::OkStatus();
      break;
    case eager::Item::kUndefine:
      context->library().Undefine(item.undefine().name());
      break;
    case eager::Item::kEndStep:
      host_.rendezvous->EndStep(item.end_step().step_id(),
                                absl::AbortedError("the step has ended"));
      break;
    case eager::Item::kSync:
      status = context->TakeError();
      break;
    case eager::Item::KIND_NOT_SET:
      status = absl::UnimplementedError(
          "tensoryard does not know this kind of item; it takes no packed handles");
  }
  done(status);
}

absl::Status Lane::Store(Context& context, const eager::Item::Tensors& tensors) const {
  for (int i = 0; i < tensors.tensors_size(); ++i) {
    // Check for room first, since keeping even a decoding error takes memory.
    if (const absl::Status room = host_.manager.budget().CheckHolds(0, 0.75); !room.ok())
      return Defer(context, room);
    absl::StatusOr<GraphValue> value = context.workspace().Decode(tensors.tensors(i));
    if (!value.ok() && !is_stream_) return value.status();
    context.Keep(tensors.op_id(), i, std::move(value));
  }
  return absl::OkStatus();
}

void Lane::RunOperation(const ContextPtr& context, const eager::Operation& operation,
                        eager::BatchReply::Result& result, const Callback<absl::Status>& done) {
  const auto run = [this, context, &operation, &result,
                    done](const absl::StatusOr<FunctionPtr>& function) {
    const bool is_silent = operation.is_function() ? function.ok() && (*function)->results.empty()
                                                   : HasNoOutputs(operation.name());
    const auto* call = function.ok() && !operation.is_function()
                           ? std::get_if<OpCall>(&(*function)->nodes.front().action)
                           : nullptr;
    // Prefer to report a held error when the client fetches a value. If a plain op failed with it
    // instead, the client would show only that the op's outputs are missing.
    const bool can_go_on = (call != nullptr && !call->def->waits) || operation.name() == "Identity";
    if (!is_silent && !can_go_on) {
      if (const absl::Status held = context->TakeError(); !held.ok()) return done(held);
    }
    auto finish = [this, context, &operation, &result, done, is_silent](GraphResult outputs) {
      if (!outputs.ok())
        return done(is_silent ? Defer(*context, outputs.status()) : outputs.status());
      AddShapes(*outputs, *result.mutable_shapes());
      for (int i = 0; i < std::ssize(*outputs); ++i)
        context->Keep(operation.id(), i, std::move((*outputs)[i]));
      done(absl::OkStatus());
    };
    if (!function.ok()) return finish(function.status());
    GraphResult inputs = context->InputsOf(operation);
    if (!inputs.ok()) return finish(Annotate(inputs.status(), Quote(operation.name())));
    NewStep(*context, /*is_plain_op=*/call != nullptr)
        ->Run(*function, *std::move(inputs), std::move(finish));
  };
  if (operation.is_function()) return context->library().CompileFunction(operation.name(), run);
  graph::Node node;
  node.set_op(operation.name());
  node.set_name(operation.name());
  *node.mutable_attrs() = operation.attrs();
  run(context->library().Compile(
      [&](Compiler& compiler) { return compiler.CompileNode(node, operation.inputs_size()); }));
}

std::shared_ptr<Step> Lane::NewStep(Context& context, bool is_plain_op) {
  std::shared_ptr<Step> step = context.NewStep(caller_, std::nullopt, [this] { NoteWait(); });
  const MutexLock lock(mu_);
  step_ = step;
  step_is_plain_op_ = is_plain_op;
  if (end_of_grace_ != kNever) step->Abandon(is_plain_op ? kNever : end_of_grace_);
  return step;
}

absl::Status Lane::Defer(Context& context, const absl::Status& status) const {
  if (!is_stream_ || status.ok() || absl::IsCancelled(status)) return status;
  Log(status);
  context.HoldError(Annotate(status, "an earlier op has failed"));
  return absl::OkStatus();
}

// If `entry` has an unstarted op without outputs, holds the lane's failure in the context. The
// client would otherwise assume that the op had run.
void Lane::NoteDropped(const Entry& entry) const {
  if (!is_stream_) return;
  for (int i = entry.items_begun; i < entry.batch.items_size(); ++i) {
    const std::string& op = entry.batch.items(i).run().name();
    if (!HasNoOutputs(op)) continue;
    return (*entry.context)
        ->HoldError(Annotate(failure_, absl::StrCat(Quote(op), " was dropped after a failure")));
  }
}

void Lane::NoteBreak() {
  const MutexLock lock(mu_);
  if (last_context_ != nullptr && !has_failed_) last_context_->NoteBrokenStream(view_id_);
}

void Lane::Abandon() {
  std::shared_ptr<Step> step;
  Instant deadline;
  {
    const MutexLock lock(mu_);
    end_of_grace_ = std::min(end_of_grace_, Now() + kGrace);
    deadline = step_is_plain_op_ ? kNever : end_of_grace_;
    step = step_.lock();
  }
  if (step != nullptr) step->Abandon(deadline);
}

void Lane::AbandonOn(const Cancellation& cancellation) {
  const auto abandon = [weak = weak_from_this()] {
    if (const auto lane = weak.lock()) lane->Abandon();
  };
  cancellation.Watch([&pool = host_.manager.pool(), abandon] { pool.Schedule(abandon); });
  if (!cancellation.Check().ok()) abandon();
}

// The waiting item may depend on a later function's work. Report all queued ops as finished, so
// that OpOrder does not hold that function back and deadlock.
void Lane::NoteWait() {
  const MutexLock lock(mu_);
  is_waiting_ = true;
  for (Entry& entry : entries_) FinishItems(entry, entry.batch.items_size());
}

void Lane::FinishItems(Entry& entry, int count) {
  for (; entry.items_finished < count; ++entry.items_finished) {
    if (const auto id = OpIdOf(entry.batch.items(entry.items_finished)))
      (*entry.context)->order().Finish(*id);
  }
}

}  // namespace tensoryard::tf_ps
