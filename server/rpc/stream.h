#pragma once

#include <algorithm>
#include <deque>

#include "absl/functional/function_ref.h"
#include "grpcpp/server_context.h"
#include "grpcpp/support/server_callback.h"
#include "server/rpc/service.h"
#include "server/rpc/status_conversion.h"

namespace tensoryard {

// A stream that may enter the open calls. It leaves them and deletes itself when it is done.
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
  std::string client_host() const final { return PeerHost(context_); }
};

// A stream of requests and their replies. It stops reading while its client does, and ends only
// once every request that it has taken on is done.
class ReplyingStream : public OpenStream {
 protected:
  ReplyingStream(OpenCalls& calls, grpc::CallbackServerContext& context, const MemoryBudget& budget)
      : OpenStream(calls, context),
        max_held_bytes_(std::min<int64_t>(64 << 20, budget.limit() / 32)) {}

  // For the end of a subclass's constructor.
  void Open();
  // Runs `update` under the lock, then starts whatever has become possible. That may be the
  // stream's end.
  void Advance(absl::FunctionRef<void()> update);

  // Takes the bytes of `reply`.
  void Reply(grpc::ByteBuffer& reply) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  // Takes no further request, and does not wait for the client to send its last.
  void EndEarly(const absl::Status& status) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  bool ends_early() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_) { return ends_early_; }
  size_t unread_replies() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_) { return replies_.size(); }
  size_t max_held_bytes() const { return max_held_bytes_; }

  mutable Mutex mu_;

 private:
  // One request at a time. It must take none on if the stream ends early. A failure is the
  // stream's.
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
  grpc::ByteBuffer incoming_;  // gRPC's while reading_.
  grpc::ByteBuffer outgoing_;  // gRPC's while writing_.

  std::deque<grpc::ByteBuffer> replies_ ABSL_GUARDED_BY(mu_);
  size_t outgoing_bytes_ ABSL_GUARDED_BY(mu_) = 0;
  size_t unread_bytes_ ABSL_GUARDED_BY(mu_) = 0;  // Of replies_ and outgoing_.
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
