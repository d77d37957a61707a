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

// What the daemon holds for one eager program, its workers included. Thread-safe.
class Context : public std::enable_shared_from_this<Context> {
 public:
  // It must be closed before it is destroyed.
  Context(const Host& host, const eager::ContextRequest& request);

  Workspace& workspace() const { return *workspace_; }
  Library& library() { return library_; }
  OpOrder& order() const { return *order_; }
  uint64_t view_id() const { return view_id_; }
  void SetView(uint64_t view_id) { view_id_ = view_id; }
  absl::Status SetCluster(const eager::Placement& placement, const Caller& caller);

  // Without a `step_id`, its transfers are those of eager ops.
  std::shared_ptr<Step> NewStep(Caller caller, std::optional<int64_t> step_id,
                                std::function<void()> on_wait = nullptr);

  // Fails also if there is no room to keep the op's outputs.
  absl::StatusOr<GraphValues> InputsOf(const eager::Operation& operation) const;
  // An op that takes a value that is an error fails with it.
  void Keep(int64_t op_id, int32_t index, absl::StatusOr<GraphValue> value);
  void Release(const eager::Output& output);

  // A streaming client would lose the error of an op without outputs, so the first is held until
  // something can carry it.
  void HoldError(const absl::Status& status);
  // It is an error unless the client goes on to another view, for which it cuts its stream itself.
  void NoteBrokenStream(uint64_t view_id);
  absl::Status TakeError();

  // Calls `done` once, having left a ComponentReply in `reply` unless it failed. The references
  // must last until then.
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
  std::shared_ptr<const Cluster> cluster_ ABSL_GUARDED_BY(mu_);
  absl::flat_hash_map<std::pair<int64_t, int32_t>, Kept> values_ ABSL_GUARDED_BY(mu_);
  absl::Status held_error_ ABSL_GUARDED_BY(mu_);
  std::optional<uint64_t> broken_view_ ABSL_GUARDED_BY(mu_);
  bool is_closed_ ABSL_GUARDED_BY(mu_) = false;
};
using ContextPtr = std::shared_ptr<Context>;

// Roughly the bytes that decoding its tensors touches.
int64_t CostOf(const eager::Operation& operation);

}  // namespace tensoryard::tf_ps
