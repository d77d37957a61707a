// The methods of Snapshots that choose how a container is restored, and restore it in place.
#include <algorithm>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "base/log.h"
#include "base/text.h"
#include "resources/snapshots/snapshots.h"
#include "storage/backup_file.h"

namespace tensoryard {
namespace {

// A backup's first record is small, and so lies in its first frame, which has at most 16 MiB.
constexpr size_t kMaxHeadBytes = 17 << 20;

}  // namespace

bool Snapshots::IsLarge(const ContainerInfo& container) const {
  // A restore may pass the limit by 1/32, so a smaller container never keeps a backup from fitting.
  const MemoryBudget& whole = store_.manager().budget();
  const int64_t limit =
      std::min(whole.limit(), store_.manager().budget().For(container.name).limit());
  return container.bytes / backend_.shard_count() >= limit / 64;
}

absl::StatusOr<BackupInfo> Snapshots::Restore(RestoreOptions options, storage::ByteSource& file) {
  if (!options.container.empty())
    TY_RETURN_IF_ERROR(options.access.Check(Right::kAdmin, options.container));
  // Read the container's name, and keep the bytes that this takes for the restore itself.
  std::string head;
  storage::FunctionSource kept([&]() -> absl::StatusOr<absl::string_view> {
    if (head.size() > kMaxHeadBytes)
      return absl::DataLossError("the file does not begin as a backup does");
    TY_ASSIGN_OR_RETURN(const absl::string_view bytes, file.ReadSome());
    head.append(bytes.data(), bytes.size());
    return bytes;
  });
  storage::BackupReader first_records(kept);
  TY_ASSIGN_OR_RETURN(const Restored start,
                      ReadBackupStart(first_records, options.container, store_.manager().budget()));
  options.container = start.info.container;
  TY_RETURN_IF_ERROR(options.access.Check(Right::kAdmin, options.container));
  storage::FunctionSource whole(
      [&, is_first = true]() mutable -> absl::StatusOr<absl::string_view> {
        if (std::exchange(is_first, false)) return head;
        return file.ReadSome();
      });

  if (const std::optional<uint64_t> lost = LostUndoOf(options.container))
    return RestoreInsteadOf(*lost, options, whole);

  // Only a file on this daemon's disk can be read a second time, for a restore in place. That needs
  // room for the file and for the undo snapshot.
  TY_ASSIGN_OR_RETURN(const ContainerInfo container, backend_.Describe(options.container));
  if (!IsLarge(container) ||
      !store_.context().room.Check(2 * container.bytes, /*frees_space=*/false).ok())
    return backend_.Restore(options, whole);
  TY_ASSIGN_OR_RETURN(const auto copy, store_.snapshot_files().Create());
  storage::FunctionSink to_copy([&](absl::string_view bytes) { return copy->Append(bytes); });
  TY_RETURN_IF_ERROR(whole.CopyTo(to_copy));
  TY_RETURN_IF_ERROR(to_copy.Close());
  return RestoreFrom(options, copy->size(), [&] { return copy->Read(); });
}

absl::StatusOr<BackupInfo> Snapshots::RestoreFrom(const RestoreOptions& options, int64_t file_bytes,
                                                  const Reopen& reopen) {
  ResourceManager& manager = store_.manager();
  // A retry of a request that has applied only fetches its answer.
  if (manager.ledger().OpsDone(options.id) > 0) return backend_.Restore(options, *reopen());
  if (const std::optional<uint64_t> lost = LostUndoOf(options.container))
    return RestoreInsteadOf(*lost, options, *reopen());
  TY_RETURN_IF_ERROR(manager.catalog().CheckOpen(options.container));
  TY_ASSIGN_OR_RETURN(const ContainerInfo container, backend_.Describe(options.container));
  if (!IsLarge(container)) return backend_.Restore(options, *reopen());

  // Drafts that turn out not to fit would fill the memory and fail other containers' writes, so
  // guess first. The new contents are usually about as large as the old. The file's size says
  // nothing about the memory of tiered tables.
  const bool has_tier =
      std::ranges::any_of(manager.catalog().NamedIn(options.container),
                          [](const EntryPtr& entry) { return entry->resource->is_tiered(); });
  const int64_t likely_bytes =
      std::clamp(container.bytes, has_tier ? 0 : file_bytes, 4 * file_bytes) /
      backend_.shard_count();
  if (manager.budget().For(options.container).Reserve(likely_bytes).ok()) {
    absl::StatusOr<BackupInfo> restored = backend_.Restore(options, *reopen());
    if (!absl::IsResourceExhausted(restored.status())) return restored;
  }
  TY_RETURN_IF_ERROR(storage::BackupReader(*reopen()).Skip());  // Close nothing for a damaged file.
  return RestoreInPlace(options, reopen);
}

absl::StatusOr<BackupInfo> Snapshots::RestoreInPlace(RestoreOptions options, const Reopen& reopen) {
  LogInfo(
      "restores container %s in place, since its old and new contents do not fit in memory "
      "together",
      Quote(options.container));
  BackupInfo restored;
  TY_RETURN_IF_ERROR(WithNewEntry(options.container, [&](storage::Snapshot& undo) {
    undo.set_is_undo(true);
    TY_RETURN_IF_ERROR(backend_.Update([&](storage::SnapshotList& list) {
      if (FindSnapshot(list, undo.id()) != nullptr) return absl::OkStatus();
      if (ClosedBy(list).contains(options.container))
        return absl::UnavailableError("another restore of the container is under way");
      *list.add_snapshots() = undo;
      return absl::OkStatus();
    }));
    TY_RETURN_IF_ERROR(
        Complete(undo, options.check_wanted, [](auto&) { return absl::OkStatus(); }));
    TY_RETURN_IF_ERROR(backend_.Empty(undo));
    options.undo = undo.id();
    TY_ASSIGN_OR_RETURN(restored, backend_.Restore(options, *reopen()));
    return absl::OkStatus();
  }));
  return restored;
}

std::optional<uint64_t> Snapshots::LostUndoOf(const std::string& container) const {
  const SnapshotBackend::ListPtr list = backend_.known();
  if (list == nullptr) return std::nullopt;
  for (const storage::Snapshot& each : list->snapshots()) {
    if (each.is_lost() && each.info().container() == container) return each.id();
  }
  return std::nullopt;
}

absl::StatusOr<BackupInfo> Snapshots::RestoreInsteadOf(uint64_t lost, RestoreOptions options,
                                                       storage::ByteSource& file) {
  const absl::Status busy = absl::UnavailableError("the container is being restored in place");
  if (!Claim(lost)) return busy;
  const absl::Cleanup release = [&] { Release(lost); };
  storage::Snapshot undo;
  TY_RETURN_IF_ERROR(backend_.Update([&](storage::SnapshotList& list) {
    storage::Snapshot* listed = FindSnapshot(list, lost);
    if (listed == nullptr) return absl::Status(busy);
    listed->set_owner(backend_.self());
    undo = *listed;
    return absl::OkStatus();
  }));
  TY_RETURN_IF_ERROR(backend_.Empty(undo));
  options.undo = lost;
  TY_ASSIGN_OR_RETURN(const BackupInfo restored, backend_.Restore(options, file));
  CleanUp(lost).IgnoreError();  // The cleaning thread tries again.
  return restored;
}

}  // namespace tensoryard
