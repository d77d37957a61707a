// Compiles TensorFlow graphs into the Functions that a Frame runs.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <string>

#include "absl/container/flat_hash_map.h"
#include "kernels/graph/function.h"
#include "wire/graph_conversion.h"

namespace tensoryard {

// Turns graphs and their functions into Functions. A graph is either a pipeline, which defines a
// dataset, or a program, which a TensorFlow client sends to be run.
//
// The compiler itself handles constants, calls and control flow, and passes every other op to
// Options::compile_op. It compiles each named function once. Compiling fails for cycles, recursion,
// missing inputs and graphs beyond the limits below. Not thread-safe.
class Compiler {
 public:
  // kMaxChain limits the longest chain of a pipeline's nodes, including those of called functions.
  // kMaxNesting limits how deep a program's calls and loops nest. They bound every recursion.
  static constexpr int kMaxChain = 1000;
  static constexpr int kMaxNesting = 100;
  static constexpr int64_t kMaxNodes = 100'000;

  using Nodes = std::vector<const graph::Node*>;

  struct Options {
    // A program may use loops, _Send and _Recv, and every node of its functions runs. A pipeline
    // runs only the nodes that its results need, and has a fingerprint.
    bool is_program = false;
    // Looks up a function by name. The result must outlive the compiler.
    std::function<absl::StatusOr<const graph::Function*>(const std::string& name)> find_function;
    std::function<absl::StatusOr<Function::Action>(const graph::Node&, Compiler&)> compile_op;
    // A Const node with the integer attribute `_constant` stands for the tensor at that index.
    absl::Span<const Tensor> constants;
    Allocator allocator;
  };

  explicit Compiler(Options options) : options_(std::move(options)) {}

  // Returns a function that takes the values `feeds`, runs the nodes `targets` and gives `fetches`.
  absl::StatusOr<FunctionPtr> CompileGraph(const Nodes& nodes, const StringList& feeds,
                                           const StringList& fetches, const StringList& targets);
  absl::StatusOr<FunctionPtr> CompileFunction(const std::string& name);
  // Returns a function that takes the node's inputs and gives all of its outputs.
  absl::StatusOr<FunctionPtr> CompileNode(const graph::Node& node, int input_count);

  // Whether the compiler itself handles `op` in a pipeline.
  static bool IsBuiltIn(absl::string_view op);

  // Helpers for `compile_op`. FunctionOf compiles the function that the attribute `attr` names.
  // Bind returns an OpCall with the node's name and attributes, and no inputs.
  absl::StatusOr<FunctionPtr> FunctionOf(const graph::Node& node, const std::string& attr);
  static absl::StatusOr<OpCall> Bind(const OpDef& def, const graph::Node& node);

  // Equal for pipelines that differ only in names and hints. Valid after CompileGraph.
  uint64_t fingerprint() const { return fingerprint_; }
  // An estimate of the memory that the compiled Functions take, apart from their tensors.
  int64_t bytes() const { return bytes_; }

 private:
  class Body;
  // The fingerprint and depth of a function or a node, which both feed into those of its users.
  struct Traits {
    uint64_t fingerprint = 0;
    int depth = 0;
  };
  struct Compiled {
    FunctionPtr function;  // Null while it is being compiled.
    Traits traits;
  };

  static void Mix(uint64_t& hash, absl::string_view bytes);
  static void Mix(uint64_t& hash, uint64_t number);
  static void Mix(uint64_t& hash, const Tensor& tensor);
  static absl::Status CheckInputCount(const Function::Node& node);

  absl::Status CheckDepth(int depth) const;
  absl::StatusOr<const Compiled*> Compile(const std::string& name);
  absl::StatusOr<Function::Action> CompileAction(const graph::Node& node, uint64_t& fingerprint);
  absl::StatusOr<Function::Action> CompileConstant(const graph::Node& node, uint64_t& fingerprint);
  // Compiles an op that calls functions, such as If or While. Returns nullopt for any other op.
  absl::StatusOr<std::optional<Function::Action>> CompileCall(const graph::Node& node);
  // Adds the node's attributes, and the functions that they name, to `traits`.
  absl::Status NoteAttrs(const graph::Node& node, Traits& traits);

  const Options options_;
  std::map<std::string, Compiled> compiled_;
  absl::flat_hash_map<int64_t, uint64_t> constant_fingerprints_;
  int nesting_ = 0;
  int64_t node_count_ = 0;
  int64_t bytes_ = 0;
  uint64_t fingerprint_ = 0;
};

// The node's attribute, or else an empty one.
const graph::Attr& AttrOf(const graph::Node& node, const std::string& name);

}  // namespace tensoryard
