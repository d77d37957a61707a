#include "server/tf_ps/context.h"

#include "absl/strings/str_format.h"
#include "base/text.h"
#include "server/tf_ps/values.h"

namespace tensoryard::tf_ps {
namespace {

constexpr size_t kMaxCompiledFunctions = 4096;
// The memory charged for each kept value, which is enough for a handle's names too.
constexpr int64_t kValueBytes = 512;

std::string DeviceOf(const eager::Placement& placement) {
  return absl::StrFormat("/job:%s/replica:%d/task:%d/device:CPU:0", Truncate(placement.job(), 1024),
                         placement.replica(), placement.task());
}

std::chrono::seconds MaxIdle(const eager::ContextRequest& request) {
  const std::chrono::seconds asked(request.keep_alive_seconds());
  return asked.count() > 0 ? std::min(asked, Workspace::kLongestIdle) : Workspace::kLongestIdle;
}

}  // namespace

int64_t CostOf(const eager::Operation& operation) {
  int64_t bytes = 0;
  for (const auto& input : operation.inputs()) bytes += CostOf(input.tensor());
  for (const auto& [name, attr] : operation.attrs())
    bytes += attr.has_function() || attr.list().functions_size() > 0 ? kMaxInlineBytes + 1
                                                                     : CostOf(attr.tensor());
  return bytes;
}

Context::Context(const Host& host, const eager::ContextRequest& request)
    : host_(host),
      id_(request.context_id()),
      view_id_(request.view_id()),
      workspace_(
          std::make_shared<Workspace>(host, DeviceOf(request.placement()), MaxIdle(request))),
      library_(host, kMaxCompiledFunctions) {}

absl::Status Context::SetCluster(const eager::Placement& placement, const Caller& caller) {
  constexpr size_t kMaxAddressBytes = 300;
  auto cluster = std::make_shared<TensorFlowCluster>(TensorFlowCluster{.creator = caller.host});
  int64_t bytes = 0;
  for (const auto& job : placement.cluster().jobs())
    bytes += job.addresses_size() * static_cast<int64_t>(2 * kMaxAddressBytes + job.name().size());
  TY_ASSIGN_OR_RETURN(cluster->memory, host_.allocator().Reserve(bytes));
  for (const auto& job : placement.cluster().jobs()) {
    for (const auto& [task, address] : job.addresses())
      cluster->addresses.emplace(std::pair(job.name(), task), Truncate(address, kMaxAddressBytes));
  }
  // Two tasks are just the client and this daemon.
  order_->SetShared(cluster->addresses.size() > 2);
  const MutexLock lock(mu_);
  cluster_ = std::move(cluster);
  return absl::OkStatus();
}

std::shared_ptr<Step> Context::NewStep(Caller caller, std::optional<int64_t> step_id,
                                       std::function<void()> on_wait) {
  const MutexLock lock(mu_);
  return std::make_shared<Step>(Step::Params{workspace_, std::move(caller), cluster_,
                                             step_id.value_or(static_cast<int64_t>(id_)),
                                             std::move(on_wait)});
}

absl::StatusOr<GraphValues> Context::InputsOf(const eager::Operation& operation) const {
  TY_RETURN_IF_ERROR(
      host_.allocator().Reserve(kValueBytes * (operation.inputs_size() + 1)).status());
  GraphValues inputs;
  for (const auto& input : operation.inputs()) {
    if (input.has_tensor()) {
      TY_ASSIGN_OR_RETURN(inputs.emplace_back(), workspace_->Decode(input.tensor()));
      continue;
    }
    const eager::Output& output = input.output();
    const MutexLock lock(mu_);
    if (const auto found = values_.find({output.op_id(), output.index()}); found != values_.end()) {
      TY_ASSIGN_OR_RETURN(inputs.emplace_back(), found->second.value);
    } else if (!output.device().empty() && output.device() != workspace_->device()) {
      return Error(absl::StatusCode::kUnimplemented,
                   "input %d is on %s, and tensoryard drives no other task; move the call out of "
                   "the device scope",
                   inputs.size(), Quote(output.device()));
    } else {
      return Invalid(
          "input %d is output %d of op %d, which tensoryard does not hold: that op has failed, or "
          "the daemon has restarted since",
          inputs.size(), output.index(), output.op_id());
    }
  }
  return inputs;
}

void Context::Keep(int64_t op_id, int32_t index, absl::StatusOr<GraphValue> value) {
  Kept kept = {std::move(value), Reservation(&host_.manager.budget())};
  kept.memory.Resize(kValueBytes);
  const MutexLock lock(mu_);
  if (!is_closed_) std::swap(values_[{op_id, index}], kept);
}

void Context::Release(const eager::Output& output) {
  decltype(values_)::node_type released;
  const MutexLock lock(mu_);
  released = values_.extract(std::pair(output.op_id(), output.index()));
}

void Context::HoldError(const absl::Status& status) {
  const MutexLock lock(mu_);
  held_error_.Update(status);
}

void Context::NoteBrokenStream(uint64_t view_id) {
  const MutexLock lock(mu_);
  broken_view_ = view_id;
}

absl::Status Context::TakeError() {
  const MutexLock lock(mu_);
  if (std::exchange(broken_view_, std::nullopt) == view_id_.load()) {
    held_error_.Update(Error(absl::StatusCode::kDataLoss,
                             "the stream of ops to tensoryard broke, and those on their way are "
                             "lost. Either the network failed, or a tensor was over the daemon's "
                             "--max-message-size of %s",
                             FormatBytes(host_.max_message_bytes)));
  }
  return std::exchange(held_error_, absl::OkStatus());
}

void Context::RunComponent(const eager::ComponentCall& call, Caller caller,
                           const Cancellation& cancellation, grpc::ByteBuffer& reply,
                           Callback<absl::Status> done) {
  const eager::Operation& operation = call.operation();
  const std::shared_ptr<Step> step = NewStep(std::move(caller), operation.step_id());
  step->AbortOn(cancellation);
  const Callback<GraphResult> finish = [this, self = shared_from_this(), &call, &reply,
                                        done = std::move(done)](GraphResult results) {
    const absl::Status status = AnswerComponent(call, std::move(results), reply);
    if (!status.ok()) host_.rendezvous->EndStep(call.operation().step_id(), status);
    done(status);
  };
  const auto run = [=, this, &operation](const absl::StatusOr<FunctionPtr>& function) {
    GraphResult inputs = function.ok() ? InputsOf(operation) : function.status();
    inputs.ok() ? step->Run(*function, *std::move(inputs), finish) : finish(inputs.status());
  };
  const auto start = [=, this, &operation] {
    if (const absl::Status held = TakeError(); !held.ok()) return finish(held);
    host_.Run(CostOf(operation),
              [=, this, &operation] { library_.CompileFunction(operation.name(), run); });
  };
  operation.id() < 0 ? start() : order_->AfterEarlier(operation.id(), start);
}

absl::Status Context::AnswerComponent(const eager::ComponentCall& call, GraphResult results,
                                      grpc::ByteBuffer& reply) {
  TY_RETURN_IF_ERROR(results.status());
  FrameWriter frame;
  if (call.operation().id() < 0) {
    TY_ASSIGN_OR_RETURN(const auto tensors, Encode(host_, *results, workspace_->device()));
    for (const FramedTensor& tensor : tensors)
      tensor.AddTo(frame, eager::ComponentReply::kTensorsFieldNumber);
  } else {
    if (std::ssize(*results) != call.output_indices_size()) {
      return Invalid("function %s has %d results, but the call names %d",
                     Quote(call.operation().name()), results->size(), call.output_indices_size());
    }
    eager::ComponentReply shapes;
    AddShapes(*results, *shapes.mutable_shapes());
    frame.AddMessage(shapes, &host_.manager.budget());
    for (int i = 0; i < call.output_indices_size(); ++i)
      Keep(call.operation().id(), call.output_indices(i), std::move((*results)[i]));
  }
  std::move(frame).Finish(reply);
  return absl::OkStatus();
}

void Context::Close() {
  workspace_->Close();
  decltype(values_) values;
  const MutexLock lock(mu_);
  is_closed_ = true;
  values.swap(values_);
}

}  // namespace tensoryard::tf_ps
