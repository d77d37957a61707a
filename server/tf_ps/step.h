// Runs one compiled function for a TensorFlow program.
#pragma once

#include <map>
#include <memory>
#include <string>

#include "absl/container/flat_hash_set.h"
#include "server/tf_ps/workspace.h"

namespace tensoryard::tf_ps {

// A program's TensorFlow cluster: the tasks that its steps exchange values with. It is unrelated to
// a cluster of daemons.
struct TensorFlowCluster {
  std::map<std::pair<std::string, int32_t>, std::string> addresses;  // By job and task.
  std::string creator;  // The host that sent these addresses.
  Reservation memory;
};

// One run of a function, a session's subgraph or a single eager op. A Frame schedules the nodes,
// and the step carries out their effects: it runs ops through the executor with the caller's
// rights, sends values to the Rendezvous, and receives values from there or from other tasks. A
// waiting node holds no thread. The step keeps itself alive while it runs. Thread-safe.
class Step final : public GraphRuntime, public std::enable_shared_from_this<Step> {
 public:
  struct Params {
    WorkspacePtr workspace;
    Caller caller;
    std::shared_ptr<const TensorFlowCluster> cluster;  // Null in a session.
    int64_t id = 0;
    // Called when a node starts to wait for another client or task. Must be quick. May be null.
    std::function<void()> on_wait;
  };

  explicit Step(Params params);

  // Call at most once. By the time `done` runs, the step has released all its values.
  void Run(FunctionPtr function, GraphValues arguments, Callback<GraphResult> done);
  // Abort cancels the waits and lets no further node start. Abandon cancels the waits, but lets
  // other nodes run until `deadline`. Both may be called before Run.
  void Abort(const absl::Status& status) override;
  void Abandon(Instant deadline);
  void AbortOn(const Cancellation& cancellation);

 private:
  using Wait = std::shared_ptr<Cancellation>;

  void RunOp(OpCall call, Callback<absl::StatusOr<Outputs>> done) override;
  HandlePtr Hold(Handle handle) override { return params_.workspace->Hold(std::move(handle)); }
  absl::Status Send(const std::string& key, GraphValue value) override;
  void Receive(const std::string& sender, const std::string& key,
               Callback<absl::StatusOr<GraphValue>> done) override;

  absl::StatusOr<Puller::Route> RouteTo(const std::string& device) const;
  void Pull(const std::string& sender, const std::string& key, const Wait& wait,
            Callback<absl::StatusOr<GraphValue>> done);
  absl::Status CheckWanted() const;
  // A Cancellation can have only one watcher, so each wait gets its own.
  Wait StartWait();
  void EndWait(const Wait& wait);

  const Params params_;
  const Host& host_ = params_.workspace->host();
  const GraphHost graph_host_;
  std::string function_name_;
  std::unique_ptr<Frame> frame_;

  // Expires when the step must stop. Abort and Abandon set its deadline.
  const std::shared_ptr<Cancellation> end_ = std::make_shared<Cancellation>();
  mutable Mutex mu_;
  absl::Status failure_ ABSL_GUARDED_BY(mu_);
  bool may_wait_ ABSL_GUARDED_BY(mu_) = true;
  absl::flat_hash_set<Wait> waits_ ABSL_GUARDED_BY(mu_);
};

}  // namespace tensoryard::tf_ps
