#include "server/tf_data/graphs.h"

#include "absl/container/flat_hash_map.h"
#include "absl/strings/match.h"
#include "base/text.h"
#include "kernels/graph/compiler.h"

namespace tensoryard::tf_data {
namespace {

constexpr size_t kMaxSources = 4096;

// Walks from a pipeline's last stage back to its sources, depth first.
class SourceFinder {
 public:
  explicit SourceFinder(const graph::Graph& graph) {
    for (const graph::Node& node : graph.nodes()) {
      nodes_[node.name()] = &node;
      if (node.op() == "_Retval") stack_ = {&node};
    }
  }

  absl::StatusOr<std::vector<dispatch::Source>> Find() && {
    if (stack_.empty()) return Invalid("the graph has no _Retval node that gives a dataset");
    for (int64_t steps = 0; !stack_.empty(); ++steps) {
      if (steps + std::ssize(stack_) > Compiler::kMaxNodes || sources_.size() > kMaxSources) {
        return Error(absl::StatusCode::kResourceExhausted,
                     "DYNAMIC sharding takes at most %d sources and %d stages", kMaxSources,
                     Compiler::kMaxNodes);
      }
      const graph::Node& node = *stack_.back();
      stack_.pop_back();
      TY_RETURN_IF_ERROR(Visit(node));
    }
    return std::move(sources_);
  }

 private:
  // An empty node if there is no such input.
  const graph::Node& Input(const graph::Node& node, int index) const {
    if (index >= node.inputs_size()) return graph::Node::default_instance();
    const auto found = nodes_.find(node.inputs(index).substr(0, node.inputs(index).find(':')));
    return found != nodes_.end() ? *found->second : graph::Node::default_instance();
  }

  const graph::Tensor& Constant(const graph::Node& node, int index) const {
    return AttrOf(Input(node, index), "value").tensor();
  }

  static bool IsDataset(const graph::Node& node) {
    return absl::StrContains(node.op(), "Dataset") || node.op() == "Identity";
  }

  absl::Status AddSource(int64_t count, int64_t start = 0, int64_t step = 1) {
    dispatch::Source& source = sources_.emplace_back();
    source.set_start(start);
    source.set_step(step);
    source.set_count(count);
    return absl::OkStatus();
  }

  absl::Status AddRange(const graph::Node& node) {
    std::array<int64_t, 3> numbers = {};
    for (int i = 0; i < 3; ++i) {
      const graph::Tensor& constant = Constant(node, i);
      if (constant.dtype() != static_cast<int>(DType::kInt64) || constant.shape().axes_size() > 0)
        return Invalid("the inputs of RangeDataset must be constant int64 scalars");
      TY_ASSIGN_OR_RETURN(const Tensor number, FromProto(constant, {}));
      if (number.size() == 1) numbers[i] = number.values<int64_t>()[0];
    }
    const auto [start, stop, step] = numbers;
    if (step == 0) return Invalid("the step of RangeDataset must not be 0");
    return AddSource(RangeLength(start, stop, step), start, step);
  }

  absl::Status Visit(const graph::Node& node) {
    const std::string& op = node.op();
    if (op == "RangeDataset") return AddRange(node);
    if (op == "TensorDataset") return AddSource(1);
    if (absl::StartsWith(op, "RandomDataset")) return AddSource(INT64_MAX);
    if (op == "TensorSliceDataset") {
      // A list of datasets is no constant.
      if (Input(node, 0).op() == "Pack") return AddSource(Input(node, 0).inputs_size());
      const graph::Shape& shape = Constant(node, 0).shape();
      if (shape.axes().empty()) return Invalid("TensorSliceDataset must slice constant tensors");
      return AddSource(shape.axes(0).size());
    }
    if (op == "ListDataset") {
      const int width = AttrOf(node, "output_types").list().dtypes_size();
      return AddSource(AttrOf(node, "Tinput_types").list().dtypes_size() / std::max(width, 1));
    }
    const bool joins = op == "ZipDataset" || op == "ConcatenateDataset" ||
                       absl::EndsWith(op, "DirectedInterleaveDataset");
    // Any other stage's further inputs are arguments, or datasets that its function has captured.
    const bool is_chained = IsDataset(Input(node, 0)) && !absl::StartsWith(op, "SnapshotDataset") &&
                            op != "WeightedFlatMapDataset" && op != "ChooseFastestDataset";
    if (!is_chained) {
      return Error(absl::StatusCode::kUnimplemented,
                   "DYNAMIC sharding cannot split a %s; start the pipeline from a list of files",
                   Quote(op));
    }
    for (int i = joins ? node.inputs_size() - 1 : 0; i >= 0; --i) {
      if (IsDataset(Input(node, i))) stack_.push_back(&Input(node, i));
    }
    return absl::OkStatus();
  }

  absl::flat_hash_map<absl::string_view, const graph::Node*> nodes_;
  std::vector<const graph::Node*> stack_;
  std::vector<dispatch::Source> sources_;
};

}  // namespace

bool PrepareForWorkers(graph::Graph& graph) {
  bool has_changed = false;
  const auto unplace = [&](graph::Node& node) {
    has_changed |= !node.device().empty();
    node.clear_device();
  };
  for (graph::Node& node : *graph.mutable_nodes()) {
    unplace(node);
    const auto sharing = node.mutable_attrs()->find("use_node_name_sharing");
    if (sharing == node.mutable_attrs()->end()) continue;
    has_changed |= !sharing->second.bool_value();
    sharing->second.set_bool_value(true);
  }
  for (graph::Function& function : *graph.mutable_library()->mutable_functions())
    std::ranges::for_each(*function.mutable_nodes(), unplace);
  return has_changed;
}

absl::StatusOr<std::vector<dispatch::Source>> SourcesOf(const graph::Graph& graph) {
  return SourceFinder(graph).Find();
}

}  // namespace tensoryard::tf_data
