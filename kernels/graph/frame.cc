#include "kernels/graph/frame.h"

#include <condition_variable>
#include <mutex>
#include <utility>

#include "kernels/op_context.h"

namespace tensoryard {
namespace {

constexpr int64_t kFrameBytes = 512;
constexpr int64_t kListItemBytes = 256;

absl::StatusOr<Tensor> AsTensor(GraphValue& value) {
  if (auto* tensor = std::get_if<Tensor>(&value)) return std::move(*tensor);
  return Invalid("expected a tensor, got a dataset");
}

}  // namespace

// One node of a frame.
class Frame::Step final : public OpContext {
 public:
  Step(Frame& frame, int index)
      : frame_(frame), index_(index), node_(frame.function_->nodes[index]) {
    if (const auto* call = std::get_if<OpCall>(&node_.action)) call_ = *call;
  }

  void Start() {
    if (const absl::Status status = Begin(); !status.ok()) End(status);
  }

  const GraphValue* Output(const Function::Source& source) const {
    const size_t place = int64_t{source.index} + (source.output > 0 ? starts_[source.output] : 0);
    return place < values_.size() ? &values_[place] : nullptr;
  }
  void Clear() {
    values_.clear();
    list_memory_.clear();
  }

  const OpCall& call() const override { return call_.value(); }
  ResourceManager& manager() const override { return frame_.host_.manager; }
  Origin origin() const override { return {}; }
  Allocator allocator() const override { return frame_.host_.allocator; }
  int64_t max_message_bytes() const override { return INT64_MAX; }
  ReplyRoom reply_room() const override { return {}; }
  const Outputs* earlier_result() const override { return nullptr; }
  void MustDeliver() override {}

  void Finish(absl::StatusOr<Outputs> result) override {
    if (!result.ok()) return End(result.status());
    starts_.clear();
    for (Value& output : *result) {
      starts_.push_back(static_cast<int>(values_.size()));
      if (auto* list = std::get_if<TensorList>(&output)) {
        absl::StatusOr<Reservation> room = allocator().Reserve(kListItemBytes * std::ssize(*list));
        if (!room.ok()) return End(room.status());
        list_memory_.push_back(*std::move(room));
        values_.insert(values_.end(), list->begin(), list->end());
      } else {
        values_.emplace_back(std::get<Tensor>(std::move(output)));
      }
    }
    End(absl::OkStatus());
  }

 private:
  uint64_t scope() const override { return 0; }
  void AddCost(int64_t) override {}
  bool MayComputeHere(int64_t) const override { return true; }

  absl::Status Begin() {
    TY_RETURN_IF_ERROR(frame_.host_.check_wanted());
    GraphValues inputs;
    for (const Function::Source& source : node_.inputs) {
      TY_ASSIGN_OR_RETURN(const GraphValue* value, frame_.Fetch(source));
      inputs.push_back(*value);
    }
    if (call_) return BeginOp(*call_, inputs);
    if (const auto* call = std::get_if<Function::Call>(&node_.action))
      return BeginCall(*call, std::move(inputs));
    if (const auto* custom = std::get_if<Function::Custom>(&node_.action)) {
      TY_ASSIGN_OR_RETURN(values_.emplace_back(), (*custom)(inputs, allocator()));
    } else {
      values_ = std::move(inputs);
      if (const auto& constant = std::get<Function::Pass>(node_.action).constant)
        values_.push_back(*constant);
    }
    End(absl::OkStatus());
    return absl::OkStatus();
  }

  absl::Status BeginOp(OpCall& call, GraphValues& inputs) {
    auto* next = inputs.begin();
    for (size_t i = 0; i < call.inputs.size(); ++i) {
      if (call.def->inputs[i].type == ValueType::kTensor) {
        TY_ASSIGN_OR_RETURN(call.inputs[i], AsTensor(*next++));
        continue;
      }
      for (Tensor& item :
           call.inputs[i].emplace<TensorList>(inputs.size() + 1 - call.inputs.size())) {
        TY_ASSIGN_OR_RETURN(item, AsTensor(*next++));
      }
    }
    return call.def->kernel(*this);
  }

  absl::Status BeginCall(const Function::Call& call, GraphValues inputs) {
    size_t branch = 0;
    if (call.branches.size() == 2) {
      const Tensor* condition = inputs.empty() ? nullptr : std::get_if<Tensor>(&inputs.front());
      if (condition == nullptr || condition->dtype() != DType::kBool || condition->rank() != 0) {
        return Invalid("the condition must be a bool scalar");
      }
      branch = condition->values<bool>()[0] ? 0 : 1;
      inputs.erase(inputs.begin());
    }
    std::unique_ptr<Frame>& callee = callees_.at(branch);
    if (callee == nullptr) {
      TY_ASSIGN_OR_RETURN(callee, Create(call.branches[branch], frame_.host_));
    }
    callee->Start(std::move(inputs), [this](Result result) {
      if (!result.ok()) return frame_.Finished(index_, result.status());
      values_ = *std::move(result);
      End(absl::OkStatus());
    });
    return absl::OkStatus();
  }

  void End(const absl::Status& status) {
    if (call_) std::ranges::fill(call_->inputs, std::monostate());
    frame_.Finished(index_, Annotate(status, node_.op));
  }

  Frame& frame_;
  const int index_;
  const Function::Node& node_;
  std::optional<OpCall> call_;
  std::array<std::unique_ptr<Frame>, 2> callees_;
  GraphValues values_;
  std::vector<Reservation> list_memory_;
  absl::InlinedVector<int, 2> starts_;  // Of each declared output, among the values.
};

absl::StatusOr<std::unique_ptr<Frame>> Frame::Create(FunctionPtr function, const GraphHost& host) {
  TY_ASSIGN_OR_RETURN(Reservation memory,
                      host.allocator.Reserve(kFrameBytes + function->frame_bytes));
  return std::unique_ptr<Frame>(new Frame(std::move(function), host, std::move(memory)));
}

Frame::Frame(FunctionPtr function, const GraphHost& host, Reservation memory)
    : function_(std::move(function)),
      host_(host),
      memory_(std::move(memory)),
      unmet_(function_->nodes.size()) {
  for (int i = 0; i < std::ssize(function_->nodes); ++i)
    steps_.push_back(std::make_unique<Step>(*this, i));
}

Frame::~Frame() = default;

void Frame::Start(GraphValues arguments, Callback<Result> done) {
  if (std::ssize(arguments) != function_->argument_count) {
    return done(Invalid("a function takes %d arguments, got %d", function_->argument_count,
                        arguments.size()));
  }

  arguments_ = std::move(arguments);
  done_ = std::move(done);
  {
    const MutexLock lock(mu_);
    for (int i = static_cast<int>(unmet_.size()) - 1; i >= 0; --i) {
      unmet_[i] = function_->nodes[i].prerequisites;
      if (unmet_[i] == 0) ready_.push_back(i);
    }
    is_driven_ = true;
  }
  Drive();
}

Frame::Result Frame::Call(GraphValues arguments) {
  struct {
    std::mutex mu;
    std::condition_variable arrived;
    std::optional<Result> result;
  } slot;
  Start(std::move(arguments), [&slot](Result result) {
    const std::lock_guard lock(slot.mu);
    slot.result = std::move(result);
    slot.arrived.notify_one();
  });
  std::unique_lock lock(slot.mu);
  while (!slot.result) slot.arrived.wait(lock);
  return *std::move(slot.result);
}

absl::StatusOr<const GraphValue*> Frame::Fetch(const Function::Source& source) const {
  if (source.node == Function::Source::kArgument) return &arguments_[source.index];
  if (const GraphValue* value = steps_[source.node]->Output(source)) return value;
  return Invalid("%s has no output %d", function_->nodes[source.node].op, source.index);
}

void Frame::Finished(int node, const absl::Status& status) {
  {
    const MutexLock lock(mu_);
    --running_;
    status_.Update(status);
    for (const int follower : function_->nodes[node].followers) {
      if (--unmet_[follower] == 0) ready_.push_back(follower);
    }
    if (std::exchange(is_driven_, true)) return;
  }
  Drive();
}

void Frame::Drive() {
  absl::Status status;
  while (true) {
    int next = 0;
    {
      const MutexLock lock(mu_);
      if (!status_.ok()) ready_.clear();
      if (ready_.empty()) {
        is_driven_ = false;
        if (running_ > 0) return;
        status = std::exchange(status_, absl::OkStatus());
        break;
      }
      next = ready_.back();
      ready_.pop_back();
      ++running_;
    }
    steps_[next]->Start();
  }
  Result result = status.ok() ? Collect() : status;
  arguments_.clear();
  for (const auto& step : steps_) step->Clear();
  std::exchange(done_, nullptr)(std::move(result));
}

Frame::Result Frame::Collect() {
  GraphValues results;
  for (const Function::Source& source : function_->results) {
    TY_ASSIGN_OR_RETURN(const GraphValue* value, Fetch(source));
    results.push_back(*value);
  }
  return results;
}

}  // namespace tensoryard
