#include "server/cluster/routing/cluster_snapshots.h"

#include <algorithm>

#include "resources/names.h"
#include "server/cluster/replication/snapshot_copies.h"

namespace tensoryard::cluster {
namespace {

class ClusterSnapshots final : public SnapshotBackend {
 public:
  ClusterSnapshots(const Context& context, Containers& containers, Surveys& surveys)
      : context_(context), containers_(containers), surveys_(surveys) {}

  ListPtr known() const override {
    const bool is_current = context_.directory.HasLease() && context_.directory.problem().ok();
    const ViewPtr view = context_.directory.view();
    return is_current && view->objections.empty() && view->MemberWith(self()) != nullptr
               ? ListIn(view)
               : nullptr;
  }

  absl::StatusOr<ListPtr> List() override {
    TY_ASSIGN_OR_RETURN(const ViewPtr view, ConfirmedView());
    return ListIn(view);
  }

  absl::Status Update(absl::FunctionRef<absl::Status(storage::SnapshotList&)> change) override {
    TY_RETURN_IF_ERROR(ConfirmedView().status());
    return context_.directory
        .Update([&](State& state) { return change(*state.generation.mutable_snapshots()); })
        .status();
  }

  uint64_t self() const override { return context_.directory.session(); }
  bool IsRunning(uint64_t owner) const override {
    return context_.directory.view()->MemberWith(owner) != nullptr;
  }
  int64_t shard_count() const override {
    return std::max<int64_t>(std::ssize(context_.directory.view()->owners), 1);
  }

  absl::Status Write(storage::Snapshot& snapshot,
                     const std::function<absl::Status()>& check_wanted) override {
    return containers_.WriteSnapshot(snapshot, check_wanted);
  }
  absl::StatusOr<std::unique_ptr<storage::ByteSource>> Open(
      storage::SnapshotFiles::Part part) override {
    return OpenSnapshotPart(context_, part);
  }
  absl::Status FetchMissingFiles() override { return FetchMissingSnapshotParts(context_); }

  absl::StatusOr<ContainerInfo> Describe(const std::string& container) override {
    return surveys_.DescribeContainer(container);
  }
  absl::Status Empty(const storage::Snapshot& undo) override { return containers_.Empty(undo); }
  // The swap that ends a restore in place also erases its undo snapshot, in the same write to etcd.
  bool MayBeEmptied(const storage::Snapshot&) const override { return true; }
  absl::StatusOr<BackupInfo> Restore(const RestoreOptions& options,
                                     storage::ByteSource& file) override {
    return containers_.Restore(options, file);
  }

 private:
  // Reads etcd, and fails if it may have come back with older keys. A daemon on a new data folder
  // cannot tell that by itself. But the primaries can, and stop serving, so it asks them something.
  absl::StatusOr<ViewPtr> ConfirmedView() {
    TY_ASSIGN_OR_RETURN(const ViewPtr view, context_.directory.Refresh());
    if (const absl::Status status = CheckNoObjection(*view); !status.ok())
      return absl::UnavailableError(status.message());
    const state::Member& self = context_.directory.self();
    const auto shard = view->shards.find(self.shard());
    const bool is_in_sync =
        view->HashSlotsOf(self.shard()).any() && shard != view->shards.end() &&
        std::ranges::count(shard->second.in_sync(), self.id(), &state::Shard::Copy::id) > 0;
    if (!is_in_sync)
      TY_RETURN_IF_ERROR(surveys_.DescribeContainer(std::string(kDefaultContainer)).status());
    return view;
  }

  static ListPtr ListIn(const ViewPtr& view) { return {view, &view->generation.snapshots()}; }

  const Context context_;
  Containers& containers_;
  Surveys& surveys_;
};

}  // namespace

std::unique_ptr<SnapshotBackend> MakeSnapshotBackend(const Context& context, Containers& containers,
                                                     Surveys& surveys) {
  return std::make_unique<ClusterSnapshots>(context, containers, surveys);
}

}  // namespace tensoryard::cluster
