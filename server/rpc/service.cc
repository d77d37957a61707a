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
#include "server/rpc/stream.h"
#include "tensor/framing.h"

namespace tensoryard {
namespace {

using google::protobuf::Message;
using grpc::ByteBuffer;
using Context = grpc::CallbackServerContext;
using Holder = grpc::MessageHolder<ByteBuffer, ByteBuffer>;

// HTTP/2's first window takes a smaller reply whether or not the client reads it.
constexpr size_t kMinWatchedReplyBytes = 64 << 10;

// Until it has been handled, a request may be a read or a deletion.
Allocator ForRequests(MemoryBudget& budget) { return {.budget = &budget, .share_of_spare = 1}; }

absl::Status Gone() { return absl::CancelledError("the client has gone"); }

// gRPC releases it once the reply has been sent.
class Unary final : public UnaryCall, public Holder, OpenCalls::Call {
 public:
  explicit Unary(const Service::Terms& terms) : terms_(terms) {
    set_request(&request_bytes_);
    set_response(&reply_bytes_);
  }

  template <typename Handler>
  grpc::ServerUnaryReactor* Serve(Context& context, const char* method,
                                  absl::StatusOr<AccessPtr> access, const Message* request,
                                  const Message* reply, const Handler& handler) {
    context_ = &context;
    method_ = method;
    const absl::Status status = [&] {
      TY_ASSIGN_OR_RETURN(access_, std::move(access));
      if (request == nullptr) return handler(*this, nullptr, nullptr);
      Message* parsed = request->New(&arena_);
      TY_ASSIGN_OR_RETURN(request_room_,
                          ParseWeighed(request_bytes_, ForRequests(terms_.budget), *parsed));
      return handler(*this, parsed, reply_ = reply->New(&arena_));
    }();
    if (!is_later_) End(status);
    // With its default reactor, gRPC wakes no other thread, but tells of no cancellation.
    grpc::ServerUnaryReactor* reactor = reactor_ =
        parties_ == 1 || cancellation_ == nullptr ? context.DefaultReactor() : &waiting_;
    Arrive();
    return reactor;
  }

  const AccessPtr& access() const override { return access_; }
  std::chrono::system_clock::time_point deadline() const override { return context_->deadline(); }
  ByteBuffer& request_bytes() override { return request_bytes_; }
  ByteBuffer& reply_bytes() override { return reply_bytes_; }

  std::string peer_host() const override { return PeerHost(*context_); }

  void AddTrailer(const std::string& name, const std::string& value) override {
    context_->AddTrailingMetadata(name, value);
  }

  absl::Status Open(std::shared_ptr<Cancellation> cancellation, bool waits) override {
    cancellation_ = std::move(cancellation);
    waits_ = waits;
    is_open_ = true;
    return terms_.calls.Enter(*this);
  }

  absl::Status Later() override {
    is_later_ = true;
    return absl::OkStatus();
  }

  void End(const absl::Status& status) override {
    const bool is_stopped = absl::IsCancelled(status) && terms_.gate != nullptr &&
                            terms_.gate->phase() == Phase::kStopping;
    status_ = is_stopped ? CheckServing(Phase::kStopping) : status;
    if (terms_.gate != nullptr) terms_.gate->NoteEnd(*context_, method_, status_);
    if (status_.ok() && reply_ != nullptr && !reply_bytes_.Valid())
      EncodeFrame(*reply_, {}, reply_bytes_, &terms_.budget);
    if (const size_t bytes = reply_bytes_.Length(); bytes >= kMinWatchedReplyBytes) {
      if (!std::exchange(is_open_, true)) terms_.calls.EnterAnyway(*this);
      NoteSending(bytes);
    }
    Arrive();
  }

 private:
  class Waiting final : public grpc::ServerUnaryReactor {
   public:
    explicit Waiting(Unary& call) : call_(call) {}

   private:
    void OnCancel() override { call_.cancellation_->Cancel(); }
    void OnDone() override {}

    Unary& call_;
  };

  // End and the handler's return race. Whichever comes second finishes the call.
  void Arrive() {
    if (parties_.fetch_sub(1) != 1) return;
    arena_.Reset();
    request_room_.Resize(0);
    reactor_->Finish(ToGrpc(status_));
  }

  void Stop() override {
    if (waits_) cancellation_->Cancel();
  }
  void Drop() override { context_->TryCancel(); }
  void Release() override {
    if (is_open_) terms_.calls.Leave(*this);
    delete this;
  }

  const Service::Terms& terms_;
  Context* context_ = nullptr;
  const char* method_ = nullptr;
  AccessPtr access_;
  ByteBuffer request_bytes_;
  ByteBuffer reply_bytes_;
  google::protobuf::Arena arena_;
  Reservation request_room_;
  Message* reply_ = nullptr;
  std::shared_ptr<Cancellation> cancellation_;
  Waiting waiting_{*this};
  grpc::ServerUnaryReactor* reactor_ = nullptr;
  std::atomic<int> parties_ = 2;
  absl::Status status_;
  bool is_later_ = false;
  bool is_open_ = false;
  bool waits_ = false;
};

class Blocking final : public BlockingCall, public OpenCalls::Call {
 public:
  using Stream = grpc::ServerReaderWriter<ByteBuffer, ByteBuffer>;

  Blocking(const Service::Terms& terms, AccessPtr access, grpc::ServerContext& context,
           Stream& stream)
      : terms_(terms), access_(std::move(access)), context_(context), stream_(stream) {}
  ~Blocking() override { terms_.calls.Leave(*this); }

  const Access& access() const override { return *access_; }
  absl::Status CheckWanted() const override {
    return context_.IsCancelled() ? Gone() : absl::OkStatus();
  }

  absl::StatusOr<bool> Read(Message& message, bool is_timed) override {
    ByteBuffer bytes;
    if (is_timed) NoteSending(0);
    const bool came = stream_.Read(&bytes);
    NoteSent();
    TY_RETURN_IF_ERROR(CheckWanted());
    if (!came) return false;
    message_room_.Resize(0);
    TY_ASSIGN_OR_RETURN(message_room_, ParseWeighed(bytes, ForRequests(terms_.budget), message));
    return true;
  }

  absl::Status Write(const Message& message) override {
    ByteBuffer bytes;
    EncodeFrame(message, {}, bytes, &terms_.budget);
    NoteSending(0);
    const bool went = stream_.Write(bytes);
    NoteSent();
    return went ? absl::OkStatus() : Gone();
  }

  void Cancel() override { context_.TryCancel(); }

 private:
  void Stop() override {}
  void Drop() override { Cancel(); }

  const Service::Terms& terms_;
  const AccessPtr access_;
  grpc::ServerContext& context_;
  Stream& stream_;
  Reservation message_room_;
};

}  // namespace

std::string PeerHost(const grpc::CallbackServerContext& context) {
  const std::string uri = absl::StrReplaceAll(context.peer(), {{"%5B", "["}, {"%5D", "]"}});
  const size_t start = uri.find(':') + 1;
  return uri.substr(start, uri.rfind(':') - start);
}

class Service::Methods final : public grpc::Service,
                               public grpc::MessageAllocator<ByteBuffer, ByteBuffer> {
 public:
  using Type = grpc::internal::RpcMethod::RpcType;

  Methods(std::string name, const Terms& terms) : terms(terms), name_(std::move(name)) {}

  void Add(const char* method, Type type, grpc::internal::MethodHandler* handler, bool blocks) {
    const std::string& path = paths_.emplace_back(absl::StrCat("/", name_, "/", method));
    AddMethod(new grpc::internal::RpcServiceMethod(path.c_str(), type, blocks ? handler : nullptr));
    if (!blocks) MarkMethodRawCallback(static_cast<int>(paths_.size()) - 1, handler);
  }

  absl::StatusOr<AccessPtr> Admit(const grpc::ServerContextBase& context, const char* method,
                                  bool even_in_recovery = false) const {
    if (terms.gate == nullptr) return Access::Unrestricted();
    return terms.gate->Admit(context, method, even_in_recovery);
  }

  void NoteEnd(const grpc::ServerContextBase& context, const char* method,
               const absl::Status& status) const {
    if (terms.gate != nullptr) terms.gate->NoteEnd(context, method, status);
  }

  Holder* AllocateMessages() override { return new Unary(terms); }

  const Terms terms;
  std::atomic<int> blocking_calls = 0;

 private:
  const std::string name_;
  std::deque<std::string> paths_;
};

Service::Service(std::string name, const Terms& terms)
    : methods_(std::make_unique<Methods>(std::move(name), terms)) {}

Service::~Service() = default;

grpc::Service& Service::for_grpc() { return *methods_; }

const Service::Terms& Service::terms() const { return methods_->terms; }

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
    Blocking call(methods.terms, std::move(access), context, stream);
    TY_RETURN_IF_ERROR(methods.terms.calls.Enter(call));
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
