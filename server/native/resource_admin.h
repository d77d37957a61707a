#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "resources/resource_manager.h"
#include "storage/byte_stream.h"
#include "tensoryard/v1/cluster.pb.h"

namespace tensoryard {

class Store;

// What the native door's calls other than ops are about: one daemon's store, or a whole cluster.
// Thread-safe. The methods are as the Store's and the ResourceManager's of their names. Those that
// give a result block, and so are for a call's own thread or for Run.
class ResourceAdmin {
 public:
  // `store` must outlive the result.
  static std::unique_ptr<ResourceAdmin> Of(Store& store);
  virtual ~ResourceAdmin() = default;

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

  // Both apply once for each `id`. If they have to wait for other daemons, then not past
  // `deadline`.
  virtual void Delete(const Handle& handle, const RequestId& id, Instant deadline,
                      ResourceManager::DeleteCallback done) = 0;
  virtual void ResetContainer(const std::string& container, const RequestId& id, Instant deadline,
                              ResourceManager::DeleteCallback done) = 0;

  virtual absl::Status SetDurability(const std::string& container,
                                     std::optional<Durability> durability) = 0;
  virtual absl::StatusOr<BackupInfo> Backup(const std::string& container,
                                            std::function<absl::Status(std::string)> emit) = 0;
  virtual absl::StatusOr<BackupInfo> Restore(const Access& access, const std::string& container,
                                             const RequestId& id, storage::ByteSource& file,
                                             std::function<absl::Status()> check_wanted) = 0;

  // Empty outside a cluster, where the others are FAILED_PRECONDITION. Only the last two block.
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
