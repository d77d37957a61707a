// Internal to the Compiler: builds one Function from the nodes of a graph or a function.
#pragma once

#include <deque>
#include <memory>
#include <string>

#include "kernels/graph/compiler.h"

namespace tensoryard {

// Connects the nodes of a graph or of one function, starting from its results and targets, so that
// only the nodes that they depend on are compiled. The nodes between the Enter and Exit ops of a
// loop become a Function of their own, and the loop becomes one node of the enclosing Function.
class Compiler::Body {
 public:
  Body(Compiler& compiler, const std::string& name, const Nodes& nodes);

  static int64_t NodeBytes(int64_t input_count) { return 1024 + 256 * input_count; }

  // Adds an argument, to which inputs may refer by any of `names`. Call this before AddResult and
  // AddTarget.
  void AddArgument(const StringList& names);
  absl::Status AddResult(absl::string_view text);
  absl::Status AddTarget(absl::string_view node);
  absl::StatusOr<Compiled> Finish() &&;

 private:
  using Source = Function::Source;

  // One Function under construction: the top level, or the body of a loop.
  struct Block {
    Function::Loop& loop() const;

    std::shared_ptr<Function> function = std::make_shared<Function>();
    Block* parent = nullptr;
    int node = 0;  // The index of the loop's node in the parent's Function.
    int level = 0;
    absl::flat_hash_map<std::string, Block*> loops;
  };
  // A node of the source graph, and where it has been compiled to.
  struct Place {
    const graph::Node* proto;
    bool is_entered = false;
    Block* block = nullptr;  // The block in which its outputs are visible. Null until it is linked.
    int index = 0;
    Traits traits = {};
  };
  // A parsed input string, such as "node:output:0" or "^node".
  struct Reference {
    Place* place = nullptr;  // Null for an argument.
    bool is_control = false;
    absl::string_view output;
    int index = 0;
  };
  // From a NextIteration to the Merge that takes its value in the next iteration.
  struct BackEdge {
    Place* from;
    Block* block;
    int argument;
  };

  absl::StatusOr<Reference> Parse(absl::string_view text);
  bool IsBackEdge(const Place& user, const Reference& input) const;
  // Links `root` and all that it depends on, each after its inputs.
  absl::Status Need(Place* root);
  // Compiles a node's action when it is first visited. A second visit means a cycle, and fails.
  absl::StatusOr<Function::Node> Enter(Place& place);
  // Connects `node` to its inputs, which must be linked already, and adds it to their block.
  absl::Status Link(Place& place, Function::Node node);
  absl::Status LinkEnter(Place& place);
  absl::Status LinkExit(Place& place);
  // Returns the source of an input that is linked, and adds its fingerprint and depth to `user`.
  absl::StatusOr<Source> Resolve(const Reference& input, Traits& user) const;

  int AddNode(Block& block, Function::Node node, int64_t extra_bytes = 0);
  static int AddResultOf(Block& block, const Source& source);
  static Source AddArgumentOf(Block& block, Function::Loop::Argument argument);

  Compiler& compiler_;
  absl::flat_hash_map<std::string, int> arguments_;
  absl::flat_hash_map<absl::string_view, Place> places_;
  std::deque<Block> blocks_{1};
  Block& whole_ = blocks_.front();
  std::deque<BackEdge> back_edges_;
  Traits traits_;
};

}  // namespace tensoryard
