#include "server/tf_ps/dialer.h"

#include <utility>

#include "base/text.h"
#include "server/net/address.h"
#include "tensorflow/tasks.pb.h"

namespace tensoryard::tf_ps {
namespace {

constexpr size_t kMaxConnections = 4096;
constexpr std::chrono::minutes kMaxIdle(5);

}  // namespace

absl::StatusOr<std::string> Dialer::Choose(const Route& route) const {
  if (!HasPort(route.address))
    return Invalid("a task's address must be HOST:PORT, got %s", Quote(route.address));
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
               "tensoryard needs a tensor from the task at %s, but dials only the host that calls "
               "it (%s) and what its --allow-dial lists",
               Quote(route.address), route.caller);
}

absl::StatusOr<std::shared_ptr<const RemoteServer>> Dialer::Connect(const Route& route) {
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

void Dialer::Pull(const Route& route, int64_t step_id, const std::string& key,
                  std::shared_ptr<const Cancellation> cancellation, Done done) {
  tensorflow::TransferRequest request;
  request.set_step_id(step_id);
  request.set_key(key);
  Done answered = [this, route, done = std::move(done)](absl::StatusOr<grpc::ByteBuffer*> bytes) {
    // The task was unreachable. Forget the connection, since the task may restart at once and at
    // another IP address.
    if (absl::IsFailedPrecondition(bytes.status())) {
      const MutexLock lock(mu_);
      connections_.erase(route);
    }
    done(std::move(bytes));
  };
  auto call = [request = std::move(request), cancellation = std::move(cancellation),
               answered = std::move(answered)](
                  const absl::StatusOr<std::shared_ptr<const RemoteServer>>& peer) {
    if (!peer.ok()) return answered(peer.status());
    (*peer)->Call("/tensorflow.WorkerService/RecvTensor", request, kNever, cancellation.get(),
                  answered);
  };
  std::shared_ptr<const RemoteServer> known;
  {
    const MutexLock lock(mu_);
    if (const auto found = connections_.find(route); found != connections_.end()) {
      known = found->second.peer;
      found->second.last_use = Now();
    }
  }
  if (known != nullptr) return call(known);
  resolver_.Schedule([this, route, call = std::move(call)] { call(Connect(route)); });
}

void Dialer::HangUpIdle() {
  const Instant too_early = Now() - kMaxIdle;
  const MutexLock lock(mu_);
  std::erase_if(connections_, [&](const auto& entry) { return entry.second.last_use < too_early; });
}

}  // namespace tensoryard::tf_ps
