#include "kernels/dataset/compiled_pipeline.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "base/text.h"
#include "kernels/dataset/stage_arguments.h"
#include "kernels/graph/compiler.h"
#include "wire/message_weight.h"

namespace tensoryard {
namespace {

const graph::Node* FirstInput(const graph::Graph& graph, const graph::Node& node) {
  if (node.inputs().empty()) return nullptr;
  const std::string name = node.inputs(0).substr(0, node.inputs(0).find(':'));
  const auto found = std::ranges::find(graph.nodes(), name, &graph::Node::name);
  return found != graph.nodes().end() ? &*found : nullptr;
}

// Whether `node` is the map that TensorFlow's client appends to compress elements. The daemon
// leaves that map out, and can tell the client so.
bool IsCompression(const graph::Graph& graph, const graph::Node& node) {
  const auto function = node.attrs().find("f");
  return function != node.attrs().end() &&
         std::ranges::any_of(graph.library().functions(), [&](const graph::Function& f) {
           return f.signature().name() == function->second.function().name() &&
                  std::ranges::count(f.nodes(), "CompressElement", &graph::Node::op) > 0;
         });
}

absl::StatusOr<const graph::Node*> LastStage(const graph::Graph& graph) {
  const auto result = std::ranges::find(graph.nodes(), "_Retval", &graph::Node::op);
  const graph::Node* last = result != graph.nodes().end() ? FirstInput(graph, *result) : nullptr;
  if (last != nullptr && IsCompression(graph, *last)) last = FirstInput(graph, *last);
  if (last == nullptr) return Invalid("the graph has no _Retval node that gives a dataset");
  return last;
}

absl::Status ReadElementSpec(const graph::Node& last, CompiledPipeline& pipeline) {
  // The default is one string scalar, because the stages that read records declare no types.
  pipeline.dtypes = {DType::kString};
  pipeline.shapes = {PartialShape()};
  for (const auto& [name, attr] : last.attrs()) {
    if (name == "output_shapes") {
      TY_ASSIGN_OR_RETURN(const AttrValue shapes, FromProto(attr, AttrType::kShapeList));
      pipeline.shapes = std::get<ShapeList>(shapes);
    }
    if (name != "output_types" && name != "Toutput_types") continue;
    const absl::StatusOr<AttrValue> dtypes = FromProto(attr, AttrType::kDTypeList);
    if (!dtypes.ok())
      return absl::UnimplementedError(
          absl::StrCat(last.op(), ": an element can hold only dense tensors"));
    pipeline.dtypes = std::get<DTypeList>(*dtypes);
  }
  const size_t count = pipeline.dtypes.size();
  if (count == pipeline.shapes.size() && count >= 1 && count <= CompiledPipeline::kMaxComponents)
    return absl::OkStatus();
  return Invalid("%s must declare 1 to %d components, each with a dtype and a shape", last.op(),
                 CompiledPipeline::kMaxComponents);
}

absl::StatusOr<Function::Action> CompileStateless(const graph::Node& node) {
  const absl::StatusOr<const OpDef*> def = FindOp(node.op());
  if (def.ok() && (*def)->is_stateless) return Compiler::Bind(**def, node);
  return Error(absl::StatusCode::kUnimplemented,
               "the daemon cannot run the op %s in a pipeline; move that step to the trainer",
               Quote(node.op()));
}

absl::StatusOr<Function::Action> CompileOp(const graph::Node& node, Compiler& compiler,
                                           CompiledPipeline& pipeline) {
  const StageDef* def = FindStage(node.op());
  if (def == nullptr) return CompileStateless(node);
  if (def->reads_files) pipeline.file_op = node.op();
  FunctionPtr function;
  if (!def->function_attr.empty()) {
    TY_ASSIGN_OR_RETURN(function, compiler.FunctionOf(node, def->function_attr));
  }
  return [def, node, function](absl::Span<const GraphValue> inputs,
                               const Allocator& allocator) -> absl::StatusOr<GraphValue> {
    StageArguments arguments(node, function, inputs);
    StagePtr stage = def->build(arguments);
    TY_RETURN_IF_ERROR(arguments.status());
    if (stage->depth > 0) return GraphValue(std::move(stage));  // An input, unchanged.
    stage->depth = 1;
    for (const GraphValue& input : inputs) {
      const auto* inner = std::get_if<std::shared_ptr<Opaque>>(&input);
      if (inner == nullptr) continue;
      stage->inputs.push_back(std::static_pointer_cast<Stage>(*inner));
      stage->depth = std::max(stage->depth, stage->inputs.back()->depth + 1);
    }
    if (stage->depth > Stage::kMaxDepth) {
      return Error(absl::StatusCode::kResourceExhausted, "a pipeline may chain at most %d stages",
                   Stage::kMaxDepth);
    }
    TY_ASSIGN_OR_RETURN(stage->memory, allocator.Reserve(256 * (std::ssize(inputs) + 1) +
                                                         arguments.copied_bytes()));
    return GraphValue(std::move(stage));
  };
}

}  // namespace

absl::StatusOr<PipelinePtr> CompiledPipeline::Compile(absl::string_view bytes,
                                                      const TensorList& constants,
                                                      const Allocator& allocator) {
  graph::Graph graph;
  TY_ASSIGN_OR_RETURN(const Reservation parsed,
                      ParseWeighed("a pipeline's graph", bytes, allocator, graph));
  TY_ASSIGN_OR_RETURN(const graph::Node* last, LastStage(graph));
  auto pipeline = std::make_shared<CompiledPipeline>();
  absl::flat_hash_map<absl::string_view, const graph::Function*> library;
  for (const graph::Function& function : graph.library().functions())
    library.emplace(function.signature().name(), &function);
  const auto find = [&](const std::string& name) -> absl::StatusOr<const graph::Function*> {
    if (library.contains(name)) return library[name];
    return Invalid("the graph has no function %s", Quote(name));
  };
  const auto compile = [&](const graph::Node& node, Compiler& owner) {
    return CompileOp(node, owner, *pipeline);
  };
  Compiler compiler({.find_function = find,
                     .compile_op = compile,
                     .constants = constants,
                     .allocator = allocator});
  const Compiler::Nodes nodes(graph.nodes().pointer_begin(), graph.nodes().pointer_end());
  TY_ASSIGN_OR_RETURN(pipeline->root, compiler.CompileGraph(nodes, {}, {last->name()}, {}));
  TY_RETURN_IF_ERROR(ReadElementSpec(*last, *pipeline));
  pipeline->fingerprint = compiler.fingerprint();
  TY_ASSIGN_OR_RETURN(pipeline->memory, allocator.Reserve(compiler.bytes()));
  return pipeline;
}

absl::StatusOr<StagePtr> CompiledPipeline::Build(const GraphHost& host) const {
  TY_ASSIGN_OR_RETURN(const auto frame, Frame::Create(root, host));
  return OnlyStage(frame->Call({}));
}

absl::Status CompiledPipeline::Check(const Element& element) const {
  if (element.size() != dtypes.size())
    return Invalid("it declares %d components, but gave %d", dtypes.size(), element.size());
  for (size_t i = 0; i < element.size(); ++i) {
    if (element[i].dtype() == dtypes[i] && shapes[i].Allows(element[i].shape())) continue;
    return Invalid("it declares component %d as %s%s, but gave %s", i, DTypeName(dtypes[i]),
                   AttrString(shapes[i]), element[i].spec());
  }
  return absl::OkStatus();
}

std::string CompiledPipeline::ElementSpec() const {
  constexpr size_t kMaxShown = 16;
  std::string text;
  for (size_t i = 0; i < std::min(dtypes.size(), kMaxShown); ++i) {
    const std::string shape =
        shapes[i].unknown_rank ? "[...]" : ShapeString(Dims(shapes[i].dims).subspan(0, kMaxRank));
    absl::StrAppend(&text, i > 0 ? ", " : "", DTypeName(dtypes[i]),
                    absl::StrReplaceAll(shape, {{"-1", "?"}}));
  }
  if (dtypes.size() > kMaxShown)
    absl::StrAppend(&text, " and ", dtypes.size() - kMaxShown, " more");
  return text;
}

}  // namespace tensoryard
