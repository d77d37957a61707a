#include "wire/grpc_channel.h"

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "base/small_file.h"
#include "base/text.h"
#include "grpcpp/create_channel.h"
#include "grpcpp/security/credentials.h"
#include "tensor/status.h"

namespace tensoryard {
namespace {

absl::StatusOr<std::string> ReadPem(const std::string& path, absl::string_view label) {
  if (path.empty()) return "";
  TY_ASSIGN_OR_RETURN(std::string text, ReadSmallFile(path));
  if (!absl::StrContains(text, absl::StrCat(label, "-----")))
    return Invalid("%s must be a %s in PEM", Printable(path), absl::AsciiStrToLower(label));
  return text;
}

}  // namespace

absl::StatusOr<std::unique_ptr<GrpcChannel>> GrpcChannel::Open(const std::string& address,
                                                               const Security& given, Use use) {
  const absl::string_view token = absl::StripAsciiWhitespace(given.token);
  if (!std::ranges::all_of(token, absl::ascii_isgraph))
    return Invalid("a token must be printable ASCII without spaces");
  if (given.client_cert.empty() != given.client_key.empty())
    return Invalid("a client certificate and its key go together");
  grpc::SslCredentialsOptions files;
  TY_ASSIGN_OR_RETURN(files.pem_root_certs, ReadPem(given.ca_cert, "CERTIFICATE"));
  TY_ASSIGN_OR_RETURN(files.pem_cert_chain, ReadPem(given.client_cert, "CERTIFICATE"));
  TY_ASSIGN_OR_RETURN(files.pem_private_key, ReadPem(given.client_key, "PRIVATE KEY"));
  const bool uses_tls = given.tls || !given.ca_cert.empty() || !given.client_cert.empty() ||
                        !given.server_name.empty();

  grpc::ChannelArguments arguments;
  arguments.SetMaxReceiveMessageSize(-1);  // The daemon limits its replies.
  arguments.SetInt(GRPC_ARG_INITIAL_RECONNECT_BACKOFF_MS, 100);
  arguments.SetInt(GRPC_ARG_MAX_RECONNECT_BACKOFF_MS, 500);
  // So that no other channel's back-off delays this one.
  arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);
  arguments.SetInt(GRPC_ARG_ENABLE_RETRIES, 0);
  // Keepalive pings detect a server whose machine has vanished. The interval must exceed 5 s,
  // because both the daemon and etcd reject more frequent pings.
  const int keepalive_ms = use == Use::kDaemon ? 10'000 : 60'000;
  arguments.SetInt(GRPC_ARG_KEEPALIVE_TIME_MS, keepalive_ms);
  arguments.SetInt(GRPC_ARG_KEEPALIVE_TIMEOUT_MS, keepalive_ms);
  // A daemon may return under its name at a new address. By default gRPC would not look the name up
  // again for 30 s, and would wait 20 s for a connection to an old address that is silent.
  arguments.SetInt(GRPC_ARG_DNS_MIN_TIME_BETWEEN_RESOLUTIONS_MS, 1000);
  arguments.SetInt(GRPC_ARG_MIN_RECONNECT_BACKOFF_MS, use == Use::kDaemon ? 2000 : 5000);
  if (use == Use::kDaemon) {
    arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
    arguments.SetInt(GRPC_ARG_SERVICE_CONFIG_DISABLE_RESOLUTION, 1);
  }
  arguments.SetInt(GRPC_ARG_HTTP2_MAX_PINGS_WITHOUT_DATA, 0);
  if (!given.server_name.empty()) arguments.SetSslTargetNameOverride(given.server_name);
  return std::unique_ptr<GrpcChannel>(new GrpcChannel{
      .channel = grpc::CreateCustomChannel(
          address, uses_tls ? grpc::SslCredentials(files) : grpc::InsecureChannelCredentials(),
          arguments),
      .uses_tls = uses_tls,
      .pem = {files.pem_cert_chain, files.pem_private_key, files.pem_root_certs},
      .server_name = given.server_name,
      .authorization = token.empty() ? "" : absl::StrCat("Bearer ", token)});
}

std::function<void()> GrpcChannel::StartCall(const std::string& path, grpc::ByteBuffer request,
                                             Instant deadline, const Cancellation* cancellation,
                                             OnReply done) const {
  struct Call {
    std::shared_ptr<grpc::Channel> channel;
    std::string path;
    grpc::ClientContext context;
    grpc::ByteBuffer request;
    grpc::ByteBuffer reply;
  };
  const auto call = std::make_shared<Call>();
  call->channel = channel;
  call->path = path;
  call->request.Swap(&request);
  std::function<void()> cancel = [weak = std::weak_ptr(call)] {
    if (const auto running = weak.lock()) running->context.TryCancel();
  };
  if (cancellation != nullptr) {
    deadline = std::min(deadline, cancellation->deadline());
    cancellation->Watch(cancel);
    if (absl::IsCancelled(cancellation->Check())) cancel();
  }
  if (!authorization.empty()) call->context.AddMetadata("authorization", authorization);
  if (deadline != kNever)
    call->context.set_deadline(std::chrono::system_clock::now() + (deadline - Now()));
  grpc::GenericStub(channel).UnaryCall(
      &call->context, call->path, {}, &call->request, &call->reply,
      [call, done = std::move(done)](const grpc::Status& status) { done(status, call->reply); });
  return cancel;
}

absl::Status GrpcChannel::AwaitWhileAlive(absl::Time deadline,
                                          absl::FunctionRef<bool(absl::Time)> wait) const {
  const bool is_watched = is_worth_waiting != nullptr;
  while (!wait(is_watched ? std::min(deadline, absl::Now() + absl::Seconds(1)) : deadline)) {
    if (!is_watched || absl::Now() >= deadline) return absl::DeadlineExceededError("no answer");
    if (!is_worth_waiting()) return absl::UnavailableError("it has stopped serving");
  }
  return absl::OkStatus();
}

}  // namespace tensoryard
