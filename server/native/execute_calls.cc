#include "server/native/execute_calls.h"

#include <deque>
#include <utility>

#include "absl/container/flat_hash_map.h"
#include "server/native/execute_request.h"
#include "server/rpc/stream.h"
#include "tensor/framing.h"
#include "tensoryard/v1/service.pb.h"

namespace tensoryard {
namespace {

class StreamExecute final : public OpenStream {
 public:
  StreamExecute(const Backend& backend, grpc::CallbackServerContext& context)
      : OpenStream(backend.calls, context),
        backend_(backend),
        max_unread_bytes_(std::min<int64_t>(64 << 20, backend.manager.budget().limit() / 32)) {
    const absl::Status entered = backend.calls.Enter(*this);
    Advance([&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_) {
      input_ended_ |= !entered.ok();
      ending_.Update(entered);
    });
  }

 private:
  struct Running {
    std::shared_ptr<Cancellation> cancellation;
    bool waits = false;
  };

  // Reading pauses at any of these limits, so a client that does not read cannot pile up replies.
  // Requests that can wait do not count, since a later one may be what they wait for.
  static constexpr size_t kMaxUnanswered = 1024;
  // Of requests that only read. Each may yet become a whole message, and the spare room holds four.
  static constexpr size_t kMaxRunningReads = 3;

  void OnReadDone(bool ok) override {
    const absl::Status status = ok ? Dispatch() : absl::OkStatus();
    Advance([&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_) {
      reading_ = false;
      input_ended_ |= !ok || !status.ok();
      ending_.Update(status);
    });
  }

  absl::Status Dispatch() {
    TY_ASSIGN_OR_RETURN(AccessPtr access, backend_.gate.Identify(authorization_));
    ExecuteRequest request(backend_, std::move(access));
    TY_RETURN_IF_ERROR(request.Parse(incoming_));
    const uint64_t tag = request.tag();
    const Running running = {request.MakeCancellation(deadline_), request.waits()};
    const bool only_reads = !running.waits && !request.writes();
    {
      const MutexLock lock(mu_);
      if (is_stopping_) return absl::OkStatus();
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
    request.Run(running.cancellation, [this, tag, waits = running.waits, only_reads,
                                       has_id = request.has_id()](ExecuteRequest::Reply reply) {
      Advance([&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_) {
        running_.erase(tag);
        waiting_ -= waits;
        reads_ -= only_reads;
        // One that can be sent again learns from the stream's end that it should be.
        if (output_ended_ || (has_id && absl::IsUnavailable(reply.status) && is_stopping_)) return;
        unread_bytes_ += reply.message.Length();
        replies_.emplace_back().Swap(&reply.message);
      });
    });
    return absl::OkStatus();
  }

  void Stop() override {
    Advance([&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_) {
      is_stopping_ = input_ended_ = true;
      ending_.Update(CheckServing(Phase::kStopping));
      for (const auto& [tag, running] : running_) {
        if (running.waits) running.cancellation->Cancel();
      }
    });
  }

  void OnWriteDone(bool ok) override {
    Advance([&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_) {
      writing_ = false;
      NoteSent();
      unread_bytes_ -= outgoing_bytes_;
      outgoing_.Clear();
      if (!ok) Abandon();
    });
  }

  void OnCancel() override {
    Advance([&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_) { Abandon(); });
  }

  void Abandon() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_) {
    input_ended_ = output_ended_ = true;
    replies_.clear();
    for (const auto& [tag, running] : running_) running.cancellation->Cancel();
  }

  // Runs `update` under the lock, then starts whatever has become possible. gRPC may react on
  // this thread, so it is called unlocked; the flags keep the reactor alive until then.
  template <typename Update>
  void Advance(Update update) {
    bool write = false;
    bool read = false;
    std::optional<grpc::Status> finish;
    {
      const MutexLock lock(mu_);
      [&]() ABSL_NO_THREAD_SAFETY_ANALYSIS { update(); }();
      if (!writing_ && !replies_.empty()) {
        write = writing_ = true;
        outgoing_.Swap(&replies_.front());
        outgoing_bytes_ = outgoing_.Length();
        replies_.pop_front();
        NoteSending(outgoing_bytes_);
      }
      if (!reading_ && !input_ended_ &&
          running_.size() - waiting_ + replies_.size() < kMaxUnanswered &&
          reads_ < kMaxRunningReads && unread_bytes_ < max_unread_bytes_) {
        read = reading_ = true;
        ++starting_reads_;
      }
      if (input_ended_ && (!reading_ || is_stopping_) && starting_reads_ == 0 && !writing_ &&
          running_.empty() && !std::exchange(finished_, true)) {
        finish = ToGrpc(ending_);
      }
    }
    if (write) StartWrite(&outgoing_);
    if (read) {
      StartRead(&incoming_);
      return NoteReadStarted();
    }
    if (finish) Finish(*finish);
  }

  // A stream that is stopping ends with a read still open, but not with one that is yet to start.
  void NoteReadStarted() {
    Advance([&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_) { --starting_reads_; });
  }

  const Backend& backend_;
  const absl::string_view authorization_ = Gate::AuthorizationOf(context_);
  const std::chrono::system_clock::time_point deadline_ = context_.deadline();
  const size_t max_unread_bytes_;
  grpc::ByteBuffer incoming_;  // gRPC's while reading_.
  grpc::ByteBuffer outgoing_;  // gRPC's while writing_.

  Mutex mu_;
  absl::flat_hash_map<uint64_t, Running> running_ ABSL_GUARDED_BY(mu_);
  size_t waiting_ ABSL_GUARDED_BY(mu_) = 0;  // Of running_, those that can wait.
  size_t reads_ ABSL_GUARDED_BY(mu_) = 0;    // And those that only read.
  std::deque<grpc::ByteBuffer> replies_ ABSL_GUARDED_BY(mu_);
  size_t outgoing_bytes_ ABSL_GUARDED_BY(mu_) = 0;
  size_t unread_bytes_ ABSL_GUARDED_BY(mu_) = 0;  // Of replies_ and outgoing_.
  absl::Status ending_ ABSL_GUARDED_BY(mu_);
  int starting_reads_ ABSL_GUARDED_BY(mu_) = 0;
  bool reading_ ABSL_GUARDED_BY(mu_) = false;
  bool writing_ ABSL_GUARDED_BY(mu_) = false;
  bool input_ended_ ABSL_GUARDED_BY(mu_) = false;
  bool output_ended_ ABSL_GUARDED_BY(mu_) = false;
  bool is_stopping_ ABSL_GUARDED_BY(mu_) = false;
  bool finished_ ABSL_GUARDED_BY(mu_) = false;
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
    if (!finished_) StartWrite(&bytes_);  // gRPC only notes it until the handler returns.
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
    call.reply_bytes().Swap(&reply.message);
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
