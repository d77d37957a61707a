#include "server/daemon.h"

#include <algorithm>
#include <chrono>
#include <thread>

#include "absl/strings/str_cat.h"
#include "grpcpp/ext/proto_server_reflection_plugin.h"
#include "grpcpp/health_check_service_interface.h"
#include "grpcpp/impl/service_type.h"
#include "grpcpp/security/server_credentials.h"
#include "grpcpp/server.h"
#include "grpcpp/server_builder.h"
#include "resources/resource_manager.h"
#include "server/native/service.h"

namespace tensoryard {

struct Daemon::Parts {
  explicit Parts(const Options& options)
      : budget(options.memory_limit),
        manager(budget, std::max(2, static_cast<int>(std::thread::hardware_concurrency()))),
        native(MakeNativeService(manager, options.max_message_bytes)) {}

  MemoryBudget budget;
  ResourceManager manager;
  std::unique_ptr<grpc::Service> native;
  std::unique_ptr<grpc::Server> server;
};

Daemon::Daemon(const Options& options) : parts_(std::make_unique<Parts>(options)) {}

absl::StatusOr<std::unique_ptr<Daemon>> Daemon::Start(const Options& options) {
  std::unique_ptr<Daemon> daemon(new Daemon(options));
  grpc::EnableDefaultHealthCheckService(true);
  grpc::reflection::InitProtoReflectionServerBuilderPlugin();

  grpc::ServerBuilder builder;
  int port = 0;
  builder.AddListeningPort(options.listen, grpc::InsecureServerCredentials(), &port);
  // By default gRPC would share a taken port with the other daemon, and split the clients.
  builder.AddChannelArgument(GRPC_ARG_ALLOW_REUSEPORT, 0);
  // Finds clients that vanished without closing, so that their scopes are freed.
  builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_TIME_MS, 300'000);
  builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_TIMEOUT_MS, 300'000);
  builder.SetMaxReceiveMessageSize(static_cast<int>(options.max_message_bytes));
  // gRPC inflates a message before it checks the size.
  builder.SetCompressionAlgorithmSupportStatus(GRPC_COMPRESS_DEFLATE, false);
  builder.SetCompressionAlgorithmSupportStatus(GRPC_COMPRESS_GZIP, false);
  builder.RegisterService(daemon->parts_->native.get());

  daemon->parts_->server = builder.BuildAndStart();
  if (daemon->parts_->server == nullptr) {
    return Error(absl::StatusCode::kUnavailable,
                 "cannot listen on %s: the port is already in use, or the address is not this "
                 "machine's; choose another with --listen",
                 options.listen);
  }
  daemon->parts_->server->GetHealthCheckService()->SetServingStatus("tensoryard.v1.Tensoryard",
                                                                    true);
  daemon->address_ = absl::StrCat(options.listen.substr(0, options.listen.rfind(':')), ":", port);
  return daemon;
}

Daemon::~Daemon() {
  if (parts_->server == nullptr) return;
  parts_->server->GetHealthCheckService()->Shutdown();
  parts_->server->Shutdown(std::chrono::system_clock::now() + std::chrono::seconds(1));
}

}  // namespace tensoryard
