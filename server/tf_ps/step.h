#pragma once

#include <map>
#include <memory>
#include <string>

#include "absl/container/flat_hash_set.h"
#include "server/tf_ps/workspace.h"

namespace tensoryard::tf_ps {

// The tasks that a context's steps exchange values with.
struct Cluster {
  std::map<std::pair<std::string, int32_t>, std::string> addresses;  // By job and task.
  std::string creator;                                               // The host that gave them.
  Reservation memory;
};

// One run of a function, or of a single op. Thread-safe.
class Step final : public GraphEffects, public std::enable_shared_from_this<Step> {
 public:
  struct Params {
    WorkspacePtr workspace;
    Caller caller;
    std::shared_ptr<const Cluster> cluster;  // Null in a session.
    int64_t id = 0;
    // May be null. It hears when a node starts to wait for others, and must be quick.
    std::function<void()> on_wait;
  };

  explicit Step(Params params);

  // Only once. By the time `done` runs, the step holds no value.
  void Run(FunctionPtr function, GraphValues arguments, Callback<GraphResult> done);
  // Both may come before Run. After the first, no further node starts. The second ends only waits,
  // and the rest at `deadline`.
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
  // A Cancellation has one watcher, so each wait gets its own.
  Wait StartWait();
  void EndWait(const Wait& wait);

  const Params params_;
  const Host& host_ = params_.workspace->host();
  const GraphHost graph_host_;
  std::string function_name_;
  std::unique_ptr<Frame> frame_;

  // Its deadline is when the step is to end, once its client has gone.
  const std::shared_ptr<Cancellation> end_ = std::make_shared<Cancellation>();
  mutable Mutex mu_;
  absl::Status failure_ ABSL_GUARDED_BY(mu_);
  bool may_wait_ ABSL_GUARDED_BY(mu_) = true;
  absl::flat_hash_set<Wait> waits_ ABSL_GUARDED_BY(mu_);
};

}  // namespace tensoryard::tf_ps
