// The interface behind the native RPCs that list, delete, configure and back up resources.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "resources/resource_manager.h"
#include "tensoryard/v1/cluster.pb.h"

namespace tensoryard {

class SnapshotBackend;
class Store;

// Administers either one daemon's store or a whole cluster, so that the RPC handlers need not know
// which. The methods behave like their namesakes in Store and ResourceManager.
//
// Thread-safe. Methods that return their result may block, so call them from a blocking call's
// thread or inside Run. Methods that take a callback do not block.
class ResourceAdmin {
 public:
  // Returns the admin of a single daemon. `store` must outlive it.
  static std::unique_ptr<ResourceAdmin> Of(Store& store);
  virtual ~ResourceAdmin() = default;

  // Runs `work` on a thread that may block, and passes its status to `done`.
  virtual void Run(std::function<absl::Status()> work, Callback<absl::Status> done) = 0;

  virtual absl::StatusOr<ResourceInfo> Describe(const Handle& handle) = 0;
  virtual absl::StatusOr<ContainerInfo> DescribeContainer(const std::string& container) = 0;
  virtual absl::StatusOr<std::vector<ResourceInfo>> ListResources(const Access& access,
                                                                  const std::string& container,
                                                                  const Handle& after,
                                                                  size_t limit) = 0;
  virtual absl::StatusOr<std::vector<ContainerInfo>> ListContainers(const Access& access,
                                                                    const std::string& after,
                                                                    size_t limit) = 0;

  // Delete and ResetContainer apply at most once for each `id`. In a cluster, they wait for other
  // daemons until `deadline` at most.
  virtual void Delete(const Handle& handle, const RequestId& id, Instant deadline,
                      ResourceManager::DeleteCallback done) = 0;
  virtual void ResetContainer(const std::string& container, const RequestId& id, Instant deadline,
                              ResourceManager::DeleteCallback done) = 0;

  virtual absl::Status SetDurability(const std::string& container,
                                     std::optional<Durability> durability) = 0;
  virtual absl::StatusOr<BackupInfo> Backup(const std::string& container,
                                            std::function<absl::Status(std::string)> emit) = 0;
  virtual SnapshotBackend& snapshot_backend() = 0;

  // Outside a cluster, cluster_name is empty and the other three return FAILED_PRECONDITION. Of
  // these four, only Rebalance and Promote block.
  virtual std::string cluster_name() const { return ""; }
  virtual absl::StatusOr<v1::ClusterInfo> DescribeCluster() { return NotInCluster(); }
  virtual absl::Status Rebalance(const v1::RebalanceRequest&) { return NotInCluster(); }
  virtual absl::Status Promote(const v1::PromoteRequest&) { return NotInCluster(); }

 private:
  static absl::Status NotInCluster() {
    return absl::FailedPreconditionError(
        "this daemon is in no cluster: it was started without --etcd");
  }
};

}  // namespace tensoryard
