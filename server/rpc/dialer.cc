#include "server/rpc/dialer.h"

#include <utility>

#include "base/text.h"
#include "server/net/address.h"
#include "tensor/status.h"

namespace tensoryard {
namespace {

constexpr size_t kMaxConnections = 4096;
constexpr std::chrono::minutes kMaxIdle(5);

}  // namespace

absl::StatusOr<std::string> Dialer::Choose(const Route& route) const {
  if (!HasPort(route.address))
    return Invalid("a task's or a worker's address must be HOST:PORT, got %s",
                   Quote(route.address));
  const std::string host = HostOf(route.address);
  const std::string port = route.address.substr(host.size());
  // A client that its cluster does not list calls itself localhost, so dial the host it called
  // from.
  if (host == "localhost" || IsWildcard(route.address)) return route.creator + port;
  if (IsListed(route.address, options_.allowed)) return route.address;
  // Dial the IP address that was checked, since the name could resolve differently next time.
  for (const sockaddr_storage& each : Resolve(route.address)) {
    const std::string ip = NumericHost(each);
    if (ip == route.caller || ip == route.creator) return ip + port;
    if (!IsLoopback(ip + port)) continue;
    if (!IsLoopback(route.creator + port)) return route.creator + port;
    if (options_.allows_loopback) return ip + port;
  }
  return Error(absl::StatusCode::kPermissionDenied,
               "tensoryard has to reach the task or worker at %s, but dials only the host that "
               "calls it (%s) and what its --allow-dial lists",
               Quote(route.address), route.caller);
}

Dialer::Peer Dialer::Connect(const Route& route) {
  TY_ASSIGN_OR_RETURN(const std::string address, Choose(route));
  const MutexLock lock(mu_);
  if (connections_.size() >= kMaxConnections) connections_.erase(connections_.begin());
  Connection& connection = connections_[route];
  if (connection.peer == nullptr) {
    connection = {std::make_shared<const RemoteServer>(address, options_.max_message_bytes,
                                                       options_.quota.get()),
                  Now()};
  }
  return connection.peer;
}

void Dialer::FindOrConnect(const Route& route, Callback<Peer> done) {
  std::shared_ptr<const RemoteServer> known;
  {
    const MutexLock lock(mu_);
    if (const auto found = connections_.find(route); found != connections_.end()) {
      known = found->second.peer;
      found->second.last_use = Now();
    }
  }
  if (known != nullptr) return done(known);
  resolver_.Schedule([this, route, done = std::move(done)] { done(Connect(route)); });
}

void Dialer::Check(const Route& route, Callback<absl::Status> done) {
  FindOrConnect(route, [done = std::move(done)](const Peer& peer) { done(peer.status()); });
}

void Dialer::Call(const Route& route, const std::string& path,
                  std::shared_ptr<const google::protobuf::Message> request, Instant deadline,
                  std::shared_ptr<const Cancellation> cancellation,
                  Callback<absl::StatusOr<grpc::ByteBuffer*>> done) {
  auto answered = [this, route, done = std::move(done)](absl::StatusOr<grpc::ByteBuffer*> bytes) {
    // The server was unreachable. Forget the connection, since it may restart at once and at
    // another IP address.
    if (absl::IsFailedPrecondition(bytes.status()) || absl::IsDeadlineExceeded(bytes.status())) {
      const MutexLock lock(mu_);
      connections_.erase(route);
    }
    done(std::move(bytes));
  };
  FindOrConnect(
      route, [path, request = std::move(request), deadline, cancellation = std::move(cancellation),
              answered = std::move(answered)](const Peer& peer) {
        if (!peer.ok()) return answered(peer.status());
        (*peer)->Call(path, *request, deadline, cancellation.get(), answered);
      });
}

void Dialer::HangUpIdle() {
  const Instant too_early = Now() - kMaxIdle;
  const MutexLock lock(mu_);
  std::erase_if(connections_, [&](const auto& entry) { return entry.second.last_use < too_early; });
}

}  // namespace tensoryard
