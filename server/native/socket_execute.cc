#include "server/native/socket_execute.h"

#include <sys/epoll.h>
#include <sys/socket.h>

#include "base/log.h"
#include "base/text.h"
#include "server/net/address.h"

namespace tensoryard {
namespace {

constexpr char kMethod[] = "ExecuteStream";
// How long a new connection has to present its token and start a request.
constexpr std::chrono::seconds kGreetingTime(5);
// Requests up to this size do not count against Params::buffers, so they work when that is full.
constexpr int64_t kSmallBytes = 16 << 10;
// Requests above this size are copied and parsed on the pool, so that they delay no small request.
constexpr int64_t kLargeBytes = 16 << 20;

}  // namespace

SocketExecute::SocketExecute(const Params& params, int socket)
    : params_(params),
      socket_(socket),
      call_(socket, std::bind_front(&SocketExecute::MakeRoom, this)) {
  has_ended_ = !call_.StartAsServer().ok();
}

SocketExecute::~SocketExecute() { params_.backend.calls.Leave(*this); }

bool SocketExecute::Step() {
  std::optional<Tensor> bytes;
  absl::StatusOr<AccessPtr> access = AccessPtr();
  bool must_enter = false;
  {
    const MutexLock lock(mu_);
    watched_ = 0;
    silent_since_ = kNever;
    has_pinged_ = false;
    if (!has_ended_) Settle(call_.Advance());
    if (has_ended_) return running_.has_value();
    must_enter = is_admitted_ && !std::exchange(has_entered_, true);
    if (!is_replying_) bytes = call_.Take();
    if (bytes) {
      NoteSent();
      running_.emplace();
      access = params_.backend.gate.Identify(call_.headers().authorization);
    }
  }
  const Backend& backend = params_.backend;
  const absl::Status entered = must_enter ? backend.calls.Enter(*this) : absl::OkStatus();
  // The call may have entered just after OpenCalls::StopAll ran.
  if (must_enter && backend.gate.phase() == Phase::kStopping) Stop();
  if (!entered.ok()) access = entered;
  if (bytes && bytes->size() > kLargeBytes) {
    backend.manager.pool().ScheduleLong(
        "large requests", [this, large = *std::exchange(bytes, {}), access]() mutable {
          Run(std::move(large), access);
        });
  } else if (bytes) {
    Run(*std::move(bytes), access);
  }
  const MutexLock lock(mu_);
  Settle(entered);
  Watch();
  return true;
}

absl::StatusOr<Tensor> SocketExecute::MakeRoom(int64_t bytes) {
  const Backend& backend = params_.backend;
  if (!is_admitted_) {
    if (call_.headers().path != kExecuteStreamPath) return Invalid("it must call %s", kMethod);
    const absl::Status status = backend.gate.Admit(call_.headers().authorization, kMethod).status();
    if (!status.ok()) backend.activity.OnCallError(kMethod, status.code());
    TY_RETURN_IF_ERROR(status);
    is_admitted_ = true;
  }
  if (bytes > backend.max_message_bytes)
    return MessageTooLarge("request", bytes, backend.max_message_bytes);
  if (bytes <= kSmallBytes) return Tensor::Allocate(DType::kUint8, {bytes});
  NoteSending(bytes);  // A request gets as long to arrive as a reply gets to be read.
  return Tensor::Allocate(DType::kUint8, {bytes}, {.budget = &params_.buffers});
}

void SocketExecute::Run(Tensor bytes, const absl::StatusOr<AccessPtr>& access) {
  const absl::Status status = Start(std::move(bytes), access);
  if (status.ok()) return;
  const MutexLock lock(mu_);
  running_.reset();
  Settle(status);
  Watch();
}

// Parses and starts a request. If this returns OK, Finish is called once, on any thread.
absl::Status SocketExecute::Start(Tensor bytes, const absl::StatusOr<AccessPtr>& access) {
  TY_RETURN_IF_ERROR(access.status());
  ExecuteRequest request(params_.backend, *access);
  TY_RETURN_IF_ERROR(request.Parse(std::exchange(bytes, {})));
  if (request.is_cancel()) return Invalid("it has no request to cancel");
  const Running running = {request.MakeCancellation(std::chrono::system_clock::time_point::max()),
                           request.waits()};
  {
    const MutexLock lock(mu_);
    running_ = running;
    Settle(absl::OkStatus());
  }
  request.Run(running.cancellation, [this](const ExecuteRequest::Reply& reply) { Finish(reply); });
  return absl::OkStatus();
}

void SocketExecute::Finish(const ExecuteRequest::Reply& reply) {
  const MutexLock lock(mu_);
  running_.reset();
  is_replying_ = !has_ended_ && !(is_stopping_ && reply.may_be_put_off);
  if (is_replying_) NoteSending(reply.message->Length());
  Settle(is_replying_ ? call_.Send(*reply.message) : absl::OkStatus());
  if (is_replying_ && !has_ended_) NoteUnread(reply.message->Length());
  // Release the reply's tensors before the next request can arrive and find them still held.
  reply.message->Clear();
  Watch();
}

void SocketExecute::CheckPulse() {
  const MutexLock lock(mu_);
  if (has_ended_) return;
  const Instant now = Now();
  silent_since_ = std::min(silent_since_, now);
  if (!is_admitted_ && now - opened_ > kGreetingTime) {
    Settle(absl::UnavailableError("it has sent no request"));
  } else if (now - silent_since_ >= params_.patience) {
    Settle(absl::UnavailableError("it answers no ping"));
  } else if (now - silent_since_ >= params_.patience / 2 && !std::exchange(has_pinged_, true)) {
    Settle(call_.Ping());
    Watch();
  }
}

void SocketExecute::Stop() {
  const MutexLock lock(mu_);
  is_stopping_ = true;
  Settle(absl::OkStatus());
}

void SocketExecute::Drop() {
  const MutexLock lock(mu_);
  Settle(absl::UnavailableError("the daemon has dropped it"));
}

std::string SocketExecute::client_address() const { return PeerOf(socket_); }

void SocketExecute::Settle(const absl::Status& status) {
  if (is_replying_ && !call_.is_sending()) {
    is_replying_ = false;
    NoteSent();
    NoteUnread(0);
  }
  if (is_replying_) {
    const size_t left = call_.unsent_bytes();
    if (std::exchange(unsent_bytes_, left) != left) NoteProgress();
  }
  const bool is_done = is_stopping_ && !running_ && !is_replying_;
  if (!has_ended_ && (!status.ok() || is_done || !call_.CheckOpen().ok())) {
    if (!status.ok()) LogDebug("a client's stream has ended: %s", Printable(status.message()));
    has_ended_ = true;
    call_.DiscardUnsent();
    NoteUnread(0);
    shutdown(socket_, SHUT_RDWR);  // Triggers an epoll event, whose Step reports the end.
  }
  if (running_ && running_->cancellation != nullptr &&
      (has_ended_ || (is_stopping_ && running_->waits))) {
    running_->cancellation->Cancel();
  }
}

void SocketExecute::Watch() {
  const uint32_t wanted = call_.awaited().events == POLLOUT ? EPOLLOUT : EPOLLIN;
  if (std::exchange(watched_, wanted) == wanted) return;
  epoll_event event = {.events = wanted | EPOLLONESHOT, .data = {.fd = socket_}};
  epoll_ctl(params_.epoll, EPOLL_CTL_MOD, socket_, &event);
}

}  // namespace tensoryard
