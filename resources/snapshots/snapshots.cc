#include "resources/snapshots/snapshots.h"

#include <algorithm>
#include <utility>

#include "absl/time/clock.h"
#include "base/log.h"
#include "base/text.h"
#include "resources/names.h"
#include "resources/snapshots/snapshot_reader.h"

namespace tensoryard {
namespace {

bool IsNamed(const storage::Snapshot& snapshot) {
  return !snapshot.is_undo() && !snapshot.parts().empty();
}

const storage::Snapshot* FindNamed(const storage::SnapshotList& list, const std::string& container,
                                   const std::string& name) {
  const auto found = std::ranges::find_if(list.snapshots(), [&](const storage::Snapshot& each) {
    return IsNamed(each) && each.info().container() == container && each.info().name() == name;
  });
  return found != list.snapshots().end() ? &*found : nullptr;
}

absl::Status NoSuchSnapshot(const std::string& container, const std::string& name) {
  return Error(absl::StatusCode::kNotFound, "container %s has no snapshot %s", Quote(container),
               Quote(name));
}

}  // namespace

std::set<std::string, std::less<>> ClosedBy(const storage::SnapshotList& list) {
  std::set<std::string, std::less<>> containers;
  for (const storage::Snapshot& snapshot : list.snapshots()) {
    if (snapshot.is_undo()) containers.insert(snapshot.info().container());
  }
  return containers;
}

const storage::Snapshot* FindSnapshot(const storage::SnapshotList& list, uint64_t id) {
  const auto found = std::ranges::find(list.snapshots(), id, &storage::Snapshot::id);
  return found != list.snapshots().end() ? &*found : nullptr;
}

storage::Snapshot* FindSnapshot(storage::SnapshotList& list, uint64_t id) {
  const auto found = std::ranges::find(*list.mutable_snapshots(), id, &storage::Snapshot::id);
  return found != list.mutable_snapshots()->end() ? &*found : nullptr;
}

void EraseSnapshot(storage::SnapshotList& list, uint64_t id) {
  const auto found = std::ranges::find(list.snapshots(), id, &storage::Snapshot::id);
  if (found != list.snapshots().end()) list.mutable_snapshots()->erase(found);
}

absl::Status Snapshots::Start() {
  TY_RETURN_IF_ERROR(backend_.Start());
  cleaner_ = std::jthread(std::bind_front(&Snapshots::KeepClean, this));
  return absl::OkStatus();
}

absl::StatusOr<v1::SnapshotInfo> Snapshots::Take(
    const v1::TakeSnapshotRequest& request, const RequestId& id,
    const std::function<absl::Status()>& check_wanted) {
  const std::string& container = request.container();
  TY_RETURN_IF_ERROR(CheckContainerName(container));
  TY_RETURN_IF_ERROR(CheckLabels("snapshot", {request.name()}, 1));
  std::optional<v1::SnapshotInfo> taken;
  const absl::Status status = WithNewEntry(container, [&](storage::Snapshot& snapshot) {
    snapshot.mutable_info()->set_name(request.name());
    snapshot.set_client(id.client);
    snapshot.set_sequence(id.sequence);
    // Fails if the name cannot be taken, or if another attempt at this request has taken it.
    const auto check_name = [&](const storage::SnapshotList& list) {
      const storage::Snapshot* holder = FindNamed(list, container, request.name());
      if (holder == nullptr || holder->id() == snapshot.id()) return absl::OkStatus();
      if (!id.client.empty() && holder->client() == id.client && holder->sequence() == id.sequence)
        taken = holder->info();
      if (request.replace() && !taken) return absl::OkStatus();
      return absl::AlreadyExistsError("it exists; delete it first, or ask to replace it");
    };
    TY_RETURN_IF_ERROR(backend_.Update([&](storage::SnapshotList& list) {
      if (FindSnapshot(list, snapshot.id()) != nullptr) return absl::OkStatus();
      TY_RETURN_IF_ERROR(check_name(list));
      TY_RETURN_IF_ERROR(CheckRoomFor(request, list));
      *list.add_snapshots() = snapshot;
      return absl::OkStatus();
    }));
    TY_RETURN_IF_ERROR(Complete(snapshot, check_wanted, [&](storage::SnapshotList& list) {
      TY_RETURN_IF_ERROR(check_name(list));
      const storage::Snapshot* replaced = FindNamed(list, container, request.name());
      if (replaced != nullptr && replaced->id() != snapshot.id())
        EraseSnapshot(list, replaced->id());
      return absl::OkStatus();
    }));
    taken = snapshot.info();
    return absl::OkStatus();
  });
  if (taken) return *taken;
  return Annotate(status, absl::StrFormat("snapshot %s of container %s", Quote(request.name()),
                                          Quote(container)));
}

absl::Status Snapshots::CheckRoomFor(const v1::TakeSnapshotRequest& request,
                                     const storage::SnapshotList& list) const {
  std::set<std::string> names = {request.name()};
  for (const storage::Snapshot& each : list.snapshots()) {
    if (!each.is_undo() && each.info().container() == request.container())
      names.insert(each.info().name());
  }
  const bool replaces = FindNamed(list, request.container(), request.name()) != nullptr;
  if (std::ssize(names) > max_per_container_ && !replaces) {
    return Error(
        absl::StatusCode::kResourceExhausted,
        "the container has %d snapshots, and the daemon's --max-snapshots is %d; delete some",
        names.size() - 1, max_per_container_);
  }
  if (list.snapshots_size() < kMaxCount) return absl::OkStatus();
  return Error(absl::StatusCode::kResourceExhausted,
               "all containers together have %d snapshots, which is the limit; delete some",
               kMaxCount);
}

absl::Status Snapshots::WithNewEntry(const std::string& container,
                                     absl::FunctionRef<absl::Status(storage::Snapshot&)> work) {
  storage::Snapshot snapshot;
  snapshot.set_id(NewId());
  snapshot.set_owner(backend_.self());
  snapshot.mutable_info()->set_container(container);
  Claim(snapshot.id());
  absl::Status status = work(snapshot);
  CleanUp(snapshot.id()).IgnoreError();  // The cleaning thread tries again.
  RemoveUnlistedFiles();
  Release(snapshot.id());
  return status;
}

bool Snapshots::Claim(uint64_t id) {
  const MutexLock lock(mu_);
  return claimed_.insert(id).second;
}

void Snapshots::Release(uint64_t id) {
  const MutexLock lock(mu_);
  claimed_.erase(id);
}

absl::Status Snapshots::Complete(storage::Snapshot& snapshot,
                                 const std::function<absl::Status()>& check_wanted,
                                 absl::FunctionRef<absl::Status(storage::SnapshotList&)> check) {
  TY_RETURN_IF_ERROR(backend_.Write(snapshot, check_wanted));
  snapshot.mutable_info()->set_time_micros(absl::ToUnixMicros(absl::Now()));
  return backend_.Update([&](storage::SnapshotList& list) {
    const storage::Snapshot* listed = FindSnapshot(list, snapshot.id());
    if (listed == nullptr || listed->owner() != snapshot.owner())
      return absl::UnavailableError("this daemon lost its lease meanwhile");
    TY_RETURN_IF_ERROR(check(list));
    // Move it to the end, so that the list is in the order of the instants.
    EraseSnapshot(list, snapshot.id());
    *list.add_snapshots() = snapshot;
    return absl::OkStatus();
  });
}

absl::StatusOr<std::vector<v1::SnapshotInfo>> Snapshots::List(const std::string& container) {
  TY_RETURN_IF_ERROR(CheckContainerName(container));
  TY_ASSIGN_OR_RETURN(const SnapshotBackend::ListPtr list, backend_.List());
  std::vector<v1::SnapshotInfo> infos;
  for (const storage::Snapshot& each : list->snapshots()) {
    if (IsNamed(each) && each.info().container() == container) infos.push_back(each.info());
  }
  return infos;
}

std::vector<v1::SnapshotInfo> Snapshots::Known() const {
  std::vector<v1::SnapshotInfo> infos;
  if (const SnapshotBackend::ListPtr list = backend_.known()) {
    for (const storage::Snapshot& each : list->snapshots()) {
      if (IsNamed(each)) infos.push_back(each.info());
    }
  }
  return infos;
}

absl::Status Snapshots::Delete(const std::string& container, const std::string& name) {
  TY_ASSIGN_OR_RETURN(const SnapshotBackend::ListPtr seen, backend_.List());
  const storage::Snapshot* snapshot = FindNamed(*seen, container, name);
  if (snapshot == nullptr) return NoSuchSnapshot(container, name);
  TY_RETURN_IF_ERROR(backend_.Update([id = snapshot->id()](storage::SnapshotList& list) {
    EraseSnapshot(list, id);
    return absl::OkStatus();
  }));
  RemoveUnlistedFiles();
  return absl::OkStatus();
}

absl::StatusOr<v1::SnapshotInfo> Snapshots::Rollback(const RestoreOptions& options,
                                                     const std::string& name) {
  TY_RETURN_IF_ERROR(options.access.Check(Right::kAdmin, options.container));
  TY_ASSIGN_OR_RETURN(const SnapshotBackend::ListPtr list, backend_.List());
  const storage::Snapshot* snapshot = FindNamed(*list, options.container, name);
  if (snapshot == nullptr) return NoSuchSnapshot(options.container, name);
  const auto reopen = [&] {
    return std::make_unique<SnapshotReader>(backend_, store_.manager().budget(), *snapshot);
  };
  // No caller can have forged a snapshot, so its datasets keep the folders that they had.
  const Access& caller = options.access;
  const Access access(caller.name(), caller.who(),
                      {.grants = caller.grants(), .folders = Folders::All().paths()});
  const RestoreOptions trusting = {access, options.container, options.id, options.check_wanted};
  TY_RETURN_IF_ERROR(Annotate(
      RestoreFrom(trusting, snapshot->info().file_bytes(), reopen).status(),
      absl::StrFormat("snapshot %s of container %s", Quote(name), Quote(options.container))));
  return snapshot->info();
}

absl::Status Snapshots::CleanUp(uint64_t id) {
  TY_ASSIGN_OR_RETURN(const SnapshotBackend::ListPtr seen, backend_.List());
  if (const storage::Snapshot* listed = FindSnapshot(*seen, id);
      listed == nullptr || IsNamed(*listed))
    return absl::OkStatus();
  storage::Snapshot snapshot;
  const auto take_over = [&](storage::SnapshotList& list) {
    storage::Snapshot* listed = FindSnapshot(list, id);
    if (listed == nullptr || IsNamed(*listed) ||
        (listed->owner() != backend_.self() && backend_.IsRunning(listed->owner()))) {
      return absl::AlreadyExistsError("it is done, or another daemon's to do");
    }
    listed->set_owner(backend_.self());
    snapshot = *listed;
    if (snapshot.parts().empty() || !backend_.MayBeEmptied(snapshot)) EraseSnapshot(list, id);
    return absl::OkStatus();
  };
  if (absl::Status status = backend_.Update(take_over); !status.ok())
    return absl::IsAlreadyExists(status) ? absl::OkStatus() : status;
  if (snapshot.parts().empty() || !backend_.MayBeEmptied(snapshot)) return absl::OkStatus();

  const std::string& container = snapshot.info().container();
  LogWarning("puts the old contents of container %s back, since its restore did not finish",
             Quote(container));
  TY_RETURN_IF_ERROR(backend_.Empty(snapshot));
  SnapshotReader file(backend_, store_.manager().budget(), snapshot);
  const auto check_running = [this] {
    return is_stopping_ ? absl::UnavailableError("the daemon is stopping") : absl::OkStatus();
  };
  const RestoreOptions options = {*Access::Unrestricted(), container, {},
                                  check_running,           id,        /*is_undoing=*/true};
  const absl::Status status = backend_.Restore(options, file).status();
  if (status.ok()) return CleanUp(id);
  if (!absl::IsDataLoss(status)) return status;
  if (!snapshot.is_lost()) {
    TY_RETURN_IF_ERROR(backend_.Update([id](storage::SnapshotList& list) {
      if (storage::Snapshot* listed = FindSnapshot(list, id)) listed->set_is_lost(true);
      return absl::OkStatus();
    }));
  }
  return Annotate(
      status,
      "it stays closed until its old contents can be read, or until it is restored or rolled back");
}

void Snapshots::RemoveUnlistedFiles() const {
  // List the files first: an entry is added before its files are.
  const std::vector<storage::SnapshotFiles::Part> parts = store_.snapshot_files().List();
  const SnapshotBackend::ListPtr list = backend_.known();
  for (const storage::SnapshotFiles::Part part : parts) {
    if (list != nullptr && FindSnapshot(*list, part.snapshot) == nullptr)
      store_.snapshot_files().Remove(part);
  }
}

void Snapshots::KeepClean(const std::stop_token& stop) {
  using std::chrono::milliseconds;
  SnapshotBackend::ListPtr settled;  // The list that this daemon's files last matched.
  for (absl::Status last; SleepUnlessStopped(stop, milliseconds(last.ok() ? 250 : 2000));) {
    const SnapshotBackend::ListPtr list = backend_.known();
    if (list == nullptr || is_stopping_) continue;
    absl::Status status;
    for (const storage::Snapshot& each : list->snapshots()) {
      if (IsNamed(each) || (each.owner() != backend_.self() && backend_.IsRunning(each.owner())))
        continue;
      if (!Claim(each.id())) continue;
      status.Update(Annotate(CleanUp(each.id()), "container " + Quote(each.info().container())));
      Release(each.id());
    }
    if (list != settled) {
      RemoveUnlistedFiles();
      status.Update(backend_.FetchMissingFiles());
      if (status.ok()) settled = list;
    }
    if (!status.ok() && status.code() != last.code() && !is_stopping_)
      LogError("cannot put its snapshots in order, and keeps trying: %s", status.message());
    last = status;
  }
}

}  // namespace tensoryard
