// A graph or a function, checked and ready to run. Nothing here changes once it is compiled.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "kernels/op_call.h"

namespace tensoryard {

// A value that only the nodes that make it can look into, such as a dataset.
class Opaque {
 public:
  virtual ~Opaque() = default;
};

// A resource as a value. An anonymous one goes with the last copy of this.
using HandlePtr = std::shared_ptr<const Handle>;

// What the side of a Switch that was not taken carries. A node that gets it is skipped, and gives
// the same.
struct Dead {};

using GraphValue = std::variant<Tensor, std::shared_ptr<Opaque>, HandlePtr, Dead>;
using GraphValues = absl::InlinedVector<GraphValue, 2>;

inline bool IsDead(const GraphValue& value) { return std::holds_alternative<Dead>(value); }

struct Function;
using FunctionPtr = std::shared_ptr<const Function>;

struct Function {
  // Where a value comes from.
  struct Source {
    static constexpr int kArgument = -1;
    static constexpr int kAll = -1;  // As the index of a result.

    int node = kArgument;
    int output = 0;  // Among the op's declared outputs.
    int index = 0;   // Within that output and those after it, or among the arguments.
  };

  // Gives its inputs, and then its constant if it has one.
  struct Pass {
    std::optional<GraphValue> constant;
  };
  // Makes one value, at once.
  using Custom =
      std::function<absl::StatusOr<GraphValue>(absl::Span<const GraphValue>, const Allocator&)>;

  // What picks a branch: a bool counts as 0 or 1, and an int32 that is out of range as the last.
  enum class Selector { kNone, kBool, kIndex };
  // Runs one branch. Its first input is the selector, if it has one.
  struct Call {
    Selector selector = Selector::kNone;
    std::vector<FunctionPtr> branches;
  };
  struct While {
    FunctionPtr condition;
    FunctionPtr body;
  };

  // Gives its first input as the output that its second picks. The others are dead.
  struct Switch {
    Selector selector = Selector::kBool;
    int outputs = 2;
  };
  // Gives its first live input, and that one's place.
  struct Merge {};
  // The nodes between the Enters and Exits of one name. They run once for each iteration, for as
  // long as one of the values that they carry over is live.
  struct Loop {
    struct Argument {
      enum class Kind { kConstant, kInitial, kCarried } kind;
      int index;  // Among the loop's inputs or, if it is carried, the body's results.
    };

    std::string name;
    FunctionPtr body;
    std::vector<Argument> arguments;
    std::vector<int> exits;  // The results that are the loop's outputs.
  };
  // Hands a value, dead or live, to another task's share of the graph, or gets one from it.
  struct Transfer {
    bool is_send = false;
    std::string sender;  // A device.
    std::string key;     // Without the iteration.
  };

  // An OpCall has its attributes but no inputs.
  using Action = std::variant<Pass, OpCall, Custom, Call, While, Switch, Merge, Loop, Transfer>;

  struct Node {
    std::string op;
    Action action;
    std::vector<Source> inputs;
    std::vector<int> controls;   // Nodes that only have to run first.
    int prerequisites = 0;       // Its inputs from other nodes, and its controls.
    std::vector<int> followers;  // Once for each prerequisite that it is.
    int uses = 0;                // Of its outputs, as inputs and results.
  };

  std::string name;
  int argument_count = 0;
  std::vector<Node> nodes;  // Only those that are to run.
  std::vector<Source> results;
  int64_t frame_bytes = 0;  // Roughly what one call at a time takes, tensors apart.
};

}  // namespace tensoryard
