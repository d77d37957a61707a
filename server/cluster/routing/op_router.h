#pragma once

#include <vector>

#include "server/cluster/routing/containers.h"
#include "server/cluster/routing/table_swaps.h"
#include "server/cluster/routing/workers.h"

namespace tensoryard {
class DatasetEngine;
}

namespace tensoryard::cluster {

// The executor's Router in a cluster (kernels/router.h has the contract). Admit computes an op's
// Placement and asks Admission for a permit to run it here. An op that gets none goes to Dispatch,
// which forwards or splits it through the Relay, or gives it to TableSwaps. Thread-safe. No method
// blocks: work that waits for etcd runs on `workers`.
class OpRouter final : public Router {
 public:
  // The references must outlive the router.
  OpRouter(const Context& context, DatasetEngine& datasets, CommitCoordinator& coordinator,
           Relay& relay, TableSwaps& swaps, Containers& containers, Workers& workers)
      : context_(context),
        datasets_(datasets),
        coordinator_(coordinator),
        relay_(relay),
        swaps_(swaps),
        containers_(containers),
        workers_(workers) {}

  absl::StatusOr<std::unique_ptr<Permit>> Admit(const OpCall& call, const Routing& routing,
                                                std::shared_ptr<Cancellation> wait) override;
  void Dispatch(ForwardedOp forwarded, Callback<absl::StatusOr<Outputs>> done) override;
  std::shared_ptr<const RequestId> LendId() override;
  void ResetContainer(const std::string& container, const RequestId& id, Instant deadline,
                      Callback<absl::StatusOr<int64_t>> done) override;

 private:
  // Dispatch for a cluster whose hash slots have no owners yet. Assigns them if the op needs that.
  void DispatchFirst(const ForwardedOp& forwarded, const Placement& placement,
                     Callback<absl::StatusOr<Outputs>> done);

  const Context context_;
  DatasetEngine& datasets_;
  CommitCoordinator& coordinator_;
  Relay& relay_;
  TableSwaps& swaps_;
  Containers& containers_;
  Workers& workers_;

  Mutex mu_;
  // Request ids that LendId can reuse. Each has a client id of its own, so its next use can
  // acknowledge the previous one, as a real client does.
  std::vector<RequestId> idle_ids_ ABSL_GUARDED_BY(mu_);
};

}  // namespace tensoryard::cluster
