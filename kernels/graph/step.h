// Internal to the Frame: runs a single node.
#pragma once

#include <atomic>
#include <memory>
#include <optional>
#include <vector>

#include "kernels/graph/frame.h"
#include "kernels/op_context.h"

namespace tensoryard {

// The state of one node in a frame: its inputs while it runs, and its outputs until their last use.
// In a pipeline the step is also the context of the node's kernel; a program's ops run through
// GraphRuntime::RunOp instead.
class Frame::Step final : public OpContext {
 public:
  Step(Frame& frame, int index);

  // Runs the node, and calls Frame::Finished now or later. Only the thread that drives the frame
  // may call this.
  void Start();

  // Null if there is no such output.
  const GraphValue* Output(const Function::Source& source) const;
  const GraphValues& outputs() const { return values_; }
  void Clear();

  const OpCall& call() const override { return call_.value(); }
  ResourceManager& manager() const override { return frame_.host_.manager; }
  Origin origin() const override { return {}; }
  Allocator allocator() const override { return frame_.host_.allocator; }
  int64_t max_message_bytes() const override { return INT64_MAX; }
  ReplyRoom reply_room() const override { return {}; }
  const Outputs* earlier_result() const override { return nullptr; }
  void MustDeliver() override {}
  void Finish(absl::StatusOr<Outputs> result) override;

 private:
  // The call that a loop makes next.
  struct Round {
    int callee = 0;
    FunctionPtr function;
    GraphValues arguments;
    Iteration iteration;
    Result result = GraphValues();
  };

  uint64_t scope() const override { return 0; }
  void AddCost(int64_t) override {}
  absl::Status RunLong(std::function<absl::Status()> work) override {
    const CurrentWork::Check check = frame_.host_.check_wanted;
    const CurrentWork current(&check);
    return work();
  }

  // Each Begin either returns an error, or makes sure that End is called.
  absl::Status Begin();
  absl::Status Begin(const Function::Identity& pass);
  absl::Status Begin(const OpCall& bound);
  absl::Status Begin(const Function::Custom& custom);
  absl::Status Begin(const Function::Call& call);
  absl::Status Begin(const Function::While& loop);
  absl::Status Begin(const Function::Switch& fork);
  absl::Status Begin(const Function::Merge& merge);
  absl::Status Begin(const Function::Loop& loop);
  absl::Status Begin(const Function::Transfer& transfer);

  absl::Status BindInputs(OpCall& call);
  absl::Status KeepOutputs(Outputs& outputs);  // Moves from `outputs`.
  absl::StatusOr<Frame*> Callee(size_t index, const FunctionPtr& function);

  // Makes the calls of a loop, one after another, and ends the step.
  void Repeat();
  // Takes the result of the loop's last call. Returns true if `round_` now holds another call, and
  // otherwise ends the step.
  bool Advance();
  absl::StatusOr<bool> PlanRound(const Function::While& loop, GraphValues results);
  bool PlanRound(const Function::Loop& loop, GraphValues results);

  absl::Status Succeed();
  void End(const absl::Status& status);

  Frame& frame_;
  const int index_;
  const Function::Node& node_;
  std::optional<OpCall> call_;  // Only in a pipeline.
  std::vector<std::unique_ptr<Frame>> callees_;
  std::unique_ptr<Round> round_;
  std::atomic<int> parties_ = 0;

  GraphValues inputs_;  // Keeps anonymous resources alive while the node runs.
  bool is_dead_ = false;
  int uses_left_ = 0;
  GraphValues values_;
  std::vector<Reservation> list_memory_;
  absl::InlinedVector<int, 2> starts_;  // Where each declared output starts in `values_`.
};

}  // namespace tensoryard
