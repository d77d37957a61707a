#pragma once

#include <vector>

#include "server/cluster/routing/containers.h"
#include "server/cluster/routing/table_swaps.h"
#include "server/cluster/routing/workers.h"

namespace tensoryard {
class DatasetEngine;
}

namespace tensoryard::cluster {

class OpRouter final : public Router {
 public:
  // The references must outlive it.
  OpRouter(const Context& context, DatasetEngine& datasets, CommitCoordinator& holds, Relay& relay,
           TableSwaps& swaps, Containers& containers, Workers& workers)
      : context_(context),
        datasets_(datasets),
        coordinator_(holds),
        relay_(relay),
        swaps_(swaps),
        containers_(containers),
        workers_(workers) {}

  absl::StatusOr<std::unique_ptr<Permit>> Admit(const OpCall& call, const Routing& routing,
                                                std::shared_ptr<Cancellation> wait) override;
  void Dispatch(ForwardedOp forwarded, Callback<absl::StatusOr<Outputs>> done) override;
  std::shared_ptr<const RequestId> LendId() override;
  void ResetContainer(const std::string& container, const RequestId& id,
                      Callback<absl::StatusOr<int64_t>> done) override {
    ResetContainer(container, id, kNever, std::move(done));
  }
  void ResetContainer(const std::string& container, const RequestId& id, Instant deadline,
                      Callback<absl::StatusOr<int64_t>> done);

 private:
  // For before the first resource has been made.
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
  // Each has a client of its own, and so acknowledges its last use, as clients' ids do.
  std::vector<RequestId> idle_ids_ ABSL_GUARDED_BY(mu_);
};

}  // namespace tensoryard::cluster
