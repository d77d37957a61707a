#include "server/native/execute_calls.h"

#include <utility>

#include "absl/container/flat_hash_map.h"
#include "server/native/execute_request.h"
#include "server/rpc/stream.h"
#include "tensoryard/v1/service.pb.h"
#include "wire/framing.h"

namespace tensoryard {
namespace {

class StreamExecute final : public ReplyingStream {
 public:
  StreamExecute(const Backend& backend, grpc::CallbackServerContext& context)
      : ReplyingStream(backend.calls, context, backend.manager.budget()), backend_(backend) {
    Open();
  }

 private:
  struct Running {
    std::shared_ptr<Cancellation> cancellation;
    bool waits = false;
  };

  // Reading pauses at either of these limits, so a client that does not read cannot pile up
  // replies. Requests that can wait do not count, since they may be waiting for a later request on
  // this stream.
  static constexpr size_t kMaxUnanswered = 1024;
  // Limits read-only requests. Each may produce a reply of the maximum size, and the spare room
  // holds at most four such replies.
  static constexpr size_t kMaxRunningReads = 3;

  absl::Status Dispatch(grpc::ByteBuffer& bytes) override {
    TY_ASSIGN_OR_RETURN(AccessPtr access, backend_.gate.Identify(authorization_));
    ExecuteRequest request(backend_, std::move(access), peer_);
    TY_RETURN_IF_ERROR(request.Parse(bytes));
    const uint64_t tag = request.tag();
    const Running running = {request.MakeCancellation(deadline_), request.waits()};
    const bool only_reads = !running.waits && !request.writes();
    {
      const MutexLock lock(mu_);
      if (ends_early()) return absl::OkStatus();
      if (request.is_cancel()) {
        if (const auto found = running_.find(tag); found != running_.end())
          found->second.cancellation->Cancel();
        return absl::OkStatus();
      }
      if (!running_.emplace(tag, running).second) {
        return Invalid("tag %d belongs to a request that is still in flight", tag);
      }
      waiting_ += running.waits;
      reads_ += only_reads;
    }
    request.Run(running.cancellation,
                [this, tag, waits = running.waits, only_reads](ExecuteRequest::Reply reply) {
                  Advance([&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_) {
                    running_.erase(tag);
                    waiting_ -= waits;
                    reads_ -= only_reads;
                    if (!reply.may_be_put_off || !ends_early()) Reply(*reply.message);
                  });
                });
    return absl::OkStatus();
  }

  bool WantsMore() const override ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_) {
    return running_.size() - waiting_ + unread_replies() < kMaxUnanswered &&
           reads_ < kMaxRunningReads;
  }
  bool IsIdle() const override ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_) { return running_.empty(); }
  void CancelRequests(bool only_waits) override ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_) {
    for (const auto& [tag, running] : running_) {
      if (running.waits || !only_waits) running.cancellation->Cancel();
    }
  }

  const Backend& backend_;
  const absl::string_view authorization_ = Gate::AuthorizationOf(context_);
  const std::string peer_ = Gate::PeerOf(context_);
  const std::chrono::system_clock::time_point deadline_ = context_.deadline();

  absl::flat_hash_map<uint64_t, Running> running_ ABSL_GUARDED_BY(mu_);
  size_t waiting_ ABSL_GUARDED_BY(mu_) = 0;  // How many of running_ can wait.
  size_t reads_ ABSL_GUARDED_BY(mu_) = 0;    // How many of running_ only read.
};

// Holds a scope open for as long as its call lasts.
class ScopeCall final : public OpenStream {
 public:
  ScopeCall(const Backend& backend, grpc::CallbackServerContext& context)
      : OpenStream(backend.calls, context), manager_(backend.manager) {
    if (const absl::Status entered = backend.calls.Enter(*this); !entered.ok()) {
      End(entered);
      return;
    }
    response_.set_scope(manager_.OpenScope());
    EncodeFrame(response_, {}, bytes_);
    const MutexLock lock(mu_);
    // Safe under the lock: gRPC only queues the write until the handler returns.
    if (!finished_) StartWrite(&bytes_);
  }
  ~ScopeCall() override { manager_.CloseScope(response_.scope()); }

 private:
  void OnCancel() override { End(absl::CancelledError()); }
  void Stop() override { End(CheckServing(Phase::kStopping)); }

  void End(const absl::Status& status) {
    {
      const MutexLock lock(mu_);
      if (std::exchange(finished_, true)) return;
    }
    Finish(ToGrpc(status));
  }

  ResourceManager& manager_;
  Mutex mu_;
  bool finished_ ABSL_GUARDED_BY(mu_) = false;
  v1::OpenScopeResponse response_;
  grpc::ByteBuffer bytes_;
};

}  // namespace

absl::Status ServeExecute(const Backend& backend, UnaryCall& call) {
  ExecuteRequest request(backend, call.access());
  TY_RETURN_IF_ERROR(request.Parse(call.request_bytes()));
  const std::shared_ptr<Cancellation> cancellation = request.MakeCancellation(call.deadline());
  TY_RETURN_IF_ERROR(call.Open(cancellation, request.waits()));
  request.Run(cancellation, [&call](ExecuteRequest::Reply reply) {
    if (reply.failed_op) call.AddTrailer("tensoryard-failed-op", std::to_string(*reply.failed_op));
    call.reply_bytes().Swap(reply.message.get());
    call.End(reply.status);
  });
  return call.Later();
}

ByteStream* StartExecuteStream(const Backend& backend, grpc::CallbackServerContext& context) {
  return new StreamExecute(backend, context);
}

ByteStream* StartScope(const Backend& backend, grpc::CallbackServerContext& context) {
  return new ScopeCall(backend, context);
}

}  // namespace tensoryard
