#include "client/cpp/internal/socket_stream.h"

#include <netdb.h>
#include <netinet/tcp.h>
#include <sys/socket.h>

#include "absl/cleanup/cleanup.h"
#include "absl/time/clock.h"
#include "client/cpp/internal/reply_buffers.h"
#include "tensor/status.h"
#include "wire/framing.h"
#include "wire/socket_call.h"

namespace tensoryard::client {
namespace {

// The socket's events, or 0 at the deadline.
int Poll(pollfd watched, absl::Time deadline) {
  while (true) {
    const absl::Duration left = std::max(deadline - absl::Now(), absl::ZeroDuration());
    const timespec time = absl::ToTimespec(std::min(left, absl::Hours(1)));
    const int ready = ppoll(&watched, 1, &time, nullptr);
    if (ready > 0) return watched.revents;
    if (ready < 0 && errno != EINTR) return POLLERR;
    if (absl::Now() >= deadline) return 0;
  }
}

class SocketStream final : public Stream {
 public:
  SocketStream(int socket, std::shared_ptr<Endpoint> endpoint, const GrpcChannel& channel)
      : endpoint_(std::move(endpoint)), channel_(channel), call_(socket, AllocateReply) {}

  bool Connect(const addrinfo& address, absl::Time deadline) {
    const auto set = [this](int level, int name, int value) {
      setsockopt(call_.socket(), level, name, &value, sizeof(value));
    };
    set(IPPROTO_TCP, TCP_NODELAY, 1);
    // TCP keepalives detect a daemon whose machine has vanished.
    set(SOL_SOCKET, SO_KEEPALIVE, 1);
    set(IPPROTO_TCP, TCP_KEEPIDLE, 60);
    set(IPPROTO_TCP, TCP_KEEPINTVL, 10);
    set(IPPROTO_TCP, TCP_USER_TIMEOUT, 120'000);
    if (connect(call_.socket(), address.ai_addr, address.ai_addrlen) != 0 && errno != EINPROGRESS)
      return false;
    return Poll({.fd = call_.socket(), .events = POLLOUT}, deadline) == POLLOUT &&
           call_.StartAsClient(endpoint_->authority, {kExecuteStreamPath, channel_.authorization})
               .ok();
  }

  absl::Status Send(const grpc::ByteBuffer& request, absl::Time deadline) override {
    TY_RETURN_IF_ERROR(Note(call_.Send(request)));
    while (call_.is_sending()) TY_RETURN_IF_ERROR(Advance(deadline));
    return absl::OkStatus();
  }

  absl::StatusOr<Attachments> Receive(absl::Time deadline, v1::ExecuteResponse& reply) override {
    while (true) {
      if (const std::optional<Tensor> bytes = call_.Take()) {
        if (!endpoint_->has_answered) endpoint_->has_answered = true;
        return DecodeReply(*bytes, reply);
      }
      TY_RETURN_IF_ERROR(Advance(deadline));
    }
  }

  bool IsOpen() override {
    while (Note(call_.CheckOpen()).ok()) {
      if (!CanAdvanceBy(absl::InfinitePast())) return true;
      if (!Note(call_.Advance()).ok()) break;
    }
    return false;
  }

 private:
  bool CanAdvanceBy(absl::Time deadline) const { return Poll(call_.awaited(), deadline) != 0; }

  absl::Status Advance(absl::Time deadline) {
    TY_RETURN_IF_ERROR(Note(call_.CheckOpen()));
    TY_RETURN_IF_ERROR(channel_.AwaitWhileAlive(
        deadline, [this](absl::Time until) { return CanAdvanceBy(until); }));
    return Note(call_.Advance());
  }

  absl::Status Note(absl::Status status) {
    if (!status.ok()) endpoint_->has_failed = true;
    return status;
  }

  const std::shared_ptr<Endpoint> endpoint_;
  const GrpcChannel& channel_;
  SocketCall call_;
};

}  // namespace

std::unique_ptr<Stream> OpenSocketStream(std::shared_ptr<Endpoint> endpoint,
                                         const GrpcChannel& channel, absl::Time deadline) {
  const addrinfo hints = {.ai_flags = AI_NUMERICHOST | AI_NUMERICSERV, .ai_socktype = SOCK_STREAM};
  addrinfo* found = nullptr;
  if (getaddrinfo(endpoint->host.c_str(), endpoint->port.c_str(), &hints, &found) != 0)
    return nullptr;
  const absl::Cleanup release = [found] { freeaddrinfo(found); };
  const int opened = socket(found->ai_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
  if (opened < 0) return nullptr;
  auto stream = std::make_unique<SocketStream>(opened, std::move(endpoint), channel);
  return stream->Connect(*found, deadline) ? std::move(stream) : nullptr;
}

}  // namespace tensoryard::client
