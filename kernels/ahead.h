// Internal to the executor: runs ops before their turn, on all cores.
#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "kernels/op_context.h"

namespace tensoryard {

// A *wave* is a run of consecutive ops, each declared with OpDef::RunsAhead, and each on another
// resource. Its ops run at once, but change nothing: a read only computes its outputs, and a write
// only plans. When an op's turn comes, its owner takes that work over if the resource is still as
// the op saw it. Otherwise, or if the op has failed, the op runs again in the usual way. So results
// and errors are those of running the ops in order.
//
// Not thread-safe.
class Wave {
 public:
  // What an op has done ahead of its turn.
  struct Work {
    std::shared_ptr<Resource> resource;
    uint64_t version = 0;            // The resource's TargetVersion::count before the op ran.
    std::optional<Outputs> outputs;  // Nullopt unless the op has succeeded.
    std::optional<WritePlan> plan;   // The op's effects, if the wave may plan.
  };

  // The longest wave that starts at `calls[first]` and whose ops all satisfy `accepts`. `calls`
  // must outlive the wave.
  Wave(ResourceManager& manager, absl::Span<const OpCall> calls, size_t first,
       absl::FunctionRef<bool(const OpCall&, Resource&)> accepts);

  size_t size() const { return work_.size(); }
  size_t end() const { return first_ + size(); }
  // Whether the ops are enough work to be worth other threads.
  bool is_worth_sharing() const { return size() > 1 && cost_bytes_ > kMaxInlineBytes; }

  // Runs the ops, and returns when all have ended. Call it in a long task. `allocator_for` is
  // called on any thread. With a `plan`, each op plans into a fork of it; without, an op that
  // writes fails.
  void Run(absl::FunctionRef<Allocator(const OpCall&)> allocator_for, const WritePlan* plan);

  // Removes the work of `calls[index]`. Nullopt unless that op has succeeded, and its handle still
  // names an unchanged resource.
  std::optional<Work> Take(size_t index);

 private:
  ResourceManager& manager_;
  const absl::Span<const OpCall> calls_;
  const size_t first_;
  std::vector<Work> work_;
  int64_t cost_bytes_ = 0;
};

}  // namespace tensoryard
