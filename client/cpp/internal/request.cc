#include "client/cpp/internal/request.h"

#include "absl/time/clock.h"
#include "base/text.h"
#include "tensor/status.h"

namespace tensoryard::client {
namespace {

absl::Status AddOp(const Op& op, v1::ExecuteRequest& request, Attachments& attachments) {
  v1::Op& proto = op.is_in_transaction ? *request.add_transaction() : *request.add_ops();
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

}  // namespace

Request::Request(absl::Span<const Op> ops, uint64_t scope) : ops(ops) {
  proto.set_reply_encoding(v1::ATTACHED);
  proto.set_scope(scope);
}

absl::Status Request::Encode(absl::Time deadline, int64_t max_bytes, grpc::ByteBuffer& bytes) {
  constexpr int64_t kRetryFieldBytes = 32;  // The most that a retry adds.
  for (const Op& op : ops.subspan(proto.ops_size() + proto.transaction_size()))
    TY_RETURN_IF_ERROR(AddOp(op, proto, attachments_));
  proto.set_timeout_micros(std::max<int64_t>(1, absl::ToInt64Microseconds(deadline - absl::Now())));
  EncodeFrame(proto, attachments_, bytes);
  // Check the size here: gRPC would send the whole request, only for the daemon to end the stream.
  const int64_t size = bytes.Length() + (is_retry() ? 0 : kRetryFieldBytes);
  return size <= max_bytes ? absl::OkStatus() : MessageTooLarge("request", size, max_bytes);
}

absl::Status Request::AwaitReply(Stream& stream, absl::Time deadline) {
  auto& response = arena_.Make<v1::ExecuteResponse>();
  TY_ASSIGN_OR_RETURN(const Attachments attachments, stream.Receive(deadline, response));
  outputs.clear();
  for (const v1::OpResult& result : response.results()) {
    Outputs& values = outputs.emplace_back();
    for (const v1::Value& value : result.outputs()) {
      TY_ASSIGN_OR_RETURN(values.emplace_back(), FromProto(value, attachments, {}));
    }
  }
  status = {static_cast<absl::StatusCode>(response.failure().code()), response.failure().message()};
  return absl::OkStatus();
}

absl::Status Exchange(DaemonConnection& daemon, Request& request, absl::Time deadline,
                      absl::Duration grace, int64_t max_bytes) {
  grpc::ByteBuffer bytes;
  TY_RETURN_IF_ERROR(request.Encode(deadline, max_bytes, bytes));
  std::unique_ptr<Stream> stream = daemon.streams().Borrow(request.needs_grpc(), deadline);
  TY_RETURN_IF_ERROR(stream->Send(bytes, deadline + grace));
  TY_RETURN_IF_ERROR(request.AwaitReply(*stream, deadline + grace));
  daemon.streams().Return(std::move(stream));
  return absl::OkStatus();
}

}  // namespace tensoryard::client
