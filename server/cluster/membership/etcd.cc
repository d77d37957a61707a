#include "server/cluster/membership/etcd.h"

#include "absl/strings/ascii.h"
#include "base/small_file.h"
#include "base/text.h"
#include "cluster/etcd.pb.h"
#include "tensor/status.h"

namespace tensoryard::cluster {
namespace {

constexpr std::chrono::milliseconds kProxyPatience(700);

// Returns a login without a user if `path` is empty.
absl::StatusOr<etcd::Login> ReadLogin(const std::string& path) {
  etcd::Login login;
  if (path.empty()) return login;
  TY_ASSIGN_OR_RETURN(std::string text, ReadSmallFile(path));
  absl::StripAsciiWhitespace(&text);
  const size_t colon = text.find(':');
  if (colon == 0 || colon == text.npos || !IsUtf8(text))
    return Invalid("%s must hold USER:PASSWORD", Printable(path));
  login.set_user(text.substr(0, colon));
  login.set_password(text.substr(colon + 1));
  return login;
}

}  // namespace

absl::Status Etcd::CheckFiles() const {
  TY_RETURN_IF_ERROR(PeerChannel::Open(settings_.etcd.front(), settings_.etcd_tls, "").status());
  return ReadLogin(settings_.etcd_login_file).status();
}

absl::Status Etcd::Connect() {
  if (channel_ != nullptr) return absl::OkStatus();
  TY_ASSIGN_OR_RETURN(channel_,
                      PeerChannel::Open(settings_.etcd[endpoint_], settings_.etcd_tls, ""));
  TY_ASSIGN_OR_RETURN(const etcd::Login login, ReadLogin(settings_.etcd_login_file));
  if (login.user().empty()) return absl::OkStatus();
  etcd::LoginReply reply;
  const absl::Status status =
      channel_->Exchange("/etcdserverpb.Auth/Authenticate", login, reply, timeout());
  channel_->Authorize(reply.token());
  // FAILED_PRECONDITION means that etcd has authentication turned off.
  return absl::IsFailedPrecondition(status) ? absl::OkStatus() : status;
}

absl::Status Etcd::Call(const std::string& method, const google::protobuf::Message& request,
                        google::protobuf::Message& reply) {
  // etcd's gRPC proxy passes renewals on twice a second, and drops them once the stream is closed.
  const bool is_renewal = method == "Lease/LeaseKeepAlive";
  const Instant::duration patience =
      is_renewal ? std::max<Instant::duration>(timeout(), kProxyPatience) : timeout();
  absl::Status failure;
  has_refused_ = false;
  for (size_t attempt = 0; attempt < settings_.etcd.size(); ++attempt) {
    absl::Status status = Connect();
    if (status.ok())
      status = channel_->Exchange("/etcdserverpb." + method, request, reply, patience, !is_renewal);
    if (status.ok()) return status;
    has_refused_ = absl::IsResourceExhausted(status) || absl::IsPermissionDenied(status) ||
                   absl::IsDataLoss(status);
    failure = Error(absl::StatusCode::kUnavailable, "etcd at %s: %s", settings_.etcd[endpoint_],
                    Printable(status.message().empty() ? status.ToString() : status.message()));
    // Reconnect, which also logs in again and abandons whatever TCP is still retransmitting.
    channel_.reset();
    endpoint_ = (endpoint_ + 1) % settings_.etcd.size();
  }
  return failure;
}

}  // namespace tensoryard::cluster
