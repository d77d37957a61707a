// The SnapshotBackend of a daemon that is in no cluster.
#include <algorithm>

#include "resources/snapshots/snapshot_backend.h"
#include "storage/backup_file.h"

namespace tensoryard {
namespace {

class LocalBackend final : public SnapshotBackend {
 public:
  explicit LocalBackend(Store& store) : store_(store), files_(store.snapshot_files()) {}

  absl::Status Start() override {
    TY_ASSIGN_OR_RETURN(const std::string index, files_.ReadIndex());
    storage::SnapshotList list;
    if (!list.ParseFromString(index))
      return absl::DataLossError("the snapshots' index is malformed");
    Adopt(std::move(list));
    return absl::OkStatus();
  }

  ListPtr known() const override {
    const MutexLock lock(mu_);
    return list_;
  }
  absl::StatusOr<ListPtr> List() override { return known(); }

  absl::Status Update(absl::FunctionRef<absl::Status(storage::SnapshotList&)> change) override {
    const MutexLock one_at_a_time(update_mu_);
    storage::SnapshotList list = *known();
    TY_RETURN_IF_ERROR(change(list));
    // An undo snapshot may go only once a power cut cannot bring the emptied container back.
    if (ClosedBy(list).size() < ClosedBy(*known()).size())
      TY_RETURN_IF_ERROR(store_.context().journal.Sync());
    TY_RETURN_IF_ERROR(files_.WriteIndex(list.SerializeAsString()));
    Adopt(std::move(list));
    return absl::OkStatus();
  }

  uint64_t self() const override { return self_; }
  bool IsRunning(uint64_t owner) const override { return owner == self_; }

  absl::Status Write(storage::Snapshot& snapshot,
                     const std::function<absl::Status()>& check_wanted) override {
    TY_ASSIGN_OR_RETURN(const auto file, files_.Create());
    storage::BackupWriter frames([&](const std::string& bytes) {
      TY_RETURN_IF_ERROR(check_wanted());
      return file->Append(bytes);
    });
    ContainerDump dump(store_.context(), snapshot.info().container(), snapshot.is_undo());
    TY_ASSIGN_OR_RETURN(const int64_t count, dump.WriteAll(frames));
    TY_RETURN_IF_ERROR(frames.Close());
    snapshot.add_parts(0);
    snapshot.mutable_info()->set_resource_count(count);
    snapshot.mutable_info()->set_file_bytes(file->size());
    return file->Publish({snapshot.id()});
  }

  absl::StatusOr<std::unique_ptr<storage::ByteSource>> Open(
      storage::SnapshotFiles::Part part) override {
    return files_.Open(part);
  }

  absl::StatusOr<ContainerInfo> Describe(const std::string& container) override {
    return store_.manager().DescribeContainer(container);
  }

  absl::Status Empty(const storage::Snapshot& undo) override {
    if (MayBeEmptied(undo)) return absl::OkStatus();
    return store_.manager().EmptyContainer(undo.info().container(), /*mark=*/undo.id());
  }

  bool MayBeEmptied(const storage::Snapshot& undo) const override {
    return std::ranges::any_of(
        store_.manager().catalog().NamedIn(undo.info().container()),
        [&](const EntryPtr& entry) { return entry->resource->generation() == undo.id(); });
  }

  absl::StatusOr<BackupInfo> Restore(const RestoreOptions& options,
                                     storage::ByteSource& file) override {
    return store_.Restore(options, file);
  }

 private:
  void Adopt(storage::SnapshotList list) {
    const MutexLock lock(mu_);
    list_ = std::make_shared<const storage::SnapshotList>(std::move(list));
    store_.manager().SetClosed(ClosedBy(*list_));
  }

  Store& store_;
  const storage::SnapshotFiles& files_;
  const uint64_t self_ = NewId();
  Mutex update_mu_;
  mutable Mutex mu_;
  ListPtr list_ ABSL_GUARDED_BY(mu_);
};

}  // namespace

std::unique_ptr<SnapshotBackend> SnapshotBackend::Of(Store& store) {
  return std::make_unique<LocalBackend>(store);
}

}  // namespace tensoryard
