// Base classes for streaming RPCs on gRPC's callback API.
#pragma once

#include <algorithm>
#include <deque>

#include "absl/functional/function_ref.h"
#include "grpcpp/server_context.h"
#include "grpcpp/support/server_callback.h"
#include "server/rpc/service.h"
#include "server/rpc/status_conversion.h"

namespace tensoryard {

// A stream that a subclass may register in OpenCalls. When gRPC is done with the stream, it
// unregisters and deletes itself.
class OpenStream : public ByteStream, public OpenCalls::Call {
 protected:
  OpenStream(OpenCalls& calls, grpc::CallbackServerContext& context)
      : calls_(calls), context_(context) {}

  void OnDone() override {
    calls_.Leave(*this);
    delete this;
  }

  OpenCalls& calls_;
  grpc::CallbackServerContext& context_;

 private:
  void Drop() final { context_.TryCancel(); }
  std::string client_address() const final { return PeerAddress(context_); }
};

// A bidirectional stream of requests and replies. This class reads, writes and finishes the call; a
// subclass runs the requests, and may answer them later on any thread.
//
// Reading pauses while too many reply bytes are unsent, or while WantsMore is false. The stream
// finishes, and is deleted, only when IsIdle says that no request is running. Change state only
// through Advance, so that the stream notices.
class ReplyingStream : public OpenStream {
 protected:
  ReplyingStream(OpenCalls& calls, grpc::CallbackServerContext& context, const MemoryBudget& budget)
      : OpenStream(calls, context),
        max_held_bytes_(std::min<int64_t>(64 << 20, budget.limit() / 32)) {}

  // Registers the stream in OpenCalls and starts reading. Call last in the subclass's constructor.
  void Open();
  // Runs `update` under mu_, then starts any read or write that has become possible, or finishes
  // the stream. The stream may be deleted by the time this returns.
  void Advance(absl::FunctionRef<void()> update);

  // Queues `reply` for sending and takes its bytes. Does nothing if the client has gone.
  void Reply(grpc::ByteBuffer& reply) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  // Stops accepting requests. The stream finishes with `status` once the running ones are answered,
  // without waiting for the client to close its side.
  void EndEarly(const absl::Status& status) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  bool ends_early() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_) { return ends_early_; }
  size_t unread_replies() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_) { return replies_.size(); }
  size_t max_held_bytes() const { return max_held_bytes_; }

  mutable Mutex mu_;

 private:
  // Starts a request. Called for one request at a time, without mu_. It must start nothing if
  // ends_early() is true. An error ends the stream with that status.
  virtual absl::Status Dispatch(grpc::ByteBuffer& request) = 0;
  virtual bool WantsMore() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_) = 0;
  virtual bool IsIdle() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_) = 0;
  virtual void CancelRequests(bool only_waits) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_) = 0;

  void OnReadDone(bool ok) final;
  void OnWriteDone(bool ok) final;
  void OnCancel() final;
  void Stop() final;
  void Abandon() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);

  const size_t max_held_bytes_;
  grpc::ByteBuffer incoming_;  // Owned by gRPC while reading_.
  grpc::ByteBuffer outgoing_;  // Owned by gRPC while writing_.

  std::deque<grpc::ByteBuffer> replies_ ABSL_GUARDED_BY(mu_);
  size_t outgoing_bytes_ ABSL_GUARDED_BY(mu_) = 0;
  size_t unread_bytes_ ABSL_GUARDED_BY(mu_) = 0;  // The total size of replies_ and outgoing_.
  absl::Status ending_ ABSL_GUARDED_BY(mu_);
  int starting_reads_ ABSL_GUARDED_BY(mu_) = 0;
  bool reading_ ABSL_GUARDED_BY(mu_) = false;
  bool writing_ ABSL_GUARDED_BY(mu_) = false;
  bool input_ended_ ABSL_GUARDED_BY(mu_) = false;
  bool output_ended_ ABSL_GUARDED_BY(mu_) = false;
  bool ends_early_ ABSL_GUARDED_BY(mu_) = false;
  bool finished_ ABSL_GUARDED_BY(mu_) = false;
};

// A stream that ends at once.
class RefusedStream final : public ByteStream {
 public:
  explicit RefusedStream(const absl::Status& status) { Finish(ToGrpc(status)); }

 private:
  void OnDone() override { delete this; }
};

}  // namespace tensoryard
