#include "client/cpp/internal/stream_pool.h"

#include <netdb.h>

#include <cstdlib>
#include <cstring>

#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/strip.h"
#include "absl/time/clock.h"
#include "tensor/status.h"
#include "wire/framing.h"
#include "wire/grpc_call.h"
#include "wire/socket_call.h"

namespace tensoryard::client {
namespace {

// The most idle streams of each sort, and the most socket streams that are open at once.
constexpr int64_t kMostKept = 64;
constexpr absl::Duration kConnectTimeout = absl::Seconds(1);
// How long to use only gRPC after sockets to an endpoint have failed without ever being answered.
constexpr absl::Duration kSocketPause = absl::Seconds(5);
// How long after the last reply an endpoint is trusted. After that, gRPC must find the daemon
// again.
constexpr absl::Duration kEndpointLife = absl::Seconds(5);

class GrpcStream final : public Stream {
 public:
  explicit GrpcStream(GrpcChannel& channel) : call_(channel, kExecuteStreamPath) {}

  absl::Status Send(const grpc::ByteBuffer& request, absl::Time deadline) override {
    return call_.Send(request, /*last=*/false, deadline).status();
  }

  absl::StatusOr<Attachments> Receive(absl::Time deadline, v1::ExecuteResponse& reply) override {
    grpc::ByteBuffer bytes;
    TY_ASSIGN_OR_RETURN(const bool has_replied, call_.Receive(deadline, bytes));
    if (!has_replied) return absl::UnavailableError("it has hung up");
    absl::StatusOr<Attachments> attachments;
    TY_RETURN_IF_ERROR(DecodeFrame(bytes, {}, reply, attachments));
    return attachments;
  }

  bool IsOpen() override { return call_.IsOpen(); }
  std::string peer() const { return call_.peer(); }

 private:
  GrpcCall call_;
};

// Returns the host of HOST:PORT, without the brackets of an IPv6 address.
std::string BareHostOf(const std::string& address) {
  return absl::StrReplaceAll(address.substr(0, address.rfind(':')), {{"[", ""}, {"]", ""}});
}

// Sets the address and port of `endpoint` from gRPC's `peer` for `address`. Returns false if that
// may be a proxy, or is not on TCP.
bool SetTcpAddress(absl::string_view peer, const std::string& address, Endpoint& endpoint) {
  if (!absl::ConsumePrefix(&peer, "ipv4:") && !absl::ConsumePrefix(&peer, "ipv6:")) return false;
  const std::string place = absl::StrReplaceAll(peer, {{"%5B", "["}, {"%5D", "]"}, {"%25", "%"}});
  for (const char* proxy : {"grpc_proxy", "https_proxy", "http_proxy"}) {
    if (std::getenv(proxy) != nullptr && place != address) return false;
  }
  const std::string port = place.substr(place.rfind(':') + 1);
  const addrinfo hints = {.ai_flags = AI_NUMERICHOST | AI_NUMERICSERV, .ai_socktype = SOCK_STREAM};
  addrinfo* found = nullptr;
  if (getaddrinfo(BareHostOf(place).c_str(), port.c_str(), &hints, &found) != 0) return false;
  std::memcpy(&endpoint.address.storage, found->ai_addr, endpoint.address.size = found->ai_addrlen);
  freeaddrinfo(found);
  return absl::SimpleAtoi(port, &endpoint.port);
}

}  // namespace

void StreamPool::AllowSockets() {
  const bool has_scheme = !address_.starts_with('[') && std::ranges::count(address_, ':') != 1;
  const std::lock_guard lock(mu_);
  if (UnixPathOf(address_) || (!has_scheme && !absl::StrContains(address_, '/')))
    sockets_from_ = absl::InfinitePast();
}

std::shared_ptr<Endpoint> StreamPool::EndpointOf(const std::string& peer) {
  auto endpoint = std::make_shared<Endpoint>();
  const std::optional<std::string> path = UnixPathOf(address_);
  endpoint->authority = path ? "localhost" : address_;
  if (path) {
    endpoint->address = SocketAddress::OfPath(*path).value_or(SocketAddress());
  } else if (!SetTcpAddress(peer, address_, *endpoint)) {
    return nullptr;
  }
  if (!channel_.uses_tls) return endpoint;
  if (tls_ == nullptr) tls_ = TlsContext::ForClient(channel_.pem);
  endpoint->tls = tls_;
  endpoint->server_name =
      channel_.server_name.empty() ? BareHostOf(endpoint->authority) : channel_.server_name;
  return tls_ != nullptr && !endpoint->server_name.empty() ? endpoint : nullptr;
}

std::unique_ptr<Stream> StreamPool::Borrow(bool needs_grpc, absl::Time deadline) {
  if (!needs_grpc) {
    if (auto idle = TakeIdle(idle_sockets_)) {
      std::unique_ptr<Stream> faster = idle->TakeUpOffer(deadline);
      return faster != nullptr ? std::move(faster) : std::move(idle);
    }
    if (auto opened = OpenSocket(deadline)) return opened;
  }
  if (auto idle = TakeIdle(idle_calls_)) return idle;
  return std::make_unique<GrpcStream>(channel_);
}

void StreamPool::Return(std::unique_ptr<Stream> stream) {
  const auto* call = dynamic_cast<const GrpcStream*>(stream.get());
  const absl::Time now = absl::Now();
  const std::lock_guard lock(mu_);
  ForgetDoubtfulEndpoint(now);
  last_answer_ = now;
  if (call != nullptr && endpoint_ == nullptr && now >= sockets_from_) {
    endpoint_ = EndpointOf(call->peer());
    if (endpoint_ == nullptr) sockets_from_ = absl::InfiniteFuture();
  }
  std::vector<Idle>& idle = call != nullptr ? idle_calls_ : idle_sockets_;
  if (std::ssize(idle) < kMostKept) idle.push_back({std::move(stream), now});
}

std::unique_ptr<Stream> StreamPool::TakeIdle(std::vector<Idle>& streams) {
  for (;; ++lost_count_) {
    std::unique_lock lock(mu_);
    if (streams.empty()) return nullptr;
    Idle idle = std::move(streams.back());
    streams.pop_back();
    lock.unlock();
    // IsOpen costs a system call, so skip it for a stream that has only just worked.
    if (absl::Now() - idle.since < absl::Milliseconds(2) || idle.stream->IsOpen())
      return std::move(idle.stream);
  }
}

std::unique_ptr<Stream> StreamPool::OpenSocket(absl::Time deadline) {
  std::unique_lock lock(mu_);
  ForgetDoubtfulEndpoint(absl::Now());
  if (endpoint_ == nullptr || endpoint_.use_count() > kMostKept) return nullptr;
  const std::shared_ptr<Endpoint> endpoint = endpoint_;
  lock.unlock();
  auto stream =
      OpenSocketStream(endpoint, channel_, std::min(deadline, absl::Now() + kConnectTimeout));
  if (stream == nullptr && absl::Now() < deadline) endpoint->has_failed = true;
  return stream;
}

void StreamPool::ForgetDoubtfulEndpoint(absl::Time now) {
  if (endpoint_ == nullptr) return;
  if (endpoint_->has_failed && !endpoint_->has_answered) sockets_from_ = now + kSocketPause;
  if (endpoint_->has_failed || now - last_answer_ > kEndpointLife) endpoint_ = nullptr;
}

}  // namespace tensoryard::client
