#include "server/native/socket_streams.h"

#include <sys/eventfd.h>
#include <sys/socket.h>
#include <unistd.h>

#include <thread>

#include "absl/time/clock.h"
#include "client/cpp/socket_call.h"
#include "server/native/execute_request.h"
#include "spdlog/spdlog.h"
#include "tensor/text.h"

namespace tensoryard {
namespace {

constexpr size_t kMaxConnections = 256;
// For a connection to show its token and start a request.
constexpr absl::Duration kGreetingTime = absl::Seconds(5);
// A request of up to this size needs neither room in the buffers nor a turn to be parsed.
constexpr int64_t kSmallBytes = 16 << 10;
constexpr char kMethod[] = "ExecuteStream";

}  // namespace

class SocketStreams::Connection final : public OpenCalls::Call {
 public:
  // It closes both. `bell` is an eventfd, by which other threads wake its own.
  Connection(SocketStreams& owner, int socket, int bell)
      : owner_(owner), bell_(bell), call_(socket, std::bind_front(&Connection::MakeRoom, this)) {}
  ~Connection() override { close(bell_); }

  void Serve() {
    thread_ = std::this_thread::get_id();
    absl::Status status = call_.StartAsServer();
    while (status.ok()) status = Exchange();
    backend_.calls.Leave(*this);
    spdlog::debug("a client's own connection has ended: {}", Printable(status.message()));
  }

  void Stop() override {
    is_stopping_ = true;
    eventfd_write(bell_, 1);
  }
  void Drop() override { shutdown(call_.socket(), SHUT_RDWR); }

 private:
  struct Running {
    std::shared_ptr<Cancellation> cancellation;
    bool waits = false;
    bool has_id = false;
  };
  enum class Woken { kBySocket, kByBell, kByTime };

  absl::StatusOr<Tensor> MakeRoom(int64_t bytes) {
    if (!std::exchange(is_admitted_, true)) TY_RETURN_IF_ERROR(Admit());
    if (bytes > backend_.max_message_bytes)
      return MessageTooLarge("request", bytes, backend_.max_message_bytes);
    if (bytes <= kSmallBytes) return Tensor::Allocate(DType::kUint8, {bytes});
    NoteSending(bytes);  // It has as long to arrive as a reply has to leave.
    return Tensor::Allocate(DType::kUint8, {bytes}, {.budget = &owner_.buffers_});
  }

  absl::Status Admit() {
    if (call_.headers().path != client::kExecuteStreamPath)
      return Invalid("it must call %s", kMethod);
    absl::Status status = backend_.gate.Admit(call_.headers().authorization, kMethod).status();
    if (status.ok()) return backend_.calls.Enter(*this);
    backend_.activity.OnCallError(kMethod, status.code());
    return status;
  }

  absl::Status Exchange() {
    TY_ASSIGN_OR_RETURN(const Running running, StartNext());
    TY_ASSIGN_OR_RETURN(const ExecuteRequest::Reply reply, AwaitReply(running));
    // One that can be sent again learns from the call's end that it should be.
    if (running.has_id && is_stopping_ && absl::IsUnavailable(reply.status)) return reply.status;
    NoteSending(reply.message->Length());
    TY_RETURN_IF_ERROR(call_.Send(*reply.message));
    while (call_.is_sending()) TY_RETURN_IF_ERROR(Advance());
    NoteSent();
    return absl::OkStatus();
  }

  absl::StatusOr<Running> StartNext() {
    std::optional<Tensor> bytes;
    while (!is_stopping_ && !(bytes = call_.Take())) TY_RETURN_IF_ERROR(Advance());
    if (!bytes) return CheckServing(Phase::kStopping);
    NoteSent();
    std::unique_lock turn(owner_.parsers_, std::defer_lock);
    if (bytes->size() > kSmallBytes) turn.lock();
    TY_ASSIGN_OR_RETURN(AccessPtr access, backend_.gate.Identify(call_.headers().authorization));
    ExecuteRequest request(backend_, std::move(access));
    TY_RETURN_IF_ERROR(request.Parse(*bytes));
    bytes.reset();
    if (request.is_cancel()) return Invalid("it has no request to cancel");
    Running running = {request.MakeCancellation(std::chrono::system_clock::time_point::max()),
                       request.waits(), request.has_id()};
    request.Run(running.cancellation, [this](ExecuteRequest::Reply reply) {
      const MutexLock lock(mu_);
      reply_ = std::move(reply);
      if (std::this_thread::get_id() != thread_) eventfd_write(bell_, 1);
    });
    return running;
  }

  // It returns only once the request is done, even if the client has gone.
  absl::StatusOr<ExecuteRequest::Reply> AwaitReply(const Running& running) {
    for (absl::Status connection;;) {
      if (!connection.ok() || (is_stopping_ && running.waits)) running.cancellation->Cancel();
      if (const MutexLock lock(mu_); reply_) {
        TY_RETURN_IF_ERROR(connection);
        return *std::exchange(reply_, std::nullopt);
      }
      if (connection.ok()) {
        connection = Advance();
      } else {
        Await({.fd = -1}, absl::InfiniteFuture());
      }
    }
  }

  // Waits for the socket or the bell, and pings a client that is silent.
  absl::Status Advance() {
    TY_RETURN_IF_ERROR(call_.CheckOpen());
    absl::Time until = absl::Now() + absl::FromChrono(owner_.patience_ / 2);
    if (!is_admitted_) {
      if (absl::Now() >= greet_by_) return absl::UnavailableError("it has sent no request");
      until = std::min(until, greet_by_);
    }
    const Woken woken = Await(call_.awaited(), until);
    if (woken == Woken::kByBell) return absl::OkStatus();
    const bool had_pinged = std::exchange(has_pinged_, woken == Woken::kByTime);
    if (woken == Woken::kBySocket) return call_.Advance();
    return had_pinged ? absl::UnavailableError("it answers no ping") : call_.Ping();
  }

  Woken Await(pollfd socket, absl::Time deadline) const {
    std::array<pollfd, 2> watched = {socket, {.fd = bell_, .events = POLLIN}};
    if (client::Poll(absl::MakeSpan(watched), deadline) != 0) return Woken::kBySocket;
    eventfd_t rings = 0;
    return eventfd_read(bell_, &rings) == 0 ? Woken::kByBell : Woken::kByTime;
  }

  SocketStreams& owner_;
  const Backend& backend_ = owner_.backend_;
  const int bell_;
  std::thread::id thread_;
  client::SocketCall call_;
  const absl::Time greet_by_ = absl::Now() + kGreetingTime;
  bool is_admitted_ = false;
  bool has_pinged_ = false;
  std::atomic<bool> is_stopping_ = false;
  Mutex mu_;
  std::optional<ExecuteRequest::Reply> reply_ ABSL_GUARDED_BY(mu_);
};

void SocketStreams::Turns::lock() {
  std::unique_lock guard(mu_);
  one_is_free_.wait(guard, [this] { return free_ > 0; });
  --free_;
}

void SocketStreams::Turns::unlock() {
  const std::lock_guard guard(mu_);
  ++free_;
  one_is_free_.notify_one();
}

SocketStreams::SocketStreams(const Backend& backend, int64_t buffer_bytes,
                             std::chrono::milliseconds patience)
    : backend_(backend), buffers_(buffer_bytes), patience_(patience) {}

SocketStreams::~SocketStreams() {
  std::unique_lock lock(mu_);
  for (Connection& connection : connections_) connection.Drop();
  one_has_ended_.wait(lock, [this] { return connections_.empty(); });
}

bool SocketStreams::Adopt(int socket) {
  if (!client::SocketCall::IsOpening(socket)) return false;
  const std::lock_guard lock(mu_);
  if (connections_.size() >= kMaxConnections) return false;
  const int bell = eventfd(0, EFD_NONBLOCK | EFD_CLOEXEC);
  if (bell < 0) return false;
  const auto place = connections_.emplace(connections_.end(), *this, socket, bell);
  try {
    std::thread([this, place] {
      place->Serve();
      const std::lock_guard ending(mu_);
      connections_.erase(place);
      one_has_ended_.notify_all();
    }).detach();
  } catch (const std::system_error&) {  // There are no more threads.
    connections_.erase(place);
  }
  return true;
}

void SocketStreams::AwaitEnd(std::chrono::system_clock::time_point deadline) {
  std::unique_lock lock(mu_);
  one_has_ended_.wait_until(lock, deadline, [this] { return connections_.empty(); });
}

}  // namespace tensoryard
