#include "kernels/graph/compiler.h"

#include <algorithm>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "base/text.h"
#include "kernels/graph/body.h"
#include "xxhash.h"

namespace tensoryard {
namespace {

using Action = Function::Action;
using Selector = Function::Selector;

bool IsOneOf(absl::string_view op, std::initializer_list<absl::string_view> names) {
  return std::ranges::find(names, op) != names.end();
}

Function::Transfer CompileTransfer(const graph::Node& node) {
  const std::string& sender = AttrOf(node, "send_device").string_value();
  const auto incarnation =
      static_cast<uint64_t>(AttrOf(node, "send_device_incarnation").int_value());
  return {.is_send = absl::EndsWith(node.op(), "Send"),
          .sender = sender,
          .key = absl::StrCat(sender, ";", absl::Hex(incarnation, absl::kZeroPad16), ";",
                              AttrOf(node, "recv_device").string_value(), ";",
                              AttrOf(node, "tensor_name").string_value(), ";")};
}

// Compiles the ops that only programs may use and that call no function, such as Switch and _Send.
// Returns nullopt for any other op.
absl::StatusOr<std::optional<Action>> CompileFlow(const graph::Node& node) {
  constexpr int64_t kMaxSwitchOutputs = 4096;
  const std::string& op = node.op();
  if (IsOneOf(op, {"Enter", "Exit", "NextIteration", "LoopCond", "PlaceholderWithDefault",
                   "Snapshot", "StopGradient", "PreventGradient"})) {
    return Function::Identity();
  }
  if (IsOneOf(op, {"_Send", "_HostSend", "_Recv", "_HostRecv"})) return CompileTransfer(node);
  if (op == "Merge") return Function::Merge();
  if (op == "Switch") return Function::Switch();
  if (op == "_SwitchN") {
    const int64_t count = AttrOf(node, "num_outs").int_value();
    if (count >= 1 && count <= kMaxSwitchOutputs)
      return Function::Switch{Selector::kIndex, static_cast<int>(count)};
    return Invalid("%s: num_outs must be 1 to %d, got %d", op, kMaxSwitchOutputs, count);
  }
  if (op == "Placeholder") return Invalid("the placeholder %s must be fed", Quote(node.name()));
  return std::nullopt;
}

}  // namespace

const graph::Attr& AttrOf(const graph::Node& node, const std::string& name) {
  const auto found = node.attrs().find(name);
  return found != node.attrs().end() ? found->second : graph::Attr::default_instance();
}

bool Compiler::IsBuiltIn(absl::string_view op) {
  return IsOneOf(op, {"Identity", "IdentityN", "NoOp", "Const", "PartitionedCall",
                      "StatefulPartitionedCall", "If", "StatelessIf"});
}

void Compiler::Mix(uint64_t& hash, absl::string_view bytes) {
  hash = XXH3_64bits_withSeed(bytes.data(), bytes.size(), hash);
}

void Compiler::Mix(uint64_t& hash, uint64_t number) {
  hash = XXH3_64bits_withSeed(&number, sizeof(number), hash);
}

void Compiler::Mix(uint64_t& hash, const Tensor& tensor) {
  Mix(hash, tensor.spec());
  if (tensor.dtype() != DType::kString) {
    return Mix(hash, {reinterpret_cast<const char*>(tensor.data()),
                      static_cast<size_t>(tensor.data_bytes())});
  }
  for (const absl::string_view text : tensor.values<absl::string_view>()) Mix(hash, text);
}

absl::StatusOr<OpCall> Compiler::Bind(const OpDef& def, const graph::Node& node) {
  OpCall call(def, node.name());
  const absl::Status status = [&] {
    for (const AttrDef& attr : def.attrs) {
      const auto given = node.attrs().find(attr.name);
      if (given == node.attrs().end() && (attr.default_value || attr.optional)) continue;
      if (given == node.attrs().end()) return Invalid("attribute %s is required", attr.name);
      TY_ASSIGN_OR_RETURN(AttrValue value,
                          Annotate(FromProto(given->second, attr.type), attr.name));
      TY_RETURN_IF_ERROR(call.SetAttr(attr.name, std::move(value)));
    }
    return def.check_attrs != nullptr ? def.check_attrs(call) : absl::OkStatus();
  }();
  TY_RETURN_IF_ERROR(Annotate(status, node.op()));
  return call;
}

// A node lists its inputs flat. If the op has list inputs, they divide equally the values that its
// other inputs leave. If it has none, trailing optional inputs may be omitted.
absl::Status Compiler::CheckInputCount(const Function::Node& node) {
  const auto* call = std::get_if<OpCall>(&node.action);
  if (call == nullptr) return absl::OkStatus();
  const absl::Span<const ArgDef> inputs = call->def->inputs;
  const size_t count = node.inputs.size();
  const size_t lists = std::ranges::count(inputs, ValueType::kTensorList, &ArgDef::type);
  const size_t others = inputs.size() - lists;
  const bool fits =
      lists > 0 ? count >= others && (count - others) % lists == 0
                : count <= others && std::ranges::all_of(inputs.subspan(count), &ArgDef::optional);
  if (fits) return absl::OkStatus();
  return Invalid("%s: it takes %d inputs, got %d", node.op, inputs.size(), count);
}

absl::Status Compiler::CheckDepth(int depth) const {
  if (depth <= (options_.is_program ? kMaxNesting : kMaxChain)) return absl::OkStatus();
  return absl::ResourceExhaustedError(
      options_.is_program ? absl::StrCat("calls and loops may nest at most ", kMaxNesting, " deep")
                          : absl::StrCat("a graph may chain at most ", kMaxChain, " nodes"));
}

absl::StatusOr<FunctionPtr> Compiler::CompileGraph(const Nodes& nodes, const StringList& feeds,
                                                   const StringList& fetches,
                                                   const StringList& targets) {
  Body body(*this, "", nodes);
  for (const absl::string_view feed : feeds) {
    const absl::string_view node = absl::StripSuffix(feed, ":0");
    body.AddArgument({std::string(node), absl::StrCat(node, ":0")});
  }
  for (const std::string& fetch : fetches) TY_RETURN_IF_ERROR(body.AddResult(fetch));
  for (const std::string& target : targets) TY_RETURN_IF_ERROR(body.AddTarget(target));
  TY_ASSIGN_OR_RETURN(const Compiled compiled, std::move(body).Finish());
  fingerprint_ = compiled.traits.fingerprint;
  return compiled.function;
}

absl::StatusOr<FunctionPtr> Compiler::CompileFunction(const std::string& name) {
  TY_ASSIGN_OR_RETURN(const Compiled* compiled, Compile(name));
  return compiled->function;
}

absl::StatusOr<FunctionPtr> Compiler::CompileNode(const graph::Node& node, int input_count) {
  auto function = std::make_shared<Function>();
  function->argument_count = input_count;
  function->results = {{.node = 0, .index = Function::Source::kAll}};
  function->frame_bytes = Body::NodeBytes(input_count);
  Function::Node& only = function->nodes.emplace_back(Function::Node{.op = node.op(), .uses = 1});
  uint64_t unused = 0;
  TY_ASSIGN_OR_RETURN(only.action, CompileAction(node, unused));
  for (int i = 0; i < input_count; ++i) only.inputs.push_back({.index = i});
  TY_RETURN_IF_ERROR(CheckInputCount(only));
  return function;
}

absl::StatusOr<FunctionPtr> Compiler::FunctionOf(const graph::Node& node, const std::string& attr) {
  const graph::Attr& value = AttrOf(node, attr);
  if (value.has_function()) return CompileFunction(value.function().name());
  return Invalid("%s: attribute %s must name a function", node.op(), attr);
}

absl::StatusOr<const Compiler::Compiled*> Compiler::Compile(const std::string& name) {
  const auto [place, is_new] = compiled_.try_emplace(name);
  if (!is_new && place->second.function == nullptr)
    return Invalid("function %s calls itself", Quote(name));
  if (!is_new) return &place->second;
  const absl::Cleanup leave = [this] { --nesting_; };
  TY_RETURN_IF_ERROR(CheckDepth(++nesting_));
  TY_ASSIGN_OR_RETURN(const graph::Function* proto, options_.find_function(name));

  Body body(*this, name, {proto->nodes().pointer_begin(), proto->nodes().pointer_end()});
  for (const auto& input : proto->signature().inputs()) body.AddArgument({input.name()});
  for (const auto& output : proto->signature().outputs()) {
    const auto result = proto->results().find(output.name());
    TY_RETURN_IF_ERROR(body.AddResult(result != proto->results().end() ? result->second : ""));
  }
  for (const graph::Node& node : proto->nodes()) {
    if (options_.is_program) {
      TY_RETURN_IF_ERROR(body.AddTarget(node.name()));
    } else if (node.op() == "Assert") {  // Pruning would drop the check silently.
      return absl::UnimplementedError("the daemon cannot run the op \"Assert\" in a pipeline");
    }
  }
  TY_ASSIGN_OR_RETURN(place->second, std::move(body).Finish());
  return &place->second;
}

absl::StatusOr<Action> Compiler::CompileAction(const graph::Node& node, uint64_t& fingerprint) {
  Mix(fingerprint, node.op());
  if (!options_.is_program && !IsBuiltIn(node.op())) return options_.compile_op(node, *this);
  if (IsOneOf(node.op(), {"Identity", "IdentityN", "NoOp"})) return Function::Identity();
  if (node.op() == "Const") return CompileConstant(node, fingerprint);
  TY_ASSIGN_OR_RETURN(std::optional<Action> action, CompileCall(node));
  if (!action) {
    TY_ASSIGN_OR_RETURN(action, CompileFlow(node));
  }
  if (action) return *std::move(action);
  return options_.compile_op(node, *this);
}

absl::StatusOr<Action> Compiler::CompileConstant(const graph::Node& node, uint64_t& fingerprint) {
  if (node.attrs().count("_constant") > 0) {
    const int64_t index = AttrOf(node, "_constant").int_value();
    if (index < 0 || index >= std::ssize(options_.constants))
      return Invalid("there is no constant %d", index);
    const auto [known, is_new] = constant_fingerprints_.try_emplace(index);
    if (is_new) Mix(known->second, options_.constants[index]);
    Mix(fingerprint, known->second);
    return Function::Identity{options_.constants[index]};
  }
  if (node.attrs().count("value") == 0) return Invalid("Const: attribute value is required");
  const graph::Tensor& value = AttrOf(node, "value").tensor();
  if (value.dtype() == kVariantDType) {
    return absl::UnimplementedError(
        "the daemon cannot run a \"Const\" of a sparse, ragged or other variant value");
  }
  Tensor constant;
  // A resource handle from the client means nothing here, so it becomes an empty tensor.
  if (value.dtype() != kResourceDType) {
    TY_ASSIGN_OR_RETURN(constant, Annotate(FromProto(value, options_.allocator), "Const"));
  }
  uint64_t own = 0;
  if (!options_.is_program) Mix(own, constant);
  Mix(fingerprint, own);
  return Function::Identity{std::move(constant)};
}

absl::StatusOr<std::optional<Action>> Compiler::CompileCall(const graph::Node& node) {
  const std::string& op = node.op();
  if (IsOneOf(op, {"PartitionedCall", "StatefulPartitionedCall"})) {
    TY_ASSIGN_OR_RETURN(const FunctionPtr callee, FunctionOf(node, "f"));
    return Function::Call{Selector::kNone, {callee}};
  }
  if (IsOneOf(op, {"If", "StatelessIf"})) {
    TY_ASSIGN_OR_RETURN(const FunctionPtr if_true, FunctionOf(node, "then_branch"));
    TY_ASSIGN_OR_RETURN(const FunctionPtr if_false, FunctionOf(node, "else_branch"));
    return Function::Call{Selector::kBool, {if_false, if_true}};
  }
  if (IsOneOf(op, {"While", "StatelessWhile"})) {
    TY_ASSIGN_OR_RETURN(const FunctionPtr condition, FunctionOf(node, "cond"));
    TY_ASSIGN_OR_RETURN(const FunctionPtr body, FunctionOf(node, "body"));
    return Function::While{condition, body};
  }
  if (!IsOneOf(op, {"Case", "StatelessCase"})) return std::nullopt;
  Function::Call call = {Selector::kIndex};
  for (const auto& branch : AttrOf(node, "branches").list().functions()) {
    TY_ASSIGN_OR_RETURN(call.branches.emplace_back(), CompileFunction(branch.name()));
  }
  if (call.branches.empty()) return Invalid("%s: attribute branches must name a function", op);
  return call;
}

absl::Status Compiler::NoteAttrs(const graph::Node& node, Traits& traits) {
  const auto note_call = [&](const std::string& name) {
    TY_ASSIGN_OR_RETURN(const Compiled* called, Compile(name));
    Mix(traits.fingerprint, called->traits.fingerprint);
    traits.depth = std::max(traits.depth, called->traits.depth);
    return absl::OkStatus();
  };
  std::map<absl::string_view, const graph::Attr*> sorted;
  for (const auto& [name, attr] : node.attrs()) {
    const bool is_hint = absl::StartsWith(name, "_") ||
                         IsOneOf(name, {"metadata", "serialized_options", "config_proto"});
    if (!is_hint && !attr.has_tensor()) sorted.emplace(name, &attr);
  }
  for (const auto& [name, attr] : sorted) {
    Mix(traits.fingerprint, name);
    if (attr->has_function()) {
      TY_RETURN_IF_ERROR(note_call(attr->function().name()));
    } else if (options_.is_program) {
      for (const auto& each : attr->list().functions()) TY_RETURN_IF_ERROR(note_call(each.name()));
    } else {
      Mix(traits.fingerprint, attr->SerializeAsString());
    }
  }
  return absl::OkStatus();
}

}  // namespace tensoryard
