#include "server/cluster/routing/relay.h"

#include "grpcpp/support/byte_buffer.h"
#include "kernels/op_access.h"
#include "wire/framing.h"

namespace tensoryard::cluster {
namespace {

using std::chrono::microseconds;
using Kind = Placement::Kind;

absl::Status EncodeOp(const OpCall& call, const Allocator& allocator, v1::Op& op,
                      Attachments& attachments) {
  op.set_op(call.def->name);
  op.set_node_name(call.node_name);
  for (size_t i = 0; i < call.attrs.size(); ++i) {
    if (call.attrs[i] != call.def->attrs[i].default_value)
      ToProto(*call.attrs[i], (*op.mutable_attrs())[call.def->attrs[i].name]);
  }
  for (size_t i = 0; i < call.inputs.size(); ++i) {
    if (std::holds_alternative<std::monostate>(call.inputs[i])) continue;
    v1::Input& input = (*op.mutable_inputs())[call.def->inputs[i].name];
    if (const auto* tensor = std::get_if<Tensor>(&call.inputs[i])) {
      TY_RETURN_IF_ERROR(
          ToProto(*tensor, v1::ATTACHED, allocator, *input.mutable_tensor(), attachments));
    } else if (const auto* list = std::get_if<TensorList>(&call.inputs[i])) {
      TY_RETURN_IF_ERROR(
          ToProto(*list, v1::ATTACHED, allocator, *input.mutable_tensor_list(), attachments));
    } else if (const auto* ref = std::get_if<OutputRef>(&call.inputs[i])) {
      input.mutable_output()->set_op(ref->op);
      input.mutable_output()->set_index(ref->index);
    } else {
      ToProto(std::get<Handle>(call.inputs[i]), *input.mutable_resource());
    }
  }
  return absl::OkStatus();
}

absl::Status EncodeRequest(const OpCall& call, const Allocator& allocator,
                           v1::ExecuteRequest& request, Attachments& attachments) {
  if (call.transaction == nullptr)
    return EncodeOp(call, allocator, *request.add_ops(), attachments);
  for (const OpCall& each : call.transaction->calls) {
    v1::Op& op = *request.add_transaction();
    op.set_discard_outputs(each.discard_outputs);
    TY_RETURN_IF_ERROR(EncodeOp(each, allocator, op, attachments));
  }
  return absl::OkStatus();
}

absl::StatusOr<Outputs> ReadOutputs(const OpDef& def, grpc::ByteBuffer& bytes,
                                    const Allocator& allocator, v1::ExecuteResponse& response) {
  absl::StatusOr<Attachments> attachments;
  TY_RETURN_IF_ERROR(DecodeFrame(bytes, allocator, response, attachments));
  TY_RETURN_IF_ERROR(attachments.status());
  if (response.results().empty())
    return absl::UnimplementedError("the shard's daemon is too old to run a transaction");
  Outputs outputs;
  for (const v1::OpResult& result : response.results()) {
    for (const v1::Value& value : result.outputs()) {
      TY_ASSIGN_OR_RETURN(outputs.emplace_back(), FromProto(value, *attachments, allocator));
    }
  }
  if (std::ranges::equal(
          outputs, def.outputs, {}, [](const Value& value) { return TypeOf(value); },
          &ArgDef::type))
    return outputs;
  return absl::InternalError("another daemon gave other outputs than the op has");
}

}  // namespace

Allocator Relay::AllocatorFor(const OpDef& def) const {
  // A write's outputs may overdraw the budget: a tuple that the op has taken exists nowhere else.
  return {
      .budget = &context_.manager.budget(), .overdraw = !def.runs_as_read(), .share_of_spare = 1};
}

absl::Status Relay::Write(const Router::ForwardedOp& forwarded, const FanOut& fan_out,
                          Instant began, const ShardCaller::Part& part, grpc::ByteBuffer& bytes) {
  OpCall call = *forwarded.call;
  if (fan_out.shape != nullptr) TY_RETURN_IF_ERROR(fan_out.shape(part, call));
  peer::Relay relay;
  Attachments attachments;
  v1::ExecuteRequest& request = *relay.mutable_request();
  TY_RETURN_IF_ERROR(
      EncodeRequest(call, ForRequests(context_.manager.budget()), request, attachments));
  if (fan_out.is_in_parts) request.set_slots(HashSlotsToBytes(part.hash_slots));
  request.set_reply_encoding(static_cast<v1::TensorEncoding>(forwarded.reply_encoding));
  request.set_waited_micros(
      (forwarded.waited + std::chrono::floor<microseconds>(Now() - began)).count());
  std::optional<microseconds> timeout = fan_out.longest_wait;
  if (forwarded.cancellation != nullptr && forwarded.cancellation->deadline() != kNever) {
    timeout = std::min(timeout.value_or(microseconds::max()),
                       std::chrono::ceil<microseconds>(forwarded.cancellation->deadline() - Now()));
  }
  if (timeout) request.set_timeout_micros(std::max<int64_t>(timeout->count(), 1));
  relay.set_is_given_up(part.is_given_up);

  relay.mutable_id()->set_client(forwarded.id.client);
  relay.mutable_id()->set_sequence(forwarded.id.sequence);
  relay.mutable_id()->set_acknowledged(forwarded.id.acknowledged);
  relay.mutable_id()->set_retry_age_micros((forwarded.id.retry_age + part.age).count());
  relay.set_op_number(forwarded.number);
  relay.set_reply_bytes(forwarded.reply_bytes);
  if (call.def->only_opens && !forwarded.access->Allows(Right::kWrite, SubjectOf(call)->container))
    relay.set_only_reader(forwarded.access->who());
  SetFolders(forwarded.access->folders(), relay);
  if (call.def->uses_scope && !call.def->only_opens && context_.manager.IsOpen(forwarded.scope)) {
    scopes_.NoteRelayed(forwarded.scope, part.session);
    relay.set_scope(forwarded.scope);
    relay.set_session(context_.directory.session());
  }
  EncodeFrame(relay, attachments, bytes);
  // Check the size here, because gRPC's own refusal would not say what was too large.
  const auto size = static_cast<int64_t>(bytes.Length());
  if (size <= context_.max_message_bytes) return absl::OkStatus();
  return MessageTooLarge("forwarded request", size, context_.max_message_bytes);
}

void Relay::Send(const Router::ForwardedOp& forwarded, FanOut given, Callback<absl::Status> done) {
  const auto fan_out = std::make_shared<FanOut>(std::move(given));
  const OpDef& def = *forwarded.call->def;
  ShardCaller::Question question = {.path = PeerPath("Run"),
                                    .hash_slots = fan_out->hash_slots,
                                    .cancellation = forwarded.cancellation,
                                    .waits = def.waits,
                                    .if_on_several_shards = fan_out->if_on_several_shards};
  question.write = [=, this, began = Now()](const ShardCaller::Part& part,
                                            grpc::ByteBuffer& bytes) {
    return Write(forwarded, *fan_out, began, part, bytes);
  };
  question.read = [this, fan_out, &def, is_repeated = forwarded.is_repeated,
                   is_retry = forwarded.id.retry_age.count() > 0](const ShardCaller::Part& part,
                                                                  grpc::ByteBuffer& bytes) {
    v1::ExecuteResponse response;
    TY_ASSIGN_OR_RETURN(Outputs outputs, ReadOutputs(def, bytes, AllocatorFor(def), response));
    // If only this daemon has sent the op twice, the client's request has not run before.
    if (is_repeated != nullptr && response.is_repeated() && (is_retry || part.age.count() == 0))
      *is_repeated = true;
    return fan_out->take(part, std::move(outputs));
  };
  context_.shards.Ask(std::move(question), std::move(done));
}

void Relay::Forward(const Router::ForwardedOp& forwarded, const Placement& placement, Done done) {
  const auto outputs = std::make_shared<Outputs>();
  FanOut fan_out = {.hash_slots = placement.hash_slots,
                    .is_in_parts = placement.kind == Kind::kPage,
                    .take = [outputs](const ShardCaller::Part&, Outputs given) {
                      *outputs = std::move(given);
                      return absl::OkStatus();
                    }};
  if (placement.hash_slots.count() > 1)
    fan_out.if_on_several_shards = SpansShardsError(*forwarded.call);
  // A remote op cannot report that it has begun to wait. So try it with a short timeout first. If
  // that expires, call `on_wait` and send the op again.
  constexpr microseconds kTimeToPassAsWaiting(20'000);
  const bool tells_of_wait = forwarded.call->def->waits && forwarded.on_wait != nullptr;
  if (tells_of_wait) fan_out.longest_wait = kTimeToPassAsWaiting;
  Send(forwarded, std::move(fan_out),
       [=, this, done = std::move(done)](const absl::Status& status) {
         if (status.ok()) return done(std::move(*outputs));
         if (!tells_of_wait || !absl::IsDeadlineExceeded(status)) return done(status);
         Router::ForwardedOp waiting = forwarded;
         waiting.waited += kTimeToPassAsWaiting;
         std::exchange(waiting.on_wait, nullptr)();
         Forward(waiting, placement, done);
       });
}

}  // namespace tensoryard::cluster
