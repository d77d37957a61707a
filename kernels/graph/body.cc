#include "kernels/graph/body.h"

#include <algorithm>
#include <utility>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "base/text.h"

namespace tensoryard {
namespace {

using Kind = Function::Loop::Argument::Kind;

constexpr int64_t kResultBytes = 256;

void Precede(Function& function, int earlier, int later) {
  function.nodes[earlier].followers.push_back(later);
  ++function.nodes[later].prerequisites;
}

absl::Status Misplaced(const graph::Node& node, absl::string_view fault) {
  return Invalid("node %s %s", Quote(node.name()), fault);
}

}  // namespace

Function::Loop& Compiler::Body::Block::loop() const {
  return std::get<Function::Loop>(parent->function->nodes[node].action);
}

Compiler::Body::Body(Compiler& compiler, const std::string& name, const Nodes& nodes)
    : compiler_(compiler) {
  whole_.function->name = name;
  for (const graph::Node* node : nodes) places_.emplace(node->name(), Place{node});
}

void Compiler::Body::AddArgument(const StringList& names) {
  for (const std::string& name : names) arguments_.emplace(name, whole_.function->argument_count);
  ++whole_.function->argument_count;
}

absl::Status Compiler::Body::AddResult(absl::string_view text) {
  TY_ASSIGN_OR_RETURN(const Reference result, Parse(text));
  TY_RETURN_IF_ERROR(Need(result.place));
  if (result.place != nullptr && result.place->block != &whole_)
    return Misplaced(*result.place->proto, "is inside a loop, and cannot be a result");
  TY_ASSIGN_OR_RETURN(const Source source, Resolve(result, traits_));
  AddResultOf(whole_, source);
  return absl::OkStatus();
}

absl::Status Compiler::Body::AddTarget(absl::string_view node) {
  TY_ASSIGN_OR_RETURN(const Reference target, Parse(absl::StrCat("^", node)));
  return Need(target.place);
}

absl::StatusOr<Compiler::Compiled> Compiler::Body::Finish() && {
  for (; !back_edges_.empty(); back_edges_.pop_front()) {
    const auto [from, block, argument] = back_edges_.front();
    TY_RETURN_IF_ERROR(Need(from));
    if (from->block != block) return Misplaced(*from->proto, "leads into another loop");
    block->loop().arguments[argument].index = AddResultOf(*block, {.node = from->index});
  }
  return Compiled{std::move(whole_.function), traits_};
}

absl::StatusOr<Compiler::Body::Reference> Compiler::Body::Parse(absl::string_view text) {
  Reference reference = {.is_control = absl::ConsumePrefix(&text, "^")};
  const std::vector<absl::string_view> parts = absl::StrSplit(text, absl::MaxSplits(':', 2));
  const auto found = places_.find(parts.front());
  // A fed node still runs if it is a control input, unless it is a Placeholder.
  const bool runs =
      reference.is_control && found != places_.end() && found->second.proto->op() != "Placeholder";
  if (const auto argument = arguments_.find(text); argument != arguments_.end() && !runs) {
    reference.index = argument->second;
    return reference;
  }
  if (found == places_.end() ||
      (parts.size() > 1 && !absl::SimpleAtoi(parts.back(), &reference.index)) ||
      reference.index < 0) {
    return Invalid("no node gives the input %s", Quote(text));
  }
  reference.place = &found->second;
  if (parts.size() == 3) reference.output = parts[1];
  return reference;
}

bool Compiler::Body::IsBackEdge(const Place& user, const Reference& input) const {
  return compiler_.options_.is_program && user.proto->op() == "Merge" && !input.is_control &&
         input.place != nullptr && input.place->proto->op() == "NextIteration";
}

absl::Status Compiler::Body::Need(Place* root) {
  struct Visit {
    Place& place;
    Function::Node node;
    int inputs_seen = 0;
  };
  std::deque<Visit> path;
  const auto visit = [&](Place* place) {
    if (place == nullptr || place->block != nullptr) return absl::OkStatus();
    TY_ASSIGN_OR_RETURN(Function::Node node, Enter(*place));
    path.push_back({*place, std::move(node)});
    return absl::OkStatus();
  };
  TY_RETURN_IF_ERROR(visit(root));
  while (!path.empty()) {
    Visit& last = path.back();
    if (last.inputs_seen == last.place.proto->inputs_size()) {
      TY_RETURN_IF_ERROR(Link(last.place, std::move(last.node)));
      path.pop_back();
      continue;
    }
    TY_ASSIGN_OR_RETURN(const Reference input, Parse(last.place.proto->inputs(last.inputs_seen++)));
    if (!IsBackEdge(last.place, input)) TY_RETURN_IF_ERROR(visit(input.place));
  }
  return absl::OkStatus();
}

absl::StatusOr<Function::Node> Compiler::Body::Enter(Place& place) {
  const graph::Node& proto = *place.proto;
  if (std::exchange(place.is_entered, true)) return Misplaced(proto, "depends on itself");
  if (++compiler_.node_count_ > kMaxNodes) {
    return Error(absl::StatusCode::kResourceExhausted, "a graph may have at most %d nodes",
                 kMaxNodes);
  }
  Function::Node node = {.op = proto.op()};
  TY_ASSIGN_OR_RETURN(node.action, compiler_.CompileAction(proto, place.traits.fingerprint));
  TY_RETURN_IF_ERROR(compiler_.NoteAttrs(proto, place.traits));
  return node;
}

absl::Status Compiler::Body::Link(Place& place, Function::Node node) {
  const graph::Node& proto = *place.proto;
  Block* block = nullptr;
  std::vector<std::pair<size_t, Place*>> carried;
  for (const std::string& text : proto.inputs()) {
    TY_ASSIGN_OR_RETURN(const Reference input, Parse(text));
    if (IsBackEdge(place, input)) {
      carried.emplace_back(node.inputs.size(), input.place);
      node.inputs.emplace_back();
      continue;
    }
    Block* from = input.place != nullptr ? input.place->block : &whole_;
    if (block != nullptr && block != from) return Misplaced(proto, "has inputs in different loops");
    block = from;
    TY_ASSIGN_OR_RETURN(const Source source, Resolve(input, place.traits));
    if (!input.is_control) node.inputs.push_back(source);
    if (input.is_control && input.place != nullptr) node.controls.push_back(source.node);
  }
  if (block == nullptr) block = &whole_;
  for (const auto& [input, from] : carried) {
    if (block == &whole_) return Misplaced(proto, "closes a loop that nothing enters");
    node.inputs[input] = AddArgumentOf(*block, {Kind::kCarried, 0});
    back_edges_.push_back({from, block, node.inputs[input].index});
  }
  TY_RETURN_IF_ERROR(CheckInputCount(node));
  const int depth = ++place.traits.depth + block->level;
  TY_RETURN_IF_ERROR(compiler_.CheckDepth(depth));
  traits_.depth = std::max(traits_.depth, depth);

  place.block = block;
  place.index = AddNode(*block, std::move(node),
                        proto.op() == "Const" ? 0 : static_cast<int64_t>(proto.SpaceUsedLong()));
  if (proto.op() == "Enter") return LinkEnter(place);
  return proto.op() == "Exit" ? LinkExit(place) : absl::OkStatus();
}

absl::Status Compiler::Body::LinkEnter(Place& place) {
  Block& outer = *place.block;
  const std::string& name = AttrOf(*place.proto, "frame_name").string_value();
  Block*& inner = outer.loops[name];
  if (inner == nullptr) {
    inner = &blocks_.emplace_back(Block{.parent = &outer, .level = outer.level + 1});
    TY_RETURN_IF_ERROR(compiler_.CheckDepth(inner->level));
    inner->node = AddNode(outer, {.op = "Enter", .action = Function::Loop{name, inner->function}},
                          2 * std::ssize(name));
    traits_.depth = std::max(traits_.depth, inner->level + 1);
  }
  std::vector<Source>& inputs = outer.function->nodes[inner->node].inputs;
  const bool is_constant = AttrOf(*place.proto, "is_constant").bool_value();
  const Source argument = AddArgumentOf(
      *inner, {is_constant ? Kind::kConstant : Kind::kInitial, static_cast<int>(inputs.size())});
  inputs.push_back({.node = place.index});
  ++outer.function->nodes[place.index].uses;
  Precede(*outer.function, place.index, inner->node);
  place.block = inner;
  place.index = AddNode(*inner, {.op = "Enter", .inputs = {argument}});
  return absl::OkStatus();
}

absl::Status Compiler::Body::LinkExit(Place& place) {
  Block& inner = *place.block;
  if (&inner == &whole_) return Misplaced(*place.proto, "leaves a loop that nothing enters");
  std::vector<int>& exits = inner.loop().exits;
  const Source output = {.node = inner.node, .index = static_cast<int>(exits.size())};
  exits.push_back(AddResultOf(inner, {.node = place.index}));
  place.block = inner.parent;
  place.index = AddNode(*inner.parent, {.op = "Exit", .inputs = {output}});
  return absl::OkStatus();
}

absl::StatusOr<Function::Source> Compiler::Body::Resolve(const Reference& input,
                                                         Traits& user) const {
  Source source = {.index = input.index};
  if (input.place == nullptr) {
    Mix(user.fingerprint, source.index);
    return source;
  }
  const Place& place = *input.place;
  source.node = place.index;
  const Function::Action& action = place.block->function->nodes[place.index].action;
  if (const auto* call = std::get_if<OpCall>(&action)) {
    const std::vector<ArgDef>& outputs = call->def->outputs;
    if (!input.output.empty() && outputs.size() != 1) {
      source.output = static_cast<int>(IndexOf(outputs, input.output));
      if (source.output == std::ssize(outputs))
        return Invalid("%s has no output %s", call->def->name, Quote(input.output));
    }
  } else if (input.output == "output_true" || input.output == "value_index") {
    source.index = 1;
  }
  for (const uint64_t part :
       {place.traits.fingerprint, uint64_t(source.output), uint64_t(source.index)}) {
    Mix(user.fingerprint, part);
  }
  if (!compiler_.options_.is_program) user.depth = std::max(user.depth, place.traits.depth);
  return source;
}

int Compiler::Body::AddNode(Block& block, Function::Node node, int64_t extra_bytes) {
  Function& function = *block.function;
  const auto index = static_cast<int>(function.nodes.size());
  const Function::Node& added = function.nodes.emplace_back(std::move(node));
  for (const Source& input : added.inputs) {
    if (input.node == Source::kArgument) continue;
    ++function.nodes[input.node].uses;
    Precede(function, input.node, index);
  }
  for (const int control : added.controls) Precede(function, control, index);
  const int64_t bytes =
      NodeBytes(std::ssize(added.inputs) + std::ssize(added.controls)) + extra_bytes;
  compiler_.bytes_ += bytes;
  function.frame_bytes += bytes;
  return index;
}

int Compiler::Body::AddResultOf(Block& block, const Source& source) {
  Function& function = *block.function;
  if (source.node != Source::kArgument) ++function.nodes[source.node].uses;
  function.frame_bytes += kResultBytes;
  function.results.push_back(source);
  return static_cast<int>(function.results.size()) - 1;
}

Function::Source Compiler::Body::AddArgumentOf(Block& block, Function::Loop::Argument argument) {
  block.loop().arguments.push_back(argument);
  return {.index = block.function->argument_count++};
}

}  // namespace tensoryard
