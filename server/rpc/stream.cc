#include "server/rpc/stream.h"

#include <optional>

namespace tensoryard {

void ReplyingStream::Open() {
  const absl::Status entered = calls_.Enter(*this);
  Advance([&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_) {
    if (!entered.ok()) EndEarly(entered);
  });
}

void ReplyingStream::Reply(grpc::ByteBuffer& reply) {
  if (output_ended_) return;
  unread_bytes_ += reply.Length();
  replies_.emplace_back().Swap(&reply);
}

void ReplyingStream::EndEarly(const absl::Status& status) {
  ends_early_ = input_ended_ = true;
  ending_.Update(status);
}

void ReplyingStream::OnReadDone(bool ok) {
  const absl::Status status = ok ? Dispatch(incoming_) : absl::OkStatus();
  Advance([&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_) {
    reading_ = false;
    input_ended_ |= !ok || !status.ok();
    ending_.Update(status);
    // The client may have left before Dispatch registered the request, so cancel again.
    if (output_ended_) CancelRequests(/*only_waits=*/false);
  });
}

void ReplyingStream::OnWriteDone(bool ok) {
  Advance([&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_) {
    writing_ = false;
    NoteSent();
    unread_bytes_ -= outgoing_bytes_;
    outgoing_.Clear();
    if (!ok) Abandon();
  });
}

void ReplyingStream::OnCancel() {
  Advance([&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_) { Abandon(); });
}

void ReplyingStream::Stop() {
  Advance([&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_) {
    EndEarly(CheckServing(Phase::kStopping));
    CancelRequests(/*only_waits=*/true);
  });
}

void ReplyingStream::Abandon() {
  input_ended_ = output_ended_ = true;
  replies_.clear();
  unread_bytes_ = writing_ ? outgoing_bytes_ : 0;
  CancelRequests(/*only_waits=*/false);
}

// gRPC may run a callback on this thread, so it is called after unlocking. writing_ and
// starting_reads_ keep another thread from finishing and deleting the stream in between.
void ReplyingStream::Advance(absl::FunctionRef<void()> update) {
  bool write = false;
  bool read = false;
  std::optional<grpc::Status> finish;
  {
    const MutexLock lock(mu_);
    update();
    if (!writing_ && !replies_.empty()) {
      write = writing_ = true;
      outgoing_.Swap(&replies_.front());
      outgoing_bytes_ = outgoing_.Length();
      replies_.pop_front();
      NoteSending(outgoing_bytes_);
    }
    NoteUnread(unread_bytes_);
    if (write) NoteProgress(outgoing_bytes_);
    if (!reading_ && !input_ended_ && unread_bytes_ < max_held_bytes_ && WantsMore()) {
      read = reading_ = true;
      ++starting_reads_;
    }
    if (input_ended_ && (!reading_ || ends_early_) && starting_reads_ == 0 && !writing_ &&
        IsIdle() && !std::exchange(finished_, true)) {
      finish = ToGrpc(ending_);
    }
  }
  if (write) StartWrite(&outgoing_);
  if (read) {
    StartRead(&incoming_);
    // A stream that ends early may finish with a read pending, but not before StartRead has been
    // called. Check again now that it has.
    return Advance([&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_) { --starting_reads_; });
  }
  if (finish) Finish(*finish);
}

}  // namespace tensoryard
