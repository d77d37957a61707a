#include "server/rpc/remote_server.h"

#include <utility>

#include "base/text.h"
#include "grpcpp/create_channel.h"
#include "grpcpp/resource_quota.h"
#include "grpcpp/security/credentials.h"
#include "tensor/status.h"
#include "wire/framing.h"
#include "wire/grpc_channel.h"

namespace tensoryard {

RemoteServer::RemoteServer(std::string address, int64_t max_reply_bytes,
                           const grpc::ResourceQuota* quota)
    : address_(std::move(address)) {
  grpc::ChannelArguments arguments;
  if (quota != nullptr) arguments.SetResourceQuota(*quota);
  // Do not share connections between channels: a failed one would refuse calls during its backoff.
  arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);
  // Resolve the name again soon, since a restarted server may have a new IP address.
  arguments.SetInt(GRPC_ARG_DNS_MIN_TIME_BETWEEN_RESOLUTIONS_MS, 500);
  arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  arguments.SetInt(GRPC_ARG_SERVICE_CONFIG_DISABLE_RESOLUTION, 1);
  // Refuse compression: gRPC decompresses a message before it checks the size limit.
  arguments.SetInt(GRPC_COMPRESSION_CHANNEL_ENABLED_ALGORITHMS_BITSET, 1 << GRPC_COMPRESS_NONE);
  arguments.SetMaxReceiveMessageSize(static_cast<int>(max_reply_bytes));
  channel_ = grpc::CreateCustomChannel("dns:///" + address_, grpc::InsecureChannelCredentials(),
                                       arguments);
}

void RemoteServer::Call(const std::string& path, const google::protobuf::Message& request,
                        Instant deadline, const Cancellation* cancellation,
                        Callback<absl::StatusOr<grpc::ByteBuffer*>> done) const {
  grpc::ByteBuffer bytes;
  EncodeFrame(request, {}, bytes);
  auto answered = [address = address_, done = std::move(done)](const grpc::Status& status,
                                                               grpc::ByteBuffer& reply) {
    if (status.ok()) return done(&reply);
    // Do not relay UNAVAILABLE: our own client would conclude that this daemon is down.
    const bool is_outage = status.error_code() == grpc::UNAVAILABLE;
    done(Error(is_outage ? absl::StatusCode::kFailedPrecondition
                         : static_cast<absl::StatusCode>(status.error_code()),
               "the server at %s %s: %s", address, is_outage ? "cannot be reached" : "answered",
               Printable(status.error_message())));
  };
  GrpcChannel{.channel = channel_}.StartCall(path, bytes, deadline, cancellation,
                                             std::move(answered));
}

}  // namespace tensoryard
