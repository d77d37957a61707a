#include "kernels/dataset/graph_survey.h"

#include "absl/container/flat_hash_set.h"
#include "kernels/dataset/stage_arguments.h"
#include "kernels/graph/compiler.h"
#include "xxhash.h"

namespace tensoryard {
namespace {

void VisitNodes(const graph::Graph& graph, const std::function<void(const graph::Node&)>& visit) {
  std::ranges::for_each(graph.nodes(), visit);
  for (const graph::Function& function : graph.library().functions())
    std::ranges::for_each(function.nodes(), visit);
}

}  // namespace

std::set<std::string> MissingOps(const graph::Graph& graph) {
  std::set<std::string> missing;
  VisitNodes(graph, [&](const graph::Node& node) {
    const std::string& op = node.op();
    if (op == "_Retval" || op == "CompressElement" || Compiler::IsBuiltIn(op)) return;
    const absl::StatusOr<const OpDef*> def = FindOp(op);
    const bool computes =
        def.ok() && (*def)->is_stateless && AttrOf(node, "T").dtype() != kVariantDType;
    if (!computes && FindStage(op) == nullptr) missing.insert(op);
  });
  return missing;
}

uint64_t RoughFingerprint(const graph::Graph& graph) {
  absl::flat_hash_set<absl::string_view> captured;
  for (const graph::Node& node : graph.nodes()) {
    if (node.op() == "LookupTableImportV2" || node.op() == "AssignVariableOp")
      captured.insert(node.inputs().begin(), node.inputs().end());
  }
  uint64_t sum = 0;
  VisitNodes(graph, [&](const graph::Node& node) {
    const graph::Tensor& value = AttrOf(node, "value").tensor();
    const bool counts = value.dtype() != kResourceDType && !captured.contains(node.name());
    const std::string bytes = node.op() + (counts ? value.SerializeAsString() : "");
    sum += XXH3_64bits(bytes.data(), bytes.size());
  });
  return sum;
}

}  // namespace tensoryard
