#include "server/rpc/service.h"

#include <atomic>
#include <deque>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "grpcpp/impl/codegen/server_callback_handlers.h"
#include "grpcpp/impl/service_type.h"
#include "grpcpp/support/method_handler.h"
#include "server/rpc/blocking.h"
#include "server/rpc/stream.h"
#include "server/rpc/unary.h"

namespace tensoryard {
namespace {

using google::protobuf::Message;
using grpc::ByteBuffer;
using Context = grpc::CallbackServerContext;
}  // namespace

std::string PeerAddress(const grpc::ServerContextBase& context) {
  const std::string uri = absl::StrReplaceAll(context.peer(), {{"%5B", "["}, {"%5D", "]"}});
  return uri.starts_with("unix") ? "unix:" : uri.substr(uri.find(':') + 1);
}

class Service::Methods final : public grpc::Service,
                               public grpc::MessageAllocator<ByteBuffer, ByteBuffer> {
 public:
  using Type = grpc::internal::RpcMethod::RpcType;

  Methods(std::string name, const Params& params) : params(params), name_(std::move(name)) {}

  void Add(const char* method, Type type, grpc::internal::MethodHandler* handler, bool blocks) {
    const std::string& path = paths_.emplace_back(absl::StrCat("/", name_, "/", method));
    AddMethod(new grpc::internal::RpcServiceMethod(path.c_str(), type, blocks ? handler : nullptr));
    if (!blocks) MarkMethodRawCallback(static_cast<int>(paths_.size()) - 1, handler);
  }

  absl::StatusOr<AccessPtr> Admit(const grpc::ServerContextBase& context, const char* method,
                                  bool even_in_recovery = false) const {
    if (params.gate == nullptr) return Access::Unrestricted();
    // Skip the metadata if no token is needed: gRPC builds its map only on first use.
    const bool needs_token = params.gate->has_tokens();
    return params.gate->Admit(needs_token ? Gate::AuthorizationOf(context) : "", method,
                              even_in_recovery);
  }

  void NoteEnd(const grpc::ServerContextBase& context, const char* method,
               const absl::Status& status) const {
    if (params.gate != nullptr) params.gate->NoteEnd(context, method, status);
  }

  const std::string& name() const { return name_; }
  Unary* AllocateMessages() override { return new Unary(params); }

  const Params params;
  std::atomic<int> blocking_calls = 0;

 private:
  const std::string name_;
  std::deque<std::string> paths_;
};

Service::Service(std::string name, const Params& params)
    : methods_(std::make_unique<Methods>(std::move(name), params)) {}

Service::~Service() = default;

grpc::Service& Service::for_grpc() { return *methods_; }

const std::string& Service::name() const { return methods_->name(); }

const Service::Params& Service::params() const { return methods_->params; }

void Service::AddUnary(const char* method, const Message* request, const Message* reply,
                       bool even_in_recovery, UnaryHandler handler) {
  auto* bridge = new grpc::internal::CallbackUnaryHandler<ByteBuffer, ByteBuffer>(
      [=, this, handler = std::move(handler)](Context* context, const ByteBuffer*, ByteBuffer*) {
        return static_cast<Unary*>(context->GetRpcAllocatorState())
            ->Serve(*context, method, methods_->Admit(*context, method, even_in_recovery), request,
                    reply, handler);
      });
  bridge->SetMessageAllocator(methods_.get());
  methods_->Add(method, Methods::Type::NORMAL_RPC, bridge, /*blocks=*/false);
}

void Service::AddRaw(const char* method, std::function<absl::Status(UnaryCall&)> handler) {
  AddUnary(method, nullptr, nullptr, /*even_in_recovery=*/false,
           [handler = std::move(handler)](UnaryCall& call, const Message*, Message*) {
             return handler(call);
           });
}

void Service::AddStream(const char* method, std::function<ByteStream*(Context&, AccessPtr)> start) {
  auto bridge = [=, this, start = std::move(start)](Context* context) {
    absl::StatusOr<AccessPtr> access = methods_->Admit(*context, method);
    methods_->NoteEnd(*context, method, access.status());
    return access.ok() ? start(*context, *std::move(access)) : new RefusedStream(access.status());
  };
  methods_->Add(method, Methods::Type::BIDI_STREAMING,
                new grpc::internal::CallbackBidiHandler<ByteBuffer, ByteBuffer>(std::move(bridge)),
                /*blocks=*/false);
}

void Service::AddBlocking(const char* method, const Message& request,
                          std::function<absl::Status(BlockingCall&, Message&)> handler) {
  auto serve = [method, &request, handler = std::move(handler)](
                   Methods& methods, grpc::ServerContext& context, Blocking::Stream& stream) {
    TY_ASSIGN_OR_RETURN(AccessPtr access, methods.Admit(context, method));
    const absl::Cleanup leave = [&] { --methods.blocking_calls; };
    if (++methods.blocking_calls > kMaxBlockingCalls) {
      return Error(absl::StatusCode::kResourceExhausted,
                   "%d backups, restores, checkpoints and changes of settings are under way, "
                   "which is the limit; try again later",
                   kMaxBlockingCalls);
    }
    Blocking call(methods.params, std::move(access), context, stream);
    TY_RETURN_IF_ERROR(methods.params.calls.Enter(call));
    const std::unique_ptr<Message> first(request.New());
    TY_ASSIGN_OR_RETURN(const bool came, call.Read(*first, /*is_timed=*/true));
    return came ? handler(call, *first) : Invalid("%s needs a request, got none", method);
  };
  auto bridge = [method, serve = std::move(serve)](Methods* methods, grpc::ServerContext* context,
                                                   Blocking::Stream* stream) {
    const absl::Status status = serve(*methods, *context, *stream);
    methods->NoteEnd(*context, method, status);
    return ToGrpc(status);
  };
  methods_->Add(method, Methods::Type::BIDI_STREAMING,
                new grpc::internal::BidiStreamingHandler<Methods, ByteBuffer, ByteBuffer>(
                    std::move(bridge), methods_.get()),
                /*blocks=*/true);
}

}  // namespace tensoryard
