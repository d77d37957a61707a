#include "server/rpc/peer.h"

#include <utility>

#include "grpcpp/create_channel.h"
#include "grpcpp/generic/generic_stub.h"
#include "grpcpp/resource_quota.h"
#include "grpcpp/security/credentials.h"
#include "tensor/framing.h"
#include "tensor/status.h"
#include "tensor/text.h"

namespace tensoryard {

Peer::Peer(std::string address, int64_t max_reply_bytes, const grpc::ResourceQuota* quota)
    : address_(std::move(address)) {
  grpc::ChannelArguments arguments;
  if (quota != nullptr) arguments.SetResourceQuota(*quota);
  // A shared connection that has failed would refuse this peer's calls for a while.
  arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);
  // A server may return under its name at another address.
  arguments.SetInt(GRPC_ARG_DNS_MIN_TIME_BETWEEN_RESOLUTIONS_MS, 500);
  arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  arguments.SetInt(GRPC_ARG_SERVICE_CONFIG_DISABLE_RESOLUTION, 1);
  // gRPC inflates a message before it checks the size.
  arguments.SetInt(GRPC_COMPRESSION_CHANNEL_ENABLED_ALGORITHMS_BITSET, 1 << GRPC_COMPRESS_NONE);
  arguments.SetMaxReceiveMessageSize(static_cast<int>(max_reply_bytes));
  channel_ = grpc::CreateCustomChannel("dns:///" + address_, grpc::InsecureChannelCredentials(),
                                       arguments);
}

void Peer::Call(const std::string& path, const google::protobuf::Message& request, Instant deadline,
                const Cancellation* cancellation,
                Callback<absl::StatusOr<grpc::ByteBuffer*>> done) const {
  struct State {
    std::shared_ptr<grpc::Channel> channel;
    std::string path;
    grpc::ClientContext context;
    grpc::ByteBuffer request;
    grpc::ByteBuffer reply;
  };
  const auto call = std::make_shared<State>();
  call->channel = channel_;
  call->path = path;
  EncodeFrame(request, {}, call->request);
  if (cancellation != nullptr) {
    deadline = std::min(deadline, cancellation->deadline());
    cancellation->Watch([weak = std::weak_ptr(call)] {
      if (const auto running = weak.lock()) running->context.TryCancel();
    });
    if (absl::IsCancelled(cancellation->Check())) call->context.TryCancel();
  }
  if (deadline != kNever)
    call->context.set_deadline(std::chrono::system_clock::now() + (deadline - Now()));
  auto answered = [call, address = address_, done = std::move(done)](const grpc::Status& status) {
    if (status.ok()) return done(&call->reply);
    // UNAVAILABLE would say that this daemon is.
    const bool is_outage = status.error_code() == grpc::UNAVAILABLE;
    done(Error(is_outage ? absl::StatusCode::kFailedPrecondition
                         : static_cast<absl::StatusCode>(status.error_code()),
               "the server at %s %s: %s", address, is_outage ? "cannot be reached" : "answered",
               Printable(status.error_message())));
  };
  grpc::GenericStub(channel_).UnaryCall(&call->context, call->path, {}, &call->request,
                                        &call->reply, std::move(answered));
}

}  // namespace tensoryard
