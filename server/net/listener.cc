#include "server/net/listener.h"

#include <chrono>

#include "grpcpp/ext/proto_server_reflection_plugin.h"
#include "grpcpp/resource_quota.h"
#include "grpcpp/security/server_credentials.h"
#include "grpcpp/server.h"
#include "grpcpp/server_builder.h"
#include "server/native/socket_streams.h"
#include "server/net/acceptor.h"
#include "server/net/address.h"

namespace tensoryard {
namespace {

// Only blocking calls hold a gRPC thread: backups, restores, checkpoints and changes of settings.
constexpr int kMaxThreads = 256;
constexpr int kShortestClientPingMs = 5000;

}  // namespace

std::shared_ptr<grpc::ResourceQuota> Listener::MakeQuota(const Options& options) {
  auto quota = std::make_shared<grpc::ResourceQuota>("tensoryard");
  quota->Resize(options.grpc_bytes()).SetMaxThreads(kMaxThreads);
  return quota;
}

absl::StatusOr<std::unique_ptr<Listener>> Listener::Start(const Options& options,
                                                          const Params& params,
                                                          const grpc::ResourceQuota& quota) {
  std::unique_ptr<Listener> listener(new Listener);
  listener->credentials_ =
      params.tls != nullptr ? MakeTlsCredentials(*params.tls) : grpc::InsecureServerCredentials();
  const std::chrono::milliseconds timeout = std::chrono::seconds(options.client_timeout_seconds);
  listener->acceptor_ = Acceptor::Bind(params.address, timeout / 2);
  if (listener->acceptor_ == nullptr) return CannotListen(params.address, params.flag);
  grpc::ServerBuilder builder;
  using ConnectionType = grpc::ServerBuilder::experimental_type::ExternalConnectionType;
  const std::shared_ptr to_grpc = builder.experimental().AddExternalConnectionAcceptor(
      ConnectionType::FROM_FD, listener->credentials_);
  builder.SetResourceQuota(quota);
  // Finds clients that vanished without closing, so that their scopes and waits are freed.
  const int half_timeout_ms = static_cast<int>(timeout.count() / 2);
  builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_TIME_MS, half_timeout_ms);
  builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_TIMEOUT_MS, half_timeout_ms);
  builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_PERMIT_WITHOUT_CALLS, 1);
  builder.AddChannelArgument(GRPC_ARG_HTTP2_MAX_PINGS_WITHOUT_DATA, 0);
  builder.AddChannelArgument(GRPC_ARG_HTTP2_MIN_RECV_PING_INTERVAL_WITHOUT_DATA_MS,
                             kShortestClientPingMs);
  builder.SetMaxReceiveMessageSize(static_cast<int>(options.max_message_bytes));
  // Refuse compression: gRPC decompresses a message before it checks the size limit.
  builder.SetCompressionAlgorithmSupportStatus(GRPC_COMPRESS_DEFLATE, false);
  builder.SetCompressionAlgorithmSupportStatus(GRPC_COMPRESS_GZIP, false);
  for (grpc::Service* service : params.services) builder.RegisterService(service);
  listener->server_ = builder.BuildAndStart();
  if (listener->server_ == nullptr) return absl::InternalError("gRPC's server does not start");
  if (params.areas != nullptr && params.tls == nullptr) listener->OpenAreaDoor(*params.areas);
  if (params.native) {
    listener->socket_streams_ = std::make_unique<SocketStreams>(
        *params.native, options.grpc_bytes() / 2, timeout, listener->area_door_.get());
  }
  listener->acceptor_->Start(
      [to_grpc, streams = listener->socket_streams_.get(), tls = params.tls](int socket) {
        const std::shared_ptr<const TlsContext> context =
            tls != nullptr ? tls->current()->context : nullptr;
        const bool may_adopt = streams != nullptr && (tls == nullptr || context != nullptr);
        if (may_adopt && streams->Adopt(socket, context.get())) return;
        grpc::experimental::ExternalConnectionAcceptor::NewConnectionParameters connection;
        connection.fd = socket;
        to_grpc->HandleNewConnection(&connection);
      });
  const int port = listener->acceptor_->port();
  listener->address_ = port != 0 ? WithPort(params.address, port) : params.address;
  return listener;
}

// An area's file can only pass through a Unix socket. An abstract one can be reached from the same
// network namespace, like a loopback port, and leaves no file behind.
void Listener::OpenAreaDoor(AreaBudget& budget) {
  const int port = acceptor_->port();
  const std::string name = port != 0 ? "tensoryard-" + AreaDoor::MakeSecret() : "";
  if (name.empty() || acceptor_->AddUnixSocket('\0' + name))
    area_door_ = std::make_unique<AreaDoor>(port, name, budget);
}

void Listener::Sweep() {
  if (socket_streams_ != nullptr) socket_streams_->Sweep();
}

Listener::Listener() = default;

Listener::~Listener() {
  acceptor_.reset();
  const auto deadline = std::chrono::system_clock::now() + std::chrono::seconds(1);
  if (server_ != nullptr) server_->Shutdown(deadline);
  if (socket_streams_ != nullptr) socket_streams_->AwaitEnd(deadline);
}

}  // namespace tensoryard
