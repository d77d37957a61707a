#include "client/cpp/internal/socket_stream.h"

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>
#include <unistd.h>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "client/cpp/internal/reply_buffers.h"
#include "tensor/status.h"
#include "wire/framing.h"
#include "wire/shared_memory/client_area.h"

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

// Returns a connected, non-blocking socket, or -1.
int Connect(const SocketAddress& address, absl::Time deadline) {
  const int opened =
      socket(address.storage.ss_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
  if (opened < 0) return -1;
  const auto set = [opened](int level, int name, int value) {
    setsockopt(opened, level, name, &value, sizeof(value));
  };
  if (address.storage.ss_family != AF_UNIX) {
    set(IPPROTO_TCP, TCP_NODELAY, 1);
    // TCP keepalives detect a daemon whose machine has vanished.
    set(SOL_SOCKET, SO_KEEPALIVE, 1);
    set(IPPROTO_TCP, TCP_KEEPIDLE, 60);
    set(IPPROTO_TCP, TCP_KEEPINTVL, 10);
    set(IPPROTO_TCP, TCP_USER_TIMEOUT, 120'000);
  }
  if ((connect(opened, address.get(), address.size) == 0 || errno == EINPROGRESS) &&
      Poll({.fd = opened, .events = POLLOUT}, deadline) == POLLOUT) {
    return opened;
  }
  close(opened);
  return -1;
}

class SocketStream final : public Stream {
 public:
  // Takes ownership of the connected `socket`. Returns null on failure. `area` may be null.
  static std::unique_ptr<Stream> Start(int socket, std::shared_ptr<Endpoint> endpoint,
                                       const GrpcChannel& channel,
                                       std::unique_ptr<ClientArea> area) {
    const std::string authority = endpoint->authority;
    std::unique_ptr<SocketStream> stream(
        new SocketStream(socket, std::move(endpoint), channel, std::move(area)));
    if (!stream->call_.StartAsClient(authority, {kExecuteStreamPath, channel.authorization}).ok())
      return nullptr;
    return stream;
  }

  absl::Status Send(const grpc::ByteBuffer& request, absl::Time deadline) override {
    is_in_area_ = area_ != nullptr && area_->Post(request);
    if (is_in_area_) {
      call_.ExpectMessage();
      if (area_->is_watched()) return absl::OkStatus();
    }
    TY_RETURN_IF_ERROR(Note(is_in_area_ ? call_.Ring() : call_.Send(request)));
    while (!is_in_area_ && call_.is_sending()) TY_RETURN_IF_ERROR(Advance(deadline));
    return absl::OkStatus();
  }

  absl::StatusOr<Attachments> Receive(absl::Time deadline, v1::ExecuteResponse& reply) override {
    if (is_in_area_) area_->SpinForReply();
    std::optional<Tensor> bytes;
    while (!(bytes = call_.Take())) {
      if (is_in_area_ && area_->has_reply()) {
        call_.ExpectNone();
        TY_ASSIGN_OR_RETURN(bytes, area_->CopyReply(AllocateReply));
        break;
      }
      TY_RETURN_IF_ERROR(Advance(deadline));
    }
    if (is_in_area_) area_->EndCall();
    if (!endpoint_->has_answered) endpoint_->has_answered = true;
    return DecodeReply(*bytes, reply);
  }

  std::unique_ptr<Stream> TakeUpOffer(absl::Time deadline) override {
    const std::string text = call_.TakeOffer();
    const std::optional<AreaOffer> offer = text.empty() ? std::nullopt : AreaOffer::Parse(text);
    if (!offer || offer->port != endpoint_->port || endpoint_->tls != nullptr) return nullptr;
    const std::optional<SocketAddress> address =
        endpoint_->port == 0 ? endpoint_->address : SocketAddress::OfPath('\0' + offer->name);
    // Leave most of the time to the request, in case the daemon accepts no connections for now.
    const absl::Time now = absl::Now();
    deadline = now + std::min(absl::Seconds(1), (deadline - now) / 4);
    const int opened = address ? Connect(*address, deadline) : -1;
    if (opened < 0) return nullptr;
    const std::string greeting = absl::StrCat(kAreaGreeting, offer->ticket);
    send(opened, greeting.data(), greeting.size(), MSG_NOSIGNAL);
    Poll({.fd = opened, .events = POLLIN}, deadline);
    if (std::unique_ptr<ClientArea> area = ClientArea::Receive(opened, offer->proof))
      return Start(opened, endpoint_, channel_, std::move(area));
    close(opened);
    return nullptr;
  }

  bool IsOpen() override {
    while (Note(call_.CheckOpen()).ok()) {
      if (!CanAdvanceBy(absl::InfinitePast())) return true;
      if (!Note(call_.Advance()).ok()) break;
    }
    return false;
  }

 private:
  SocketStream(int socket, std::shared_ptr<Endpoint> endpoint, const GrpcChannel& channel,
               std::unique_ptr<ClientArea> area)
      : endpoint_(std::move(endpoint)),
        channel_(channel),
        area_(std::move(area)),
        call_(socket, AllocateReply,
              endpoint_->tls != nullptr
                  ? std::make_unique<TlsSession>(*endpoint_->tls, socket, endpoint_->server_name)
                  : nullptr) {}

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
  const std::unique_ptr<ClientArea> area_;  // May be null.
  SocketCall call_;
  bool is_in_area_ = false;  // Whether the last request went through the area.
};

}  // namespace

std::unique_ptr<Stream> OpenSocketStream(std::shared_ptr<Endpoint> endpoint,
                                         const GrpcChannel& channel, absl::Time deadline) {
  const int opened = Connect(endpoint->address, deadline);
  return opened >= 0 ? SocketStream::Start(opened, std::move(endpoint), channel, nullptr) : nullptr;
}

}  // namespace tensoryard::client
