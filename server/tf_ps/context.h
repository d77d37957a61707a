// The daemon's state for one eager TensorFlow program.
#pragma once

#include <memory>
#include <utility>

#include "absl/container/flat_hash_map.h"
#include "server/tf_ps/library.h"
#include "server/tf_ps/op_order.h"
#include "server/tf_ps/step.h"
#include "tensorflow/eager/service.pb.h"

namespace tensoryard::tf_ps {

namespace eager = tensorflow::eager;

// An eager context, which a program's client and workers share. It holds the outputs of earlier ops
// by op id and output index, the program's functions, the addresses of its tasks, and a Workspace.
// A "view" is TensorFlow's number for a version of the task list; it rises when the client updates
// its cluster.
//
// A Lane (lane.h) runs the ops that the program enqueues. RunComponent runs this daemon's part of a
// function that TensorFlow has split across tasks. Thread-safe.
class Context : public std::enable_shared_from_this<Context> {
 public:
  // Close must be called before destruction.
  Context(const Host& host, const eager::ContextRequest& request);

  Workspace& workspace() const { return *workspace_; }
  Library& library() { return library_; }
  OpOrder& order() const { return *order_; }
  uint64_t view_id() const { return view_id_; }
  void SetView(uint64_t view_id) { view_id_ = view_id; }
  absl::Status SetCluster(const eager::Placement& placement, const Caller& caller);

  // A Step (step.h) is one run of a function. It exchanges tensors with other tasks under
  // `step_id`, or without one under the context's id, as eager ops do.
  std::shared_ptr<Step> NewStep(Caller caller, std::optional<int64_t> step_id,
                                std::function<void()> on_wait = nullptr);

  // Decodes or looks up the op's inputs. Also fails if there is no memory to keep its outputs.
  absl::StatusOr<GraphValues> InputsOf(const eager::Operation& operation) const;
  // Stores an op's output. If `value` is an error, any op that uses it fails with that error.
  void Keep(int64_t op_id, int32_t index, absl::StatusOr<GraphValue> value);
  void Release(const eager::Output& output);

  // Keeps the first error for TakeError. A streaming client ignores the failure of an op without
  // outputs, so a later call must report it.
  void HoldError(const absl::Status& status);
  // Records that a stream of ops was cut off during view `view_id`. TakeError reports DATA_LOSS
  // unless the view has changed since, because a client cuts its own stream when it changes views.
  void NoteBrokenStream(uint64_t view_id);
  absl::Status TakeError();

  // Runs this task's part of a function, after the ops with lower ids. Calls `done` once; on
  // success `reply` holds a ComponentReply. The references must stay valid until then.
  void RunComponent(const eager::ComponentCall& call, Caller caller,
                    const Cancellation& cancellation, grpc::ByteBuffer& reply,
                    Callback<absl::Status> done);

  void Close();

 private:
  struct Kept {
    absl::StatusOr<GraphValue> value;
    Reservation memory;
  };

  absl::Status AnswerComponent(const eager::ComponentCall& call, GraphResult results,
                               grpc::ByteBuffer& reply);

  const Host& host_;
  const uint64_t id_;
  std::atomic<uint64_t> view_id_;
  const WorkspacePtr workspace_;
  Library library_;
  const std::shared_ptr<OpOrder> order_ = std::make_shared<OpOrder>(host_.manager);

  mutable Mutex mu_;
  std::shared_ptr<const TensorFlowCluster> cluster_ ABSL_GUARDED_BY(mu_);
  absl::flat_hash_map<std::pair<int64_t, int32_t>, Kept> values_ ABSL_GUARDED_BY(mu_);
  absl::Status held_error_ ABSL_GUARDED_BY(mu_);
  std::optional<uint64_t> broken_view_ ABSL_GUARDED_BY(mu_);
  bool is_closed_ ABSL_GUARDED_BY(mu_) = false;
};
using ContextPtr = std::shared_ptr<Context>;

// Estimates the bytes of the op's input and attribute tensors, by which Host::Run decides whether
// to run the op inline. An op with a function attribute always counts as too large to run inline.
int64_t CostOf(const eager::Operation& operation);

}  // namespace tensoryard::tf_ps
