#include "client/cpp/connection.h"

#include <algorithm>
#include <atomic>
#include <mutex>
#include <set>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "client/cpp/call.h"
#include "client/cpp/request_ids.h"
#include "grpc/health/v1/health.pb.h"
#include "grpcpp/impl/codegen/proto_utils.h"
#include "tensor/framing.h"
#include "tensor/status.h"
#include "tensor/text.h"
#include "tensoryard/v1/service.pb.h"

namespace tensoryard::client {
namespace {

using google::protobuf::Message;

// A longer wait goes on in a new request, because a retry must stay within the daemon's window. It
// also finds out a connection that has died in silence.
constexpr absl::Duration kWaitSlice = absl::Minutes(4);
// How long after a wait's deadline its answer may come. Hanging up could lose a tuple on its way.
constexpr absl::Duration kWaitGrace = absl::Seconds(2);

std::string MethodPath(const std::string& method) { return "/tensoryard.v1.Tensoryard/" + method; }

absl::Status AddOp(const Op& op, v1::ExecuteRequest& request, Attachments& attachments) {
  v1::Op& proto = *request.add_ops();
  proto.set_op(op.name);
  proto.set_node_name(op.node_name);
  proto.set_discard_outputs(op.discard_outputs);
  for (const auto& [name, value] : op.attrs) {
    const auto* text = std::get_if<std::string>(&value);
    if (text != nullptr && !IsUtf8(*text))
      return Invalid("%s must be UTF-8, got %s", name, Quote(*text));
    ToProto(value, (*proto.mutable_attrs())[name]);
  }
  for (const auto& [name, input] : op.inputs) {
    v1::Input& target = (*proto.mutable_inputs())[name];
    if (const auto* tensor = std::get_if<Tensor>(&input)) {
      TY_RETURN_IF_ERROR(ToProto(*tensor, v1::ATTACHED, {}, *target.mutable_tensor(), attachments));
    } else if (const auto* list = std::get_if<TensorList>(&input)) {
      TY_RETURN_IF_ERROR(
          ToProto(*list, v1::ATTACHED, {}, *target.mutable_tensor_list(), attachments));
    } else if (const auto* handle = std::get_if<Handle>(&input)) {
      ToProto(*handle, *target.mutable_resource());
    } else {
      target.mutable_output()->set_op(std::get<OutputRef>(input).op);
      target.mutable_output()->set_index(std::get<OutputRef>(input).index);
    }
  }
  return absl::OkStatus();
}

bool TakesOutputs(const Op& op) {
  return std::ranges::any_of(
      op.inputs, [](const auto& input) { return std::holds_alternative<OutputRef>(input.second); });
}

// An ExecuteRequest, which may be sent several times.
struct Request {
  absl::Status Fill(absl::Span<const Op> ops, uint64_t scope) {
    proto.set_reply_encoding(v1::ATTACHED);
    proto.set_scope(scope);
    for (const Op& op : ops) TY_RETURN_IF_ERROR(AddOp(op, proto, attachments));
    return absl::OkStatus();
  }

  google::protobuf::Arena arena;
  v1::ExecuteRequest& proto = *google::protobuf::Arena::CreateMessage<v1::ExecuteRequest>(&arena);
  Attachments attachments;
  grpc::ByteBuffer reply;
};

absl::Status ReadReply(grpc::ByteBuffer& reply, google::protobuf::Arena& arena,
                       std::vector<Outputs>& outputs) {
  auto& response = *google::protobuf::Arena::CreateMessage<v1::ExecuteResponse>(&arena);
  absl::StatusOr<Attachments> attachments;
  TY_RETURN_IF_ERROR(DecodeFrame(reply, {}, response, attachments));
  TY_RETURN_IF_ERROR(attachments.status());
  for (const v1::OpResult& result : response.results()) {
    Outputs& values = outputs.emplace_back();
    for (const v1::Value& value : result.outputs()) {
      TY_ASSIGN_OR_RETURN(values.emplace_back(), FromProto(value, *attachments, {}));
    }
  }
  return {static_cast<absl::StatusCode>(response.failure().code()), response.failure().message()};
}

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

absl::Status Ask(Call& call, const Message& request, Message& response, absl::Time deadline) {
  grpc::ByteBuffer reply;
  TY_RETURN_IF_ERROR(call.Exchange(Serialize(request), /*last=*/true, deadline, reply));
  return Parse(reply, response);
}

class CallTransfer final : public Transfer {
 public:
  CallTransfer(Channel& channel, const std::string& method, absl::Duration timeout)
      : call_(channel, method), timeout_(timeout) {}

  absl::StatusOr<bool> Send(const Message& request, bool last) override {
    return call_.Send(Serialize(request), last, absl::Now() + timeout_);
  }

  absl::StatusOr<bool> Receive(Message& reply) override {
    grpc::ByteBuffer bytes;
    TY_ASSIGN_OR_RETURN(const bool replied, call_.Receive(absl::Now() + timeout_, bytes));
    if (replied) TY_RETURN_IF_ERROR(Parse(bytes, reply));
    return replied;
  }

 private:
  Call call_;
  const absl::Duration timeout_;
};

struct CallScope final : Scope {
  explicit CallScope(Channel& channel) : call(channel, MethodPath("OpenScope")) {}
  uint64_t id() const override { return response.scope(); }

  Call call;
  v1::OpenScopeResponse response;
};

// Lends each calling thread an ExecuteStream of its own, which saves the set-up of a call for each
// request and lets a timeout simply end the stream.
class GrpcConnection final : public Connection {
 public:
  GrpcConnection(const std::string& address, absl::Duration timeout,
                 std::unique_ptr<Channel> channel)
      : address_(address), timeout_(timeout), channel_(std::move(channel)) {}

  absl::Status Handshake(absl::Duration timeout) {
    const absl::Time deadline = absl::Now() + timeout;
    absl::Status status = AskForInfo(deadline).status();
    while (absl::IsUnavailable(status) && absl::Now() < deadline) {
      absl::SleepFor(absl::Milliseconds(10));
      status = AskForInfo(deadline).status();
    }
    if (status.ok() || absl::IsUnauthenticated(status)) return status;
    std::string question = ", and without TLS?";
    if (channel_->uses_tls) {
      // Only a call that does not wait hears why the last connection failed.
      Call call(*channel_, MethodPath("GetServerInfo"));
      v1::GetServerInfoResponse info;
      status = Ask(call, v1::GetServerInfoRequest(), info, absl::Now() + absl::Milliseconds(100));
      question = absl::StrCat(" with TLS, and does each side trust the other's certificate? (",
                              Printable(status.message()), ")");
    }
    return Error(absl::StatusCode::kUnavailable,
                 "no tensoryard daemon answered at %s within %s; is it running%s",
                 Printable(address_), absl::FormatDuration(timeout), question);
  }

  int64_t max_message_bytes() const override { return max_message_bytes_; }
  int64_t outage_count() const override { return outage_count_; }

  absl::Status Unary(const std::string& method, const Message& request, Message& response,
                     const CallOptions& options, v1::RequestId* id) override {
    return Retry(options, id, [&](absl::Time deadline) {
      Call call(*channel_, MethodPath(method));
      return Ask(call, request, response, deadline);
    });
  }

  absl::Status CheckHealth(const CallOptions& options) override {
    using Response = grpc::health::v1::HealthCheckResponse;
    const absl::Time deadline = absl::Now() + Timeout(options);
    // A lost connection comes back only while someone polls for it, for longer than the back-off.
    const absl::Duration patience = std::min(absl::Seconds(1), Timeout(options) / 2);
    channel_->link->WaitForConnected(absl::ToChronoTime(absl::Now() + patience));
    Call call(*channel_, "/grpc.health.v1.Health/Check");
    Response response;
    TY_RETURN_IF_ERROR(
        Explain(Ask(call, grpc::health::v1::HealthCheckRequest(), response, deadline), options));
    if (response.status() == Response::SERVING) return absl::OkStatus();
    return Error(absl::StatusCode::kUnavailable, "the daemon is %s: it is recovering or stopping",
                 Response::ServingStatus_Name(response.status()));
  }

  absl::Status RunTransfer(const std::string& method, const CallOptions& options, v1::RequestId* id,
                           const std::function<absl::Status(Transfer&)>& attempt) override {
    return Retry(options, id, [&](absl::Time& deadline) {
      CallTransfer transfer(*channel_, MethodPath(method), Timeout(options));
      absl::Status status = attempt(transfer);
      deadline = absl::Now() + Timeout(options);
      return status;
    });
  }

  absl::Status Execute(absl::Span<const Op> ops, uint64_t scope, const CallOptions& options,
                       std::vector<Outputs>& outputs) override {
    Request request;
    TY_RETURN_IF_ERROR(request.Fill(ops, scope));
    TY_RETURN_IF_ERROR(Retry(options, request.proto.mutable_id(), [&](absl::Time deadline) {
      return Send(request, deadline, absl::ZeroDuration());
    }));
    return ReadReply(request.reply, request.arena, outputs);
  }

  absl::Status ExecuteWaiting(absl::Span<const Op> ops, uint64_t scope, const CallOptions& options,
                              std::vector<Outputs>& outputs) override {
    absl::Time since = absl::Now();
    const absl::Time end = since + options.timeout.value_or(absl::InfiniteDuration());
    // An op that takes another's output cannot be sent without it.
    const absl::Duration slice =
        std::ranges::any_of(ops, TakesOutputs) ? absl::InfiniteDuration() : kWaitSlice;
    for (absl::Time start = since;; start = absl::Now()) {
      const absl::Time slice_end = std::min(end, start + slice);
      Request request;
      TY_RETURN_IF_ERROR(request.Fill(ops, scope));
      TY_RETURN_IF_ERROR(Retry(options, request.proto.mutable_id(), [&](absl::Time& outage_end) {
        const bool is_first = start == since && request.proto.id().retry_age_micros() == 0;
        request.proto.set_waited_micros(
            is_first ? 0 : std::max<int64_t>(0, absl::ToInt64Microseconds(absl::Now() - since)));
        absl::Status sent = Send(request, std::max(slice_end, absl::Now()), kWaitGrace);
        outage_end = std::min(end, absl::Now() + timeout_);
        const bool is_silent = absl::IsDeadlineExceeded(sent) && slice_end < end;
        return is_silent ? absl::UnavailableError("it has stopped answering") : sent;
      }));
      const size_t done = outputs.size();
      absl::Status status = ReadReply(request.reply, request.arena, outputs);
      if (slice_end == end || !absl::IsDeadlineExceeded(status)) return status;
      if (outputs.size() > done) since = start;
      ops.remove_prefix(outputs.size() - done);
    }
  }

  absl::StatusOr<bool> AnyWaits(absl::Span<const Op> ops, const CallOptions& options) override {
    std::unique_lock lock(mu_);
    if (!waiting_ops_) {
      lock.unlock();
      v1::ListOpsResponse all;
      TY_RETURN_IF_ERROR(Unary("ListOps", v1::ListOpsRequest(), all, options, nullptr));
      lock.lock();
      waiting_ops_.emplace();
      for (const v1::OpDef& def : all.ops()) {
        if (!def.waits()) continue;
        waiting_ops_->insert(def.name());
        waiting_ops_->insert(def.aliases().begin(), def.aliases().end());
      }
    }
    return std::ranges::any_of(
        ops, [&waiting = *waiting_ops_](const Op& op) { return waiting.contains(op.name); });
  }

  absl::StatusOr<std::unique_ptr<Scope>> OpenScope(const CallOptions& options) override {
    std::unique_ptr<CallScope> scope;
    TY_RETURN_IF_ERROR(Retry(options, nullptr, [&](absl::Time deadline) {
      scope = std::make_unique<CallScope>(*channel_);
      return Ask(scope->call, v1::OpenScopeRequest(), scope->response, deadline);
    }));
    return scope;
  }

  absl::StatusOr<uint64_t> OwnScope(const CallOptions& options) override {
    std::unique_lock lock(scope_mu_);
    const auto is_open = [this] {
      return own_scope_ != nullptr && static_cast<CallScope&>(*own_scope_).call.IsOpen();
    };
    if (is_open()) return own_scope_->id();
    lock.unlock();  // So that no caller waits out another's timeout.
    TY_ASSIGN_OR_RETURN(std::unique_ptr<Scope> opened, OpenScope(options));
    lock.lock();
    if (!is_open()) own_scope_ = std::move(opened);
    return own_scope_->id();
  }

 private:
  struct IdleStream {
    std::unique_ptr<Call> call;
    absl::Time since;
  };

  absl::Duration Timeout(const CallOptions& options) const {
    return options.timeout.value_or(timeout_);
  }

  // The daemon is told `deadline`, and has `grace` more to answer.
  absl::Status Send(Request& request, absl::Time deadline, absl::Duration grace) {
    constexpr int64_t kRetryFieldBytes = 32;  // The most that a retry adds.
    const absl::Time now = absl::Now();
    request.proto.set_timeout_micros(
        std::max<int64_t>(1, absl::ToInt64Microseconds(deadline - now)));
    grpc::ByteBuffer bytes;
    EncodeFrame(request.proto, request.attachments, bytes);
    // gRPC would send all of it, only for the daemon to end the stream.
    const int64_t size =
        bytes.Length() + (request.proto.id().retry_age_micros() == 0 ? kRetryFieldBytes : 0);
    if (size > max_message_bytes_) return MessageTooLarge("request", size, max_message_bytes_);
    std::unique_ptr<Call> stream = BorrowStream(now);
    TY_RETURN_IF_ERROR(stream->Exchange(bytes, /*last=*/false, deadline + grace, request.reply));
    ReturnStream(std::move(stream));
    return absl::OkStatus();
  }

  // Waits for a connection too.
  absl::StatusOr<v1::GetServerInfoResponse> AskForInfo(absl::Time deadline) {
    Call call(*channel_, MethodPath("GetServerInfo"), /*wait_for_ready=*/true);
    v1::GetServerInfoResponse info;
    TY_RETURN_IF_ERROR(Ask(call, v1::GetServerInfoRequest(), info, deadline));
    max_message_bytes_ = info.max_message_bytes();
    return info;
  }

  // Runs `attempt(deadline)` until it gives anything but UNAVAILABLE, or the deadline passes.
  template <typename Attempt>
  absl::Status Retry(const CallOptions& options, v1::RequestId* id, Attempt attempt) {
    const RequestIds::Lease lease(ids_, id);
    for (absl::Time deadline = absl::Now() + Timeout(options);; lease.MarkRetry()) {
      absl::Status status = attempt(deadline);
      if (!absl::IsUnavailable(status)) return Explain(status, options);
      ++outage_count_;
      // Waiting apart from the request keeps its stated age true, and spares sending it in vain.
      for (bool is_back = false; !is_back;) {
        absl::SleepFor(std::min(absl::Milliseconds(10), deadline - absl::Now()));
        const auto info = AskForInfo(deadline);
        if (absl::IsUnauthenticated(info.status())) return info.status();
        is_back = info.ok() && !info->recovering();
        if (info.ok() && !is_back)
          status = absl::UnavailableError("it is still recovering its data");
        if (absl::Now() >= deadline) return Explain(status, options);
      }
    }
  }

  absl::Status Explain(const absl::Status& status, const CallOptions& options) const {
    if (absl::IsDeadlineExceeded(status)) {
      return Error(status.code(), "the daemon at %s did not answer within %s", address_,
                   absl::FormatDuration(Timeout(options)));
    }
    if (!absl::IsUnavailable(status)) return status;
    return Annotate(status, absl::StrCat("the daemon at ", address_, " cannot be reached"));
  }

  std::unique_ptr<Call> BorrowStream(absl::Time now) {
    while (true) {
      IdleStream idle;
      {
        const std::lock_guard lock(mu_);
        if (idle_.empty()) break;
        idle = std::move(idle_.back());
        idle_.pop_back();
      }
      // Looking costs a system call, and a stream that has just worked has very likely not ended.
      if (now - idle.since < absl::Milliseconds(2) || idle.call->IsOpen()) {
        return std::move(idle.call);
      }
      ++outage_count_;
    }
    return std::make_unique<Call>(*channel_, MethodPath("ExecuteStream"));
  }

  void ReturnStream(std::unique_ptr<Call> stream) {
    constexpr size_t kMaxIdle = 64;
    const std::lock_guard lock(mu_);
    if (idle_.size() < kMaxIdle) idle_.push_back({std::move(stream), absl::Now()});
  }

  const std::string address_;
  const absl::Duration timeout_;
  const std::unique_ptr<Channel> channel_;
  std::atomic<int64_t> max_message_bytes_ = 0;
  std::atomic<int64_t> outage_count_ = 0;
  RequestIds ids_;
  std::mutex mu_;
  std::vector<IdleStream> idle_;                      // Guarded by mu_.
  std::optional<std::set<std::string>> waiting_ops_;  // Guarded by mu_.
  std::mutex scope_mu_;
  std::unique_ptr<Scope> own_scope_;  // Guarded by scope_mu_.
};

}  // namespace

absl::StatusOr<std::shared_ptr<Connection>> Connection::Open(const std::string& address,
                                                             const ClientOptions& options) {
  KeepMessageBuffersWarm();
  TY_ASSIGN_OR_RETURN(auto channel, Channel::Open(address, options.credentials));
  auto connection = std::make_shared<GrpcConnection>(address, options.timeout, std::move(channel));
  TY_RETURN_IF_ERROR(connection->Handshake(options.connect_timeout));
  return connection;
}

absl::Status Connection::Probe(const std::string& address, const ClientOptions& options) {
  TY_ASSIGN_OR_RETURN(auto channel, Channel::Open(address, options.credentials));
  return GrpcConnection(address, options.connect_timeout, std::move(channel)).CheckHealth({});
}

absl::StatusOr<ResourceInfo> Connection::Describe(const Handle& handle,
                                                  const CallOptions& options) {
  v1::DescribeResourceRequest request;
  ToProto(handle, *request.mutable_resource());
  v1::DescribeResourceResponse response;
  TY_RETURN_IF_ERROR(Unary("DescribeResource", request, response, options));
  return FromProto(response.info());
}

absl::Status Connection::Delete(const Handle& handle, const CallOptions& options) {
  v1::DeleteResourceRequest request;
  ToProto(handle, *request.mutable_resource());
  v1::DeleteResourceResponse response;
  return Unary("DeleteResource", request, response, options, request.mutable_id());
}

absl::StatusOr<Outputs> Connection::Run(const Op& op, const CallOptions& options, uint64_t scope) {
  std::vector<Outputs> outputs;
  TY_RETURN_IF_ERROR(Execute({&op, 1}, scope, options, outputs));
  return std::move(outputs.at(0));
}

absl::StatusOr<Outputs> Connection::RunWaiting(const Op& op, const CallOptions& options) {
  std::vector<Outputs> outputs;
  TY_RETURN_IF_ERROR(ExecuteWaiting({&op, 1}, 0, options, outputs));
  return std::move(outputs.at(0));
}

}  // namespace tensoryard::client
