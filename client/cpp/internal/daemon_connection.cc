#include "client/cpp/internal/daemon_connection.h"

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "base/text.h"
#include "grpcpp/impl/codegen/proto_utils.h"
#include "tensor/status.h"

namespace tensoryard::client {

using google::protobuf::Message;

grpc::ByteBuffer Serialize(const Message& message) {
  grpc::ByteBuffer bytes;
  bool is_owned = false;
  grpc::SerializationTraits<Message>::Serialize(message, &bytes, &is_owned);
  return bytes;
}

absl::Status Parse(grpc::ByteBuffer& bytes, Message& message) {
  if (grpc::SerializationTraits<Message>::Deserialize(&bytes, &message).ok()) {
    return absl::OkStatus();
  }
  return absl::InternalError("the reply is not a valid " + message.GetTypeName());
}

absl::Status Ask(GrpcCall& call, const Message& request, Message& response, absl::Time deadline) {
  grpc::ByteBuffer reply;
  TY_RETURN_IF_ERROR(call.Exchange(Serialize(request), /*last=*/true, deadline, reply));
  return Parse(reply, response);
}

std::vector<std::string> SplitAddresses(const std::string& text) {
  // With these schemes, commas are part of a single gRPC address.
  if (text.starts_with("ipv4:") || text.starts_with("ipv6:") || text.starts_with("unix:"))
    return {text};
  std::vector<std::string> addresses = absl::StrSplit(text, ',', absl::SkipWhitespace());
  for (std::string& address : addresses) absl::StripAsciiWhitespace(&address);
  return addresses.empty() ? std::vector{text} : addresses;
}

absl::StatusOr<DaemonPtr> DaemonConnection::Open(const std::string& address,
                                                 const Credentials& credentials) {
  TY_ASSIGN_OR_RETURN(
      auto channel, GrpcChannel::Open(address, {credentials.token, credentials.tls,
                                                credentials.ca_cert, credentials.client_cert,
                                                credentials.client_key, credentials.server_name}));
  return DaemonPtr(new DaemonConnection(address, credentials, std::move(channel)));
}

bool DaemonConnection::HasFailedToConnect() const {
  return channel_->channel->GetState(/*try_to_connect=*/false) == GRPC_CHANNEL_TRANSIENT_FAILURE;
}

DaemonPtr DaemonConnection::RenewIfUnconnected(const DaemonPtr& daemon) {
  if (absl::Now() < daemon->opened_ + absl::Seconds(1) || !daemon->HasFailedToConnect())
    return daemon;
  return Open(daemon->address_, daemon->credentials_).value_or(daemon);
}

absl::StatusOr<std::pair<DaemonPtr, v1::GetServerInfoResponse>> DaemonConnection::Greet(
    absl::Span<const std::string> addresses, const ClientOptions& options) {
  std::vector<DaemonPtr> daemons;
  for (const std::string& address : addresses) {
    TY_ASSIGN_OR_RETURN(daemons.emplace_back(), Open(address, options.credentials));
  }
  const absl::Time deadline = absl::Now() + options.connect_timeout;
  absl::Duration patience = daemons.size() == 1 ? options.connect_timeout : absl::Milliseconds(100);
  do {
    for (DaemonPtr& daemon : daemons) {
      daemon = RenewIfUnconnected(daemon);
      const auto info = daemon->AskForInfo(std::min(deadline, absl::Now() + patience));
      if (info.ok()) return std::pair(daemon, *info);
      if (absl::IsUnauthenticated(info.status())) return info.status();
    }
    patience = std::min(2 * patience, options.connect_timeout);
    absl::SleepFor(absl::Milliseconds(10));
  } while (absl::Now() < deadline);

  std::string question = ", and without TLS?";
  if (GrpcChannel& channel = daemons.front()->channel(); channel.uses_tls) {
    // Only a call without wait_for_ready is told why the last connection attempt failed.
    GrpcCall call(channel, MethodPath("GetServerInfo"));
    v1::GetServerInfoResponse info;
    const absl::Status status =
        Ask(call, v1::GetServerInfoRequest(), info, absl::Now() + absl::Milliseconds(100));
    question = absl::StrCat(" with TLS, and does each side trust the other's certificate? (",
                            Printable(status.message()), ")");
  }
  return Error(absl::StatusCode::kUnavailable,
               "no tensoryard daemon answered at %s within %s; is it running%s",
               Printable(absl::StrJoin(addresses, ", ")),
               absl::FormatDuration(options.connect_timeout), question);
}

absl::StatusOr<v1::GetServerInfoResponse> DaemonConnection::AskForInfo(absl::Time deadline) {
  GrpcChannel watched = {.channel = channel_->channel,
                         .authorization = channel_->authorization,
                         .is_worth_waiting = [this] { return !HasFailedToConnect(); }};
  GrpcCall call(watched, MethodPath("GetServerInfo"), /*wait_for_ready=*/true);
  v1::GetServerInfoResponse info;
  TY_RETURN_IF_ERROR(Ask(call, v1::GetServerInfoRequest(), info, deadline));
  max_message_bytes_ = info.max_message_bytes();
  return info;
}

absl::StatusOr<v1::ClusterInfo> DaemonConnection::AskForCluster(absl::Time deadline) {
  // Share the connection but not is_worth_waiting, which calls this function and would recurse.
  GrpcChannel unwatched = {.channel = channel_->channel, .authorization = channel_->authorization};
  GrpcCall call(unwatched, MethodPath("DescribeCluster"));
  v1::DescribeClusterResponse response;
  TY_RETURN_IF_ERROR(Ask(call, v1::DescribeClusterRequest(), response, deadline));
  return response.info();
}

absl::StatusOr<v1::ListOpsResponse> DaemonConnection::AskForOps(absl::Time deadline) {
  GrpcCall call(*channel_, MethodPath("ListOps"));
  v1::ListOpsResponse response;
  TY_RETURN_IF_ERROR(Ask(call, v1::ListOpsRequest(), response, deadline));
  return response;
}

}  // namespace tensoryard::client
