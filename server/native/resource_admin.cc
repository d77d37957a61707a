#include "server/native/resource_admin.h"

#include "resources/durability/store.h"
#include "resources/snapshots/snapshot_backend.h"

namespace tensoryard {
namespace {

using Done = ResourceManager::DeleteCallback;

class StoreAdmin final : public ResourceAdmin {
 public:
  explicit StoreAdmin(Store& store) : store_(store), manager_(store.manager()) {}

  // Runs as a long task, because `work` takes resources' locks, which a large write may be holding.
  void Run(std::function<absl::Status()> work, Callback<absl::Status> done) override {
    manager_.pool().ScheduleLong(
        "all listings", [work = std::move(work), done = std::move(done)] { done(work()); });
  }

  absl::StatusOr<ResourceInfo> Describe(const Handle& handle) override {
    TY_ASSIGN_OR_RETURN(const EntryPtr entry, manager_.FindEntry(handle));
    return tensoryard::Describe(*entry);
  }

  absl::StatusOr<ContainerInfo> DescribeContainer(const std::string& container) override {
    return manager_.DescribeContainer(container);
  }

  absl::StatusOr<std::vector<ResourceInfo>> ListResources(const Access& access,
                                                          const std::string& container,
                                                          const Handle& after,
                                                          size_t limit) override {
    return manager_.ListResources(access, container, after, limit);
  }

  absl::StatusOr<std::vector<ContainerInfo>> ListContainers(const Access& access,
                                                            const std::string& after,
                                                            size_t limit) override {
    return manager_.ListContainers(access, after, limit);
  }

  void Delete(const Handle& handle, const RequestId& id, Instant, Done done) override {
    DeleteOnce(id, std::bind_front(&ResourceManager::Delete, &manager_, handle), done);
  }

  void ResetContainer(const std::string& container, const RequestId& id, Instant,
                      Done done) override {
    DeleteOnce(id, std::bind_front(&ResourceManager::ResetContainer, &manager_, container), done);
  }

  absl::Status SetDurability(const std::string& container,
                             std::optional<Durability> durability) override {
    return store_.SetDurability(container, durability);
  }

  absl::StatusOr<BackupInfo> Backup(const std::string& container,
                                    std::function<absl::Status(std::string)> emit) override {
    return store_.Backup(container, std::move(emit));
  }

  SnapshotBackend& snapshot_backend() override { return *snapshot_backend_; }

 private:
  // Runs `deletion` unless an earlier attempt with this `id` has already applied it. Either way,
  // `done` gets the number of deleted resources.
  void DeleteOnce(const RequestId& id, const std::function<void(Origin, Done)>& deletion,
                  const Done& done) {
    manager_.ledger().Begin(id, [=, this](const absl::StatusOr<Receipt>& earlier) {
      if (!earlier.ok()) return done(earlier.status());
      const auto finish = [=, this](const absl::StatusOr<int64_t>& deleted) {
        manager_.ledger().End(id);
        done(deleted);
      };
      if (earlier->ops_done == 0) return deletion({.receipt = {id, 1}}, finish);
      finish(ResourceManager::DeletedCount(*earlier));
    });
  }

  Store& store_;
  ResourceManager& manager_;
  const std::unique_ptr<SnapshotBackend> snapshot_backend_ = SnapshotBackend::Of(store_);
};

}  // namespace

std::unique_ptr<ResourceAdmin> ResourceAdmin::Of(Store& store) {
  return std::make_unique<StoreAdmin>(store);
}

}  // namespace tensoryard
