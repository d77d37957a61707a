// Runs compiled Functions as dataflow.
#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <vector>

#include "kernels/graph/function.h"
#include "resources/resource_manager.h"

namespace tensoryard {

using GraphResult = absl::StatusOr<GraphValues>;

// Identifies one run of a loop's body, numbered as TensorFlow does. Both are 0 outside of loops.
struct Iteration {
  uint64_t loop = 0;
  int64_t number = 0;
};

// The side effects of a program's nodes: running ops, and exchanging values with other tasks. Each
// callback runs once, on any thread.
class GraphRuntime {
 public:
  virtual ~GraphRuntime() = default;

  virtual void RunOp(OpCall call, Callback<absl::StatusOr<Outputs>> done) = 0;
  // Turns a handle that an op has output into a graph value.
  virtual HandlePtr Hold(Handle handle) = 0;
  virtual absl::Status Send(const std::string& key, GraphValue value) = 0;
  virtual void Receive(const std::string& sender, const std::string& key,
                       Callback<absl::StatusOr<GraphValue>> done) = 0;
  // Called when a node has failed, to end every wait of the program.
  virtual void Abort(const absl::Status& status) = 0;

  // True on every 64th call, when the program should yield its thread to other work.
  bool ShouldYield() { return ++steps_ % 64 == 0; }

 private:
  std::atomic<uint32_t> steps_ = 0;
};

// The environment in which frames run. It must outlive them.
struct GraphHost {
  ResourceManager& manager;
  // Called before each node, on any thread. An error fails the node.
  std::function<absl::Status()> check_wanted;
  Allocator allocator;
  // Required for a program, and null for a pipeline. A pipeline's kernels compute on the thread
  // that starts them, which therefore must not be one of gRPC's.
  GraphRuntime* runtime = nullptr;
};

// Runs a function as dataflow: a node starts once its inputs and control inputs have finished, and
// may itself finish later, on any thread. No thread waits meanwhile. One thread at a time drives
// the frame, which means that it starts the nodes that are ready. After a node fails, no more
// start.
//
// A frame holds the state of one call at a time, and is reused so that a call allocates little.
class Frame {
 public:
  using Result = GraphResult;

  static absl::StatusOr<std::unique_ptr<Frame>> Create(FunctionPtr function, const GraphHost& host);
  ~Frame();

  // Calls `done` once no node is running, with the results or the first error. `done` may destroy
  // the frame, or start it again.
  void Start(GraphValues arguments, Callback<Result> done, Iteration iteration = {});
  // Like Start, but blocks until the call has ended, and returns its result.
  Result Call(GraphValues arguments);

 private:
  class Step;

  Frame(FunctionPtr function, const GraphHost& host, Reservation memory);

  absl::StatusOr<const GraphValue*> Fetch(const Function::Source& source) const;
  void Finished(int node, const absl::Status& status);
  // Runs the nodes that are ready, and ends the call if none is left. The caller has set
  // `is_driven_`.
  void Drive();
  Result Collect();

  const FunctionPtr function_;
  const GraphHost& host_;
  const Reservation memory_;
  std::vector<std::unique_ptr<Step>> steps_;
  GraphValues arguments_;
  Iteration iteration_;
  Callback<Result> done_;

  Mutex mu_;
  std::vector<int> unmet_ ABSL_GUARDED_BY(mu_);  // Unfinished prerequisites of each node.
  std::vector<int> ready_ ABSL_GUARDED_BY(mu_);
  int running_ ABSL_GUARDED_BY(mu_) = 0;
  size_t unstarted_ ABSL_GUARDED_BY(mu_) = 0;
  bool is_driven_ ABSL_GUARDED_BY(mu_) = false;
  absl::Status status_ ABSL_GUARDED_BY(mu_);
};

}  // namespace tensoryard
