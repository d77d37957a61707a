#include "server/native/execute_request.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "base/log.h"
#include "kernels/transaction.h"
#include "server/native/request_id.h"
#include "server/rpc/status_conversion.h"

namespace tensoryard {
namespace {

// Rejects strings that only just fit in a request. They could be stored, but no reply would be
// large enough to read them back.
absl::Status CheckTextCanComeBack(const OpCall& call, int64_t max_message_bytes) {
  constexpr int64_t kMargin = 32 << 10;  // For a reply's framing, and the largest numeric key.
  int64_t bytes = 0;
  for (const OpCall::Input& input : call.inputs) {
    const auto* tensor = std::get_if<Tensor>(&input);
    if (tensor != nullptr && tensor->dtype() == DType::kString) bytes += tensor->PackedBytes();
  }
  if (bytes + kMargin <= max_message_bytes) return absl::OkStatus();
  return MessageTooLarge("reply that reads these strings back", bytes + kMargin, max_message_bytes);
}

// Whether the outputs of `list` go nowhere but into its reply: not to a later op, a receipt or the
// merging of several shards' results.
bool OnlyFillsReply(const OpList& list) {
  const auto is_output = [](const OpCall::Input& input) {
    return std::holds_alternative<OutputRef>(input);
  };
  return (list.router == nullptr || list.routing.is_direct) &&
         std::ranges::all_of(list.calls, [&](const OpCall& call) {
           return call.def->runs_as_read() && call.transaction == nullptr &&
                  std::ranges::none_of(call.inputs, is_output);
         });
}

absl::Status AddResult(const Outputs& outputs, v1::TensorEncoding encoding,
                       const Allocator& allocator, v1::ExecuteResponse& response,
                       Attachments& attachments) {
  v1::OpResult& result = *response.add_results();
  for (const Value& output : outputs) {
    TY_RETURN_IF_ERROR(ToProto(output, encoding, allocator, *result.add_outputs(), attachments));
  }
  return absl::OkStatus();
}

// Turns the result of a transaction, which ran as one op, into a result for each of its ops.
void SplitAmongOps(absl::Span<const size_t> output_counts, OpListResult& result) {
  result.failed_op = BlamedOp(result.status);
  if (!result.status.ok()) return;
  Outputs all = std::move(result.outputs.front());
  result.outputs.clear();
  auto next = std::make_move_iterator(all.begin());
  for (const size_t count : output_counts) {
    result.outputs.emplace_back(next, next + count);
    next += count;
  }
}

ExecuteRequest::Reply EncodeReply(OpListResult result, uint64_t tag, v1::TensorEncoding encoding,
                                  MemoryBudget& budget) {
  InlineArena arena;
  auto& response = arena.Make<v1::ExecuteResponse>();
  Attachments attachments;
  // The ops have run, so their outputs must go out; the executor has reserved the room.
  const Allocator allocator = {.budget = &budget, .overdraw = true};
  for (const Outputs& outputs : result.outputs) {
    result.status.Update(AddResult(outputs, encoding, allocator, response, attachments));
  }
  response.set_tag(tag);
  response.set_is_repeated(result.is_repeated);
  if (!result.status.ok()) {
    v1::Failure& failure = *response.mutable_failure();
    failure.set_code(static_cast<int>(result.status.code()));
    failure.set_message(WireMessage(result.status));
    if (result.failed_op) failure.set_op_index(*result.failed_op);
    LogDebug("request failed with %s: %s", absl::StatusCodeToString(result.status.code()),
             failure.message());
  }
  ExecuteRequest::Reply reply{.status = std::move(result.status), .failed_op = result.failed_op};
  EncodeFrame(response, attachments, *reply.message, &budget);
  return reply;
}

}  // namespace

absl::Status ExecuteRequest::Parse(grpc::ByteBuffer& bytes) {
  absl::Status status = DecodeFrame(bytes, allocator(), proto_, attachments_);
  bytes.Clear();
  if (!status.ok()) backend_.activity.OnBadRequest({"", access_.get(), peer_}, status);
  return status;
}

absl::Status ExecuteRequest::Parse(absl::Span<const uint8_t> bytes) {
  absl::Status status = DecodeRequest(bytes, allocator(), proto_, known_ops_, attachments_);
  if (!status.ok()) backend_.activity.OnBadRequest({"", access_.get(), peer_}, status);
  return status;
}

bool ExecuteRequest::HasOpThat(bool (*trait)(const OpDef&)) const {
  return std::ranges::any_of(ops(), [trait](const v1::Op& op) {
    const absl::StatusOr<const OpDef*> def = FindOp(op.op());
    return def.ok() && trait(**def);
  });
}

std::shared_ptr<Cancellation> ExecuteRequest::MakeCancellation(
    std::chrono::system_clock::time_point deadline) const {
  using std::chrono::microseconds;
  constexpr microseconds kForever = std::chrono::years(10);
  microseconds left = kForever;
  if (deadline != std::chrono::system_clock::time_point::max()) {
    left = std::chrono::floor<microseconds>(deadline - std::chrono::system_clock::now());
  }
  if (proto_.timeout_micros() != 0) {
    left = std::min(left, microseconds(std::min<uint64_t>(proto_.timeout_micros(), INT64_MAX)));
  }
  return left >= kForever ? std::make_shared<Cancellation>()
                          : std::make_shared<Cancellation>(Now() + left);
}

void ExecuteRequest::Run(std::shared_ptr<const Cancellation> cancellation, Callback<Reply> done,
                         const std::function<void(OpList&)>& adjust) {
  const v1::TensorEncoding encoding = proto_.reply_encoding();
  OpList list{
      .access = access_,
      .cancellation = std::move(cancellation),
      .waited = FromMicros(proto_.waited_micros()),
      .scope = proto_.scope(),
      .datasets = &backend_.datasets,
      .observer = &backend_.activity,
      .peer = peer_,
      .max_message_bytes = backend_.max_message_bytes,
      .reply_bytes = [encoding](const Value& value) { return EncodedBytesBound(value, encoding); },
      .reply_copies = encoding == v1::ATTACHED ? 0 : 2,
      .router = backend_.router};
  OpListResult refusal;
  refusal.status = Bind(list, refusal.failed_op);
  attachments_ = Attachments();
  if (adjust != nullptr) adjust(list);
  if (reply_memory_ != nullptr && encoding == v1::ATTACHED && OnlyFillsReply(list))
    list.reply_memory = reply_memory_;
  std::vector<size_t> output_counts;
  if (refusal.status.ok() && is_transaction())
    output_counts = OutputCounts(*list.calls.front().transaction);
  auto reply = [tag = tag(), has_id = !proto_.id().client().empty(), encoding, &backend = backend_,
                counts = std::move(output_counts), done = std::move(done)](OpListResult result) {
    if (absl::IsCancelled(result.status) && backend.gate.phase() == Phase::kStopping) {
      result.status = CheckServing(Phase::kStopping);
    }
    if (!counts.empty()) SplitAmongOps(counts, result);
    // Two statements, so that the outputs are released before the client can hear back.
    Reply encoded = EncodeReply(std::move(result), tag, encoding, backend.manager.budget());
    encoded.may_be_put_off = has_id && absl::IsUnavailable(encoded.status);
    done(std::move(encoded));
  };
  if (refusal.status.ok()) return Execute(backend_.manager, std::move(list), std::move(reply));
  backend_.activity.OnBadRequest({"", access_.get(), peer_}, refusal.status);
  reply(std::move(refusal));
}

absl::Status ExecuteRequest::Bind(OpList& list, std::optional<size_t>& failed_op) {
  TY_RETURN_IF_ERROR(Annotate(attachments_.status(), "receiving the request"));
  if (is_transaction() && (!with_ops().ops().empty() || !proto_.slots().empty()))
    return Invalid("a request with a transaction must have neither ops nor slots");
  const size_t count = ops().size();
  if (count > kMaxOpsPerRequest) {
    return Invalid("a request may have at most %d ops, got %d", kMaxOpsPerRequest, count);
  }
  if (!v1::TensorEncoding_IsValid(proto_.reply_encoding())) {
    return Invalid("reply_encoding must be PACKED, TYPED or ATTACHED, got %d",
                   static_cast<int>(proto_.reply_encoding()));
  }
  TY_ASSIGN_OR_RETURN(list.id, FromProto(proto_.id(), *access_));
  if (!proto_.slots().empty()) {
    if (backend_.router == nullptr)
      return Invalid("slots is for a cluster, and this daemon is in none");
    TY_ASSIGN_OR_RETURN(list.routing.hash_slots, HashSlotsFromBytes(proto_.slots()));
  }
  list.routing.is_direct = proto_.direct() || list.routing.hash_slots;
  list.routing.reply_encoding = proto_.reply_encoding();
  list.calls.reserve(count);
  for (size_t i = 0; i < count; ++i) {
    const v1::Op& op = ops()[static_cast<int>(i)];
    if (const absl::Status status = BindOp(op, list.calls); !status.ok()) {
      failed_op = i;
      return BlameOp(status, Printable(Truncate(op.op(), 80)), i, count);
    }
  }
  if (!is_transaction()) return absl::OkStatus();
  absl::StatusOr<OpCall> whole = MakeTransaction(std::exchange(list.calls, {}));
  failed_op = BlamedOp(whole.status());
  TY_ASSIGN_OR_RETURN(OpCall call, std::move(whole));
  list.calls.push_back(std::move(call));
  return absl::OkStatus();
}

absl::Status ExecuteRequest::BindOp(const v1::Op& op, std::vector<OpCall>& calls) {
  TY_ASSIGN_OR_RETURN(const OpDef* def, FindOp(op.op()));
  OpCall call(*def, op.node_name().empty() ? op.op() : op.node_name());
  call.discard_outputs = op.discard_outputs();
  for (const auto& [name, proto] : op.attrs()) {
    absl::StatusOr<AttrValue> value = FromProto(proto);
    if (!value.ok()) return Annotate(value.status(), absl::StrCat("attribute ", Quote(name)));
    TY_RETURN_IF_ERROR(call.SetAttr(name, *std::move(value)));
  }
  for (const auto& [name, proto] : op.inputs()) {
    absl::StatusOr<OpCall::Input> input = DecodeInput(proto);
    if (!input.ok()) return Annotate(input.status(), absl::StrCat("input ", Quote(name)));
    TY_RETURN_IF_ERROR(call.SetInput(name, *std::move(input), calls));
  }
  TY_RETURN_IF_ERROR(call.CheckComplete());
  TY_RETURN_IF_ERROR(CheckTextCanComeBack(call, backend_.max_message_bytes));
  calls.push_back(std::move(call));
  return absl::OkStatus();
}

absl::StatusOr<Tensor> ExecuteRequest::DecodeTensor(const v1::Tensor& tensor) {
  // Allow each attachment one use. Validating a large one for thousands of uses would take minutes.
  if (tensor.has_attachment() && !used_attachments_.insert(tensor.attachment()).second) {
    return Invalid("attachment %d belongs to another tensor", tensor.attachment());
  }
  return FromProto(tensor, *attachments_, allocator());
}

absl::StatusOr<OpCall::Input> ExecuteRequest::DecodeInput(const v1::Input& input) {
  switch (input.source_case()) {
    case v1::Input::kTensor:
      return DecodeTensor(input.tensor());
    case v1::Input::kTensorList: {
      TensorList list;
      for (const v1::Tensor& tensor : input.tensor_list().tensors()) {
        TY_ASSIGN_OR_RETURN(list.emplace_back(), DecodeTensor(tensor));
      }
      return OpCall::Input(std::move(list));
    }
    case v1::Input::kResource:
      return OpCall::Input(FromProto(input.resource()));
    case v1::Input::kOutput:
      return OpCall::Input(OutputRef{input.output().op(), input.output().index()});
    case v1::Input::SOURCE_NOT_SET:
      break;
  }
  return OpCall::Input();
}

}  // namespace tensoryard
