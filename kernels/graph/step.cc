#include "kernels/graph/step.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "base/tensorflow_hash.h"

namespace tensoryard {
namespace {

using Selector = Function::Selector;

constexpr int64_t kListItemBytes = 256;

std::string Describe(const GraphValue& value) {
  if (const auto* tensor = std::get_if<Tensor>(&value)) return tensor->spec();
  if (const auto* handle = std::get_if<HandlePtr>(&value)) return (*handle)->ToString();
  return IsDead(value) ? "no value" : "a dataset";
}

absl::StatusOr<Tensor> AsTensor(GraphValue& value) {
  if (auto* tensor = std::get_if<Tensor>(&value)) return std::move(*tensor);
  return Invalid("expected a tensor, got %s", Describe(value));
}

// Which of `count` branches the first of `values` picks.
absl::StatusOr<size_t> Select(Selector selector, absl::Span<const GraphValue> values,
                              size_t count) {
  const Tensor* tensor = values.empty() ? nullptr : std::get_if<Tensor>(&values.front());
  const DType dtype = selector == Selector::kBool ? DType::kBool : DType::kInt32;
  if (tensor == nullptr || tensor->dtype() != dtype || tensor->rank() != 0) {
    return Invalid("the condition must be a %s scalar, got %s", DTypeName(dtype),
                   values.empty() ? "none" : Describe(values.front()));
  }
  if (dtype == DType::kBool) return tensor->values<bool>()[0] ? 1 : 0;
  return std::min<size_t>(static_cast<uint32_t>(tensor->values<int32_t>()[0]), count - 1);
}

// Computes a loop's id as TensorFlow does, because other tasks put it into their rendezvous keys.
uint64_t LoopNumber(const Iteration& outer, absl::string_view name) {
  const uint64_t own =
      CombineTensorFlowHashes(outer.number, TensorFlowHash({name.data(), name.size()}));
  return CombineTensorFlowHashes(outer.loop, own);
}

}  // namespace

Frame::Step::Step(Frame& frame, int index)
    : frame_(frame), index_(index), node_(frame.function_->nodes[index]) {
  const auto* call = std::get_if<OpCall>(&node_.action);
  if (call != nullptr && frame.host_.runtime == nullptr) call_ = *call;
}

void Frame::Step::Start() {
  if (const absl::Status status = Begin(); !status.ok()) End(Annotate(status, node_.op));
}

const GraphValue* Frame::Step::Output(const Function::Source& source) const {
  static const GraphValue dead = Dead();
  if (is_dead_) return &dead;
  const size_t place = int64_t{source.index} + (source.output > 0 ? starts_[source.output] : 0);
  return place < values_.size() ? &values_[place] : nullptr;
}

void Frame::Step::Clear() {
  values_.clear();
  list_memory_.clear();
}

absl::Status Frame::Step::Begin() {
  TY_RETURN_IF_ERROR(frame_.host_.check_wanted());
  uses_left_ = node_.uses;
  for (const Function::Source& source : node_.inputs) {
    TY_ASSIGN_OR_RETURN(const GraphValue* value, frame_.Fetch(source));
    inputs_.push_back(*value);
    // Release outputs at their last use: while a variable's value is held, an update must copy it.
    if (source.node == Function::Source::kArgument) continue;
    if (Step& giver = *frame_.steps_[source.node]; --giver.uses_left_ == 0) giver.Clear();
  }
  is_dead_ = std::ranges::any_of(inputs_, IsDead) ||
             std::ranges::any_of(node_.controls, [&](int i) { return frame_.steps_[i]->is_dead_; });
  const bool always_runs = std::holds_alternative<Function::Merge>(node_.action) ||
                           std::holds_alternative<Function::Loop>(node_.action) ||
                           std::holds_alternative<Function::Transfer>(node_.action);
  if (is_dead_ && !always_runs) return Succeed();
  return std::visit([this](const auto& action) { return Begin(action); }, node_.action);
}

absl::Status Frame::Step::Begin(const Function::Identity& pass) {
  values_ = std::move(inputs_);
  if (pass.constant) values_.push_back(*pass.constant);
  return Succeed();
}

absl::Status Frame::Step::Begin(const Function::Custom& custom) {
  TY_ASSIGN_OR_RETURN(values_.emplace_back(), custom(inputs_, allocator()));
  return Succeed();
}

absl::Status Frame::Step::Begin(const OpCall& bound) {
  if (call_) {
    TY_RETURN_IF_ERROR(BindInputs(*call_));
    return bound.def->kernel(*this);
  }
  OpCall call = bound;
  TY_RETURN_IF_ERROR(BindInputs(call));
  frame_.host_.runtime->RunOp(std::move(call), [this](absl::StatusOr<Outputs> outputs) {
    End(outputs.ok() ? KeepOutputs(*outputs) : outputs.status());
  });
  return absl::OkStatus();
}

absl::Status Frame::Step::BindInputs(OpCall& call) {
  const std::vector<ArgDef>& declared = call.def->inputs;
  auto* next = inputs_.begin();
  for (size_t i = 0; i < declared.size(); ++i) {
    if (declared[i].type == ValueType::kTensorList) {
      const size_t lists = std::ranges::count(declared, ValueType::kTensorList, &ArgDef::type);
      const size_t length = (inputs_.size() + lists - declared.size()) / lists;
      for (Tensor& item : call.inputs[i].emplace<TensorList>(length)) {
        TY_ASSIGN_OR_RETURN(item, AsTensor(*next++));
      }
    } else if (next == inputs_.end()) {
      break;
    } else if (declared[i].type == ValueType::kTensor) {
      TY_ASSIGN_OR_RETURN(call.inputs[i], AsTensor(*next++));
    } else if (const auto* handle = std::get_if<HandlePtr>(next)) {
      call.inputs[i] = **handle;
      ++next;
    } else {
      return Invalid("%s must be a resource, got %s", declared[i].name, Describe(*next));
    }
  }
  return absl::OkStatus();
}

void Frame::Step::Finish(absl::StatusOr<Outputs> result) {
  End(Annotate(result.ok() ? KeepOutputs(*result) : result.status(), node_.op));
}

absl::Status Frame::Step::KeepOutputs(Outputs& outputs) {
  starts_.clear();
  for (Value& output : outputs) {
    starts_.push_back(static_cast<int>(values_.size()));
    if (auto* list = std::get_if<TensorList>(&output)) {
      // An op that writes may have removed these tensors from a map, so they must not be refused.
      Allocator for_lists = allocator();
      for_lists.overdraw = std::get<OpCall>(node_.action).def->writes;
      TY_ASSIGN_OR_RETURN(list_memory_.emplace_back(),
                          for_lists.Reserve(kListItemBytes * std::ssize(*list)));
      values_.insert(values_.end(), list->begin(), list->end());
    } else if (auto* handle = std::get_if<Handle>(&output)) {
      values_.emplace_back(frame_.host_.runtime->Hold(std::move(*handle)));
    } else {
      values_.emplace_back(std::get<Tensor>(std::move(output)));
    }
  }
  return absl::OkStatus();
}

absl::Status Frame::Step::Begin(const Function::Switch& fork) {
  if (inputs_.size() != 2) return Invalid("it takes 2 inputs, got %d", inputs_.size());
  TY_ASSIGN_OR_RETURN(const size_t side, Select(fork.selector, {&inputs_[1], 1}, fork.outputs));
  TY_ASSIGN_OR_RETURN(list_memory_.emplace_back(),
                      allocator().Reserve(kListItemBytes * fork.outputs));
  values_.assign(static_cast<size_t>(fork.outputs), Dead());
  values_[side] = std::move(inputs_.front());
  return Succeed();
}

absl::Status Frame::Step::Begin(const Function::Merge&) {
  auto* const live = std::ranges::find_if_not(inputs_, IsDead);
  is_dead_ = live == inputs_.end();
  if (is_dead_) return Succeed();
  values_.push_back(std::move(*live));
  values_.emplace_back(Tensor::Scalar(static_cast<int32_t>(live - inputs_.begin())));
  return Succeed();
}

absl::Status Frame::Step::Begin(const Function::Transfer& transfer) {
  GraphRuntime& effects = *frame_.host_.runtime;
  const std::string key =
      absl::StrCat(transfer.key, frame_.iteration_.loop, ":", frame_.iteration_.number);
  if (transfer.is_send) {
    if (inputs_.size() != 1) return Invalid("it takes 1 input, got %d", inputs_.size());
    TY_RETURN_IF_ERROR(effects.Send(key, is_dead_ ? Dead() : std::move(inputs_.front())));
    return Succeed();
  }
  effects.Receive(transfer.sender, key, [this](absl::StatusOr<GraphValue> value) {
    if (!value.ok()) return End(value.status());
    is_dead_ |= IsDead(values_.emplace_back(*std::move(value)));
    End(absl::OkStatus());
  });
  return absl::OkStatus();
}

absl::StatusOr<Frame*> Frame::Step::Callee(size_t index, const FunctionPtr& function) {
  if (index >= callees_.size()) callees_.resize(index + 1);
  if (callees_[index] == nullptr) {
    TY_ASSIGN_OR_RETURN(callees_[index], Create(function, frame_.host_));
  }
  return callees_[index].get();
}

absl::Status Frame::Step::Begin(const Function::Call& call) {
  size_t branch = 0;
  if (call.selector != Selector::kNone) {
    TY_ASSIGN_OR_RETURN(branch, Select(call.selector, inputs_, call.branches.size()));
    inputs_.erase(inputs_.begin());
  }
  TY_ASSIGN_OR_RETURN(Frame* const callee, Callee(branch, call.branches[branch]));
  callee->Start(std::move(inputs_), [this](Result result) {
    if (!result.ok()) return End(result.status());
    values_ = *std::move(result);
    End(absl::OkStatus());
  });
  return absl::OkStatus();
}

absl::Status Frame::Step::Begin(const Function::While& loop) {
  values_ = std::move(inputs_);
  round_ = std::make_unique<Round>(Round{.function = loop.condition, .arguments = values_});
  Repeat();
  return absl::OkStatus();
}

absl::StatusOr<bool> Frame::Step::PlanRound(const Function::While& loop, GraphValues results) {
  if (round_->callee == 1) {
    values_ = std::move(results);
    *round_ = {.function = loop.condition, .arguments = values_};
    return true;
  }
  TY_ASSIGN_OR_RETURN(const size_t holds, Annotate(Select(Selector::kBool, results, 2), node_.op));
  if (holds == 0) return false;
  *round_ = {.callee = 1, .function = loop.body, .arguments = std::move(values_)};
  return true;
}

absl::Status Frame::Step::Begin(const Function::Loop& loop) {
  is_dead_ = false;
  values_.assign(loop.exits.size(), Dead());
  round_ = std::make_unique<Round>(
      Round{.function = loop.body, .iteration = {LoopNumber(frame_.iteration_, loop.name), -1}});
  PlanRound(loop, GraphValues(loop.body->results.size(), Dead()));
  Repeat();
  return absl::OkStatus();
}

bool Frame::Step::PlanRound(const Function::Loop& loop, GraphValues results) {
  for (size_t i = 0; i < loop.exits.size(); ++i) {
    if (!IsDead(results[loop.exits[i]])) values_[i] = std::move(results[loop.exits[i]]);
  }
  ++round_->iteration.number;
  round_->arguments.clear();
  bool goes_on = false;
  for (const auto& [kind, index] : loop.arguments) {
    using enum Function::Loop::Argument::Kind;
    GraphValue value = kind == kConstant  ? inputs_[index]
                       : kind == kInitial ? std::exchange(inputs_[index], Dead())
                                          : std::move(results[index]);
    goes_on |= kind == kCarried && !IsDead(value);
    round_->arguments.push_back(std::move(value));
  }
  return goes_on;
}

// The return of Frame::Start races with its callback. Whichever comes second makes the next call,
// so calls that finish at once form a loop and not a recursion.
void Frame::Step::Repeat() {
  const auto goes_on_here = [this] { return parties_.fetch_sub(1) == 1 && Advance(); };
  do {
    if (frame_.host_.runtime->ShouldYield()) return manager().pool().Schedule([this] { Repeat(); });
    const absl::StatusOr<Frame*> callee = Callee(round_->callee, round_->function);
    if (!callee.ok()) return End(callee.status());
    parties_ = 2;
    const auto ended = [this, goes_on_here](Result result) {
      round_->result = std::move(result);
      if (goes_on_here()) Repeat();
    };
    (*callee)->Start(std::move(round_->arguments), ended, round_->iteration);
  } while (goes_on_here());
}

bool Frame::Step::Advance() {
  const absl::StatusOr<bool> goes_on = [&]() -> absl::StatusOr<bool> {
    TY_ASSIGN_OR_RETURN(GraphValues results, std::move(round_->result));
    TY_RETURN_IF_ERROR(frame_.host_.check_wanted());
    if (const auto* loop = std::get_if<Function::Loop>(&node_.action))
      return PlanRound(*loop, std::move(results));
    return PlanRound(std::get<Function::While>(node_.action), std::move(results));
  }();
  if (goes_on.value_or(false)) return true;
  End(goes_on.status());
  return false;
}

absl::Status Frame::Step::Succeed() {
  End(absl::OkStatus());
  return absl::OkStatus();
}

void Frame::Step::End(const absl::Status& status) {
  if (call_) std::ranges::fill(call_->inputs, std::monostate());
  inputs_.clear();
  round_.reset();
  if (node_.uses == 0) Clear();
  frame_.Finished(index_, status);
}

}  // namespace tensoryard
