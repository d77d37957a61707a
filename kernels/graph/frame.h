#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <vector>

#include "kernels/graph/function.h"
#include "resources/resource_manager.h"

namespace tensoryard {

// What the nodes of a graph run in. It must outlive its frames.
struct GraphHost {
  ResourceManager& manager;
  // Asked before each node. Any thread may do so.
  std::function<absl::Status()> check_wanted;
  Allocator allocator;
};

// Runs a function as dataflow: a node starts once those before it have finished, and may itself
// finish later, on any thread. No thread waits meanwhile. Kernels compute on the thread that starts
// them, so that must not be one of gRPC's.
//
// A frame holds the state of one call at a time, and is reused so that a call allocates little.
class Frame {
 public:
  using Result = absl::StatusOr<GraphValues>;

  static absl::StatusOr<std::unique_ptr<Frame>> Create(FunctionPtr function, const GraphHost& host);
  ~Frame();

  // Calls `done` once no node is running, with the results or the first error.
  void Start(GraphValues arguments, Callback<Result> done);
  // The same, for a thread that may block.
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
  Callback<Result> done_;

  Mutex mu_;
  std::vector<int> unmet_ ABSL_GUARDED_BY(mu_);  // Prerequisites, by node.
  std::vector<int> ready_ ABSL_GUARDED_BY(mu_);
  int running_ ABSL_GUARDED_BY(mu_) = 0;
  bool is_driven_ ABSL_GUARDED_BY(mu_) = false;
  absl::Status status_ ABSL_GUARDED_BY(mu_);
};

}  // namespace tensoryard
