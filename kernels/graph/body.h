// Private to the Compiler.
#pragma once

#include <deque>
#include <memory>
#include <string>
#include <vector>

#include "kernels/graph/compiler.h"

namespace tensoryard {

// Connects the nodes of a graph or of one function. Those of each loop become a function of their
// own, and the loop one node of what surrounds it.
class Compiler::Body {
 public:
  Body(Compiler& compiler, const std::string& name, const Nodes& nodes);

  static int64_t NodeBytes(int64_t input_count) { return 1024 + 256 * input_count; }

  // Before any result or target. Inputs may call it by any of `names`.
  void AddArgument(const StringList& names);
  absl::Status AddResult(absl::string_view text);
  absl::Status AddTarget(absl::string_view node);
  absl::StatusOr<Compiled> Finish() &&;

 private:
  using Source = Function::Source;

  // The whole, or a loop.
  struct Scope {
    Function::Loop& loop() const;

    std::shared_ptr<Function> function = std::make_shared<Function>();
    Scope* parent = nullptr;
    int node = 0;  // In the parent.
    int level = 0;
    absl::flat_hash_map<std::string, Scope*> loops;
  };
  struct Place {
    const graph::Node* proto;
    bool is_entered = false;
    Scope* scope = nullptr;  // Of its outputs, once it is linked.
    int index = 0;
    Traits traits = {};
  };
  // An input, as a node spells it.
  struct Reference {
    Place* place = nullptr;  // Null for an argument.
    bool is_control = false;
    absl::string_view output;
    int index = 0;
  };
  // From a NextIteration to the Merge that takes its value in the next iteration.
  struct BackEdge {
    Place* from;
    Scope* scope;
    int argument;
  };

  absl::StatusOr<Reference> Parse(absl::string_view text);
  bool IsBackEdge(const Place& user, const Reference& input) const;
  // Links `root` and all that it depends on, each after its inputs.
  absl::Status Need(Place* root);
  absl::StatusOr<Function::Node> Enter(Place& place);
  absl::Status Link(Place& place, Function::Node node);
  absl::Status LinkEnter(Place& place);
  absl::Status LinkExit(Place& place);
  // Of a linked input, which it notes in the traits of its `user`.
  absl::StatusOr<Source> Resolve(const Reference& input, Traits& user) const;

  int AddNode(Scope& scope, Function::Node node, int64_t extra_bytes = 0);
  static int AddResultOf(Scope& scope, const Source& source);
  static Source AddArgumentOf(Scope& scope, Function::Loop::Argument argument);

  Compiler& compiler_;
  absl::flat_hash_map<std::string, int> arguments_;
  absl::flat_hash_map<absl::string_view, Place> places_;
  std::deque<Scope> scopes_{1};
  Scope& whole_ = scopes_.front();
  std::deque<BackEdge> back_edges_;
  Traits traits_;
};

}  // namespace tensoryard
