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

// A value other than a tensor or a handle, such as a dataset. The frame only hands it on.
class Opaque {
 public:
  virtual ~Opaque() = default;
};

// A resource handle as a value. An anonymous resource is deleted with the last copy of the pointer.
using HandlePtr = std::shared_ptr<const Handle>;

// The value on the outputs that a Switch did not pick. A node with a dead input is skipped and has
// dead outputs, unless it is a Merge, a Loop or a Transfer.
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
    static constexpr int kAll = -1;  // As the `index` of a result: all outputs of the node.

    int node = kArgument;
    int output = 0;  // Among the op's declared outputs.
    int index = 0;   // Counts values from the start of `output`, or is the argument's number.
  };

  // Outputs its inputs unchanged, followed by its constant if it has one.
  struct Identity {
    std::optional<GraphValue> constant;
  };
  // Computes one value synchronously.
  using Custom =
      std::function<absl::StatusOr<GraphValue>(absl::Span<const GraphValue>, const Allocator&)>;

  // The type of the input that picks a branch. A bool picks branch 0 or 1. An int32 is the branch's
  // index, and picks the last branch if it is out of range.
  enum class Selector { kNone, kBool, kIndex };
  // Calls one of `branches`. Unless `selector` is kNone, the first input picks the branch.
  struct Call {
    Selector selector = Selector::kNone;
    std::vector<FunctionPtr> branches;
  };
  struct While {
    FunctionPtr condition;
    FunctionPtr body;
  };

  // Sends its first input to the output that its second input picks. The other outputs are dead.
  struct Switch {
    Selector selector = Selector::kBool;
    int outputs = 2;
  };
  // Outputs its first input that is not dead, and that input's index.
  struct Merge {};
  // The nodes between the Enter and Exit ops of one `frame_name`. They run once for each iteration,
  // for as long as some value that they carry into the next iteration is not dead.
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
  // A _Send or _Recv, which moves a value, dead or not, between two tasks' parts of a graph.
  struct Transfer {
    bool is_send = false;
    std::string sender;  // The sending device.
    std::string key;     // The rendezvous key, to which the iteration is appended at run time.
  };

  // An OpCall has its attributes but no inputs.
  using Action = std::variant<Identity, OpCall, Custom, Call, While, Switch, Merge, Loop, Transfer>;

  struct Node {
    std::string op;
    Action action;
    std::vector<Source> inputs;
    std::vector<int> controls;   // Control inputs: nodes that must run first.
    int prerequisites = 0;       // The number of its inputs from other nodes, plus its controls.
    std::vector<int> followers;  // The nodes that depend on it, once for each edge.
    int uses = 0;                // How many inputs and results refer to its outputs.
  };

  std::string name;
  int argument_count = 0;
  std::vector<Node> nodes;  // Only the nodes that have to run.
  std::vector<Source> results;
  int64_t frame_bytes = 0;  // An estimate of one Frame's memory, apart from tensors.
};

}  // namespace tensoryard
