#include "server/native/socket_execute.h"

#include <sys/epoll.h>
#include <sys/socket.h>

#include "absl/strings/str_cat.h"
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
// An area keeps a large grant for one to two of these after its last large message.
constexpr std::chrono::seconds kShrinkPeriod(1);

}  // namespace

SocketExecute::SocketExecute(const Params& params, int socket, std::unique_ptr<TlsSession> tls,
                             std::unique_ptr<DaemonArea> area)
    : params_(params),
      socket_(socket),
      area_(std::move(area)),
      call_(socket, std::bind_front(&SocketExecute::MakeRoom, this), std::move(tls)) {
  has_ended_ = !call_.StartAsServer().ok();
}

SocketExecute::~SocketExecute() {
  params_.backend.calls.Leave(*this);
  // When the daemon stops, the client may still be reading its last reply.
  if (area_ != nullptr && !is_stopping_) area_->Revoke();
}

bool SocketExecute::Step() {
  bool must_enter = false;
  {
    const MutexLock lock(mu_);
    armed_ = 0;
    silent_since_ = kNever;
    has_pinged_ = false;
    if (!has_ended_) Settle(call_.Advance());
    if (has_ended_) return running_.has_value();
    must_enter = is_admitted_ && !std::exchange(has_entered_, true);
  }
  if (must_enter) EnterOpenCalls();
  ++params_.busy_threads;
  Serve();
  --params_.busy_threads;
  return true;
}

void SocketExecute::EnterOpenCalls() {
  const absl::Status entered = params_.backend.calls.Enter(*this);
  // The call may have entered just after OpenCalls::StopAll ran.
  if (params_.backend.gate.phase() == Phase::kStopping) Stop();
  const MutexLock lock(mu_);
  Settle(entered);
}

std::optional<SocketExecute::Arrival> SocketExecute::TakeArrival() {
  if (has_ended_ || running_ || is_replying_ || !has_entered_) return std::nullopt;
  Arrival arrival = {.owner = call_.Take()};
  if (arrival.owner) {
    NoteSent();
    arrival.bytes = arrival.owner->values<uint8_t>();
    if (area_ != nullptr) area_->MakeRoom(arrival.bytes.size());  // For the next one.
  } else if (area_ != nullptr && area_->has_request()) {
    absl::StatusOr<absl::Span<const uint8_t>> bytes = area_->TakeRequest();
    if (!call_.ExpectNone()) bytes = Invalid("a request has come out of turn");
    const int64_t limit = params_.backend.max_message_bytes;
    if (bytes.ok() && std::ssize(*bytes) > limit)
      bytes = MessageTooLarge("request", std::ssize(*bytes), limit);
    if (!bytes.ok()) {
      Settle(bytes.status());
      return std::nullopt;
    }
    arrival.bytes = *bytes;
    silent_since_ = kNever;
    has_pinged_ = false;
  } else {
    return std::nullopt;
  }
  running_ = {.is_from_area = !arrival.owner};
  arrival.access = params_.backend.gate.Identify(call_.headers().authorization);
  return arrival;
}

bool SocketExecute::HasCoreToSpare() const {
  static const int kMostBusy = MachineThreadCount() / 2;
  return params_.busy_threads <= kMostBusy;
}

void SocketExecute::Serve() {
  bool is_watching = false;
  mu_.lock();
  while (true) {
    std::optional<Arrival> arrival = TakeArrival();
    const bool has_run = arrival.has_value();
    if (arrival) {
      // Said before the reply is posted, so that a quick client does not ring for nothing.
      if (!arrival->owner && !is_watched_ && HasCoreToSpare() && spinner_.IsDue())
        area_->set_watched(is_watching = is_watched_ = true);
      mu_.unlock();
      if (std::ssize(arrival->bytes) > kLargeBytes) {
        params_.backend.manager.pool().ScheduleLong(
            "large requests",
            [this, large = *std::move(arrival)]() mutable { Run(std::move(large)); });
      } else {
        Run(*std::move(arrival));
      }
      mu_.lock();
    }
    Arm();
    if (!is_watching) break;
    if (has_run && !running_ && !is_replying_ && !has_ended_ && HasCoreToSpare()) {
      mu_.unlock();
      const bool has_come = spinner_.Await([this] { return area_->has_request(); });
      mu_.lock();
      if (has_come && spinner_.IsDue()) continue;
    }
    // One more round takes a request that was posted just before this.
    area_->set_watched(is_watching = is_watched_ = false);
  }
  mu_.unlock();
}

absl::StatusOr<Tensor> SocketExecute::MakeRoom(int64_t bytes) {
  const Backend& backend = params_.backend;
  if (!is_admitted_) {
    if (call_.headers().path != kExecuteStreamPath) return Invalid("it must call %s", kMethod);
    const absl::Status status = backend.gate.Admit(call_.headers().authorization, kMethod).status();
    if (!status.ok()) backend.activity.OnCallError({kMethod, nullptr, peer_}, status);
    TY_RETURN_IF_ERROR(status);
    is_admitted_ = true;
    if (params_.areas != nullptr && area_ == nullptr) {
      if (const std::string offer = params_.areas->OfferFor(socket_); !offer.empty())
        call_.Offer(offer);
    }
  }
  if (bytes > backend.max_message_bytes)
    return MessageTooLarge("request", bytes, backend.max_message_bytes);
  if (bytes <= kSmallBytes) return Tensor::Allocate(DType::kUint8, {bytes});
  NoteSending(bytes);  // A request gets as long to arrive as a reply gets to be read.
  return Tensor::Allocate(DType::kUint8, {bytes}, {.budget = &params_.buffers});
}

void SocketExecute::Run(Arrival arrival) {
  const absl::Status status = Start(std::move(arrival));
  if (status.ok()) return;
  const MutexLock lock(mu_);
  running_.reset();
  Settle(status);
  Arm();
}

// Parses and starts a request. If this returns OK, Finish is called once, on any thread.
absl::Status SocketExecute::Start(Arrival arrival) {
  TY_RETURN_IF_ERROR(arrival.access.status());
  ExecuteRequest request(params_.backend, *std::move(arrival.access), peer_);
  TY_RETURN_IF_ERROR(request.Parse(arrival.bytes));
  if (request.is_cancel()) return Invalid("it has no request to cancel");
  const Running running = {request.MakeCancellation(std::chrono::system_clock::time_point::max()),
                           request.waits(), /*is_from_area=*/!arrival.owner};
  arrival.owner.reset();
  if (running.is_from_area) request.OfferReplyMemory(*area_);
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
  const bool may_use_area = std::exchange(running_, std::nullopt)->is_from_area;
  const bool is_wanted = !has_ended_ && !(is_stopping_ && reply.may_be_put_off);
  Settle(is_wanted ? SendReply(*reply.message, may_use_area) : absl::OkStatus());
  if (is_replying_ && !has_ended_) NoteUnread(reply.message->Length());
  // Release the reply's tensors before the next request can arrive and find them still held.
  reply.message->Clear();
  Arm();
}

absl::Status SocketExecute::SendReply(const grpc::ByteBuffer& reply, bool may_use_area) {
  if (may_use_area && area_->PostReply(reply)) {
    call_.ExpectMessage();
    return area_->is_client_asleep() ? call_.Ring() : absl::OkStatus();
  }
  is_replying_ = true;
  NoteSending(reply.Length());
  return call_.Send(reply);
}

void SocketExecute::CheckPulse() {
  const MutexLock lock(mu_);
  if (has_ended_) return;
  const Instant now = Now();
  if (area_ != nullptr && !running_ && !is_replying_ && now >= next_shrink_) {
    area_->Shrink();
    next_shrink_ = now + kShrinkPeriod;
  }
  silent_since_ = std::min(silent_since_, now);
  if (!is_admitted_ && now - opened_ > kGreetingTime) {
    Settle(absl::UnavailableError("it has sent no request"));
  } else if (now - silent_since_ >= params_.patience) {
    Settle(absl::UnavailableError("it answers no ping"));
  } else if (now - silent_since_ >= params_.patience / 2 && !std::exchange(has_pinged_, true)) {
    Settle(call_.Ping());
    Arm();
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

// The clients of Unix sockets count as one host, and the descriptor stands for their port.
std::string SocketExecute::client_address() const {
  return IsUnixSocket(socket_) ? absl::StrCat(kUnixPeer, socket_) : PeerOf(socket_);
}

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

void SocketExecute::Arm() {
  const uint32_t wanted = call_.awaited().events == POLLOUT ? EPOLLOUT : EPOLLIN;
  if (std::exchange(armed_, wanted) == wanted) return;
  epoll_event event = {.events = wanted | EPOLLONESHOT, .data = {.fd = socket_}};
  epoll_ctl(params_.epoll, EPOLL_CTL_MOD, socket_, &event);
}

}  // namespace tensoryard
