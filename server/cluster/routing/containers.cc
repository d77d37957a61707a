#include "server/cluster/routing/containers.h"

#include "resources/names.h"
#include "storage/backup_file.h"
#include "wire/conversion.h"

namespace tensoryard::cluster {
namespace {

state::Hold HoldFor(state::Hold::Purpose purpose, const std::string& container, uint64_t undo = 0) {
  state::Hold hold;
  hold.set_undo(undo);
  hold.set_purpose(purpose);
  hold.set_container(container);
  return hold;
}

absl::Status Overtaken() {
  return absl::UnavailableError(
      "a shard failed over, or the container was changed as a whole, meanwhile");
}

// Returns `result` if etcd still has the hold. Otherwise returns UNAVAILABLE, so that the client
// retries.
template <typename Result>
Result UnlessOvertaken(const Context& context, const CommitCoordinator::Hold& hold, Result result) {
  TY_ASSIGN_OR_RETURN(const ViewPtr view, context.directory.Refresh());
  if (view->FindHold(hold.id()) == nullptr) return Overtaken();
  return result;
}

// Reads a task's replies to their end, and gives the last one's count.
absl::StatusOr<int64_t> ReadReplies(PeerStream& stream) {
  int64_t count = 0;
  for (peer::TaskReply reply;;) {
    TY_ASSIGN_OR_RETURN(const bool came, stream.Receive(reply));
    if (!came) return count;
    count = reply.resource_count();
  }
}

}  // namespace

absl::StatusOr<int64_t> Containers::Reset(const std::string& container,
                                          const CommitCoordinator::Request& request) {
  TY_RETURN_IF_ERROR(CheckContainerName(container));
  TY_ASSIGN_OR_RETURN(const ViewPtr view, context_.shards.AwaitLatestView());
  if (!view->is_assigned()) return 0;
  absl::StatusOr<Outputs> outputs = Overtaken();
  for (const Instant end = Now() + kLongestOutage;
       absl::IsUnavailable(outputs.status()) && Now() < end;) {
    TY_RETURN_IF_ERROR(context_.shards.CheckRunning());
    TY_ASSIGN_OR_RETURN(const CommitCoordinator::HoldPtr hold,
                        coordinator_.Take(HoldFor(state::Hold::SWAP, container)));
    outputs = coordinator_.Commit(
        *hold, request, [](int64_t replaced) { return Outputs{Tensor::Scalar(replaced)}; });
  }
  TY_RETURN_IF_ERROR(outputs.status());
  return ResourceManager::DeletedCount({request.id, 1, {{0, *outputs}}});
}

absl::Status Containers::SetDurability(const std::string& container,
                                       std::optional<Durability> durability) {
  TY_ASSIGN_OR_RETURN(const CommitCoordinator::HoldPtr hold,
                      coordinator_.Take(HoldFor(state::Hold::SETTINGS, container)));
  peer::Task task = hold->task();
  task.set_durability(ToProto(durability));
  return UnlessOvertaken(context_, *hold, coordinator_.RunTask("Configure", AllHashSlots(), task));
}

absl::StatusOr<std::unique_ptr<PeerStream>> Containers::StartTask(
    const CommitCoordinator::Hold& hold, const View::Owner& owner, const std::string& method,
    const peer::Task& task) {
  TY_ASSIGN_OR_RETURN(
      auto stream,
      context_.shards.OpenStream(*owner.primary, method, kLongestOutage, [this, id = hold.id()] {
        return context_.directory.view()->FindHold(id) != nullptr ? absl::OkStatus() : Overtaken();
      }));
  TY_RETURN_IF_ERROR(stream->Send(task));
  return stream;
}

absl::Status Containers::CheckNoPartIsLost(const std::string& container, size_t shard_count) {
  constexpr size_t kPage = 1000;
  for (Handle after;;) {
    TY_ASSIGN_OR_RETURN(const std::vector<ResourceInfo> page,
                        surveys_.ListResources(*Access::Unrestricted(), container, after, kPage));
    for (const ResourceInfo& info : page) {
      const auto shards = info.state.find("shards");
      if (shards == info.state.end() || std::get<StringList>(shards->second).size() == shard_count)
        continue;
      return Error(absl::StatusCode::kFailedPrecondition,
                   "a shard has lost its part of %s; restore the table, delete it, or create it "
                   "again to go on without those rows",
                   info.handle.ToString());
    }
    if (page.size() < kPage) return absl::OkStatus();
    after = page.back().handle;
  }
}

absl::StatusOr<ClusterDump> Containers::StartDump(const CommitCoordinator::Hold& hold,
                                                  uint64_t snapshot) {
  std::vector<std::unique_ptr<PeerStream>> shards;
  for (const View::Owner& owner : hold.view().owners) {
    peer::Task task = hold.task();
    if (snapshot != 0) {
      task.mutable_part()->set_snapshot(snapshot);
      task.mutable_part()->set_part(shards.size());
    }
    TY_ASSIGN_OR_RETURN(shards.emplace_back(), StartTask(hold, owner, "Dump", task));
  }
  return ClusterDump(std::move(shards));
}

absl::StatusOr<BackupInfo> Containers::Backup(const std::string& container,
                                              std::function<absl::Status(std::string)> emit) {
  TY_RETURN_IF_ERROR(CheckContainerName(container));
  TY_ASSIGN_OR_RETURN(const ContainerInfo info, surveys_.DescribeContainer(container));
  const auto write_parts = [&](storage::ByteSink& sink) -> absl::StatusOr<int64_t> {
    TY_ASSIGN_OR_RETURN(const CommitCoordinator::HoldPtr hold,
                        coordinator_.Take(HoldFor(state::Hold::BACKUP, container)));
    const auto write = [&]() -> absl::StatusOr<int64_t> {
      TY_RETURN_IF_ERROR(CheckNoPartIsLost(container, hold->view().owners.size()));
      TY_ASSIGN_OR_RETURN(ClusterDump dump, StartDump(*hold, 0));
      return dump.WriteTo(sink, context_.manager.budget());
    };
    return UnlessOvertaken(context_, *hold, write());
  };
  return WriteBackup(info, context_.manager.budget(), write_parts, std::move(emit));
}

absl::Status Containers::WriteSnapshot(storage::Snapshot& snapshot,
                                       const std::function<absl::Status()>& check_wanted) {
  const std::string& container = snapshot.info().container();
  TY_ASSIGN_OR_RETURN(const CommitCoordinator::HoldPtr hold,
                      coordinator_.Take(HoldFor(state::Hold::BACKUP, container,
                                                snapshot.is_undo() ? snapshot.id() : 0)));
  const auto write = [&] {
    // A restore is the cure for a lost part, so its undo snapshot must do without.
    if (!snapshot.is_undo())
      TY_RETURN_IF_ERROR(CheckNoPartIsLost(container, hold->view().owners.size()));
    TY_ASSIGN_OR_RETURN(ClusterDump dump, StartDump(*hold, snapshot.id()));
    TY_ASSIGN_OR_RETURN(const peer::TaskReply total, dump.WriteFiles(check_wanted));
    snapshot.mutable_info()->set_resource_count(total.resource_count());
    snapshot.mutable_info()->set_file_bytes(total.file_bytes());
    for (const View::Owner& owner : hold->view().owners) {
      int first = 0;
      while (!owner.hash_slots[first]) ++first;
      snapshot.add_parts(first);
    }
    return CopyToStandbys(*hold, snapshot.id());
  };
  return UnlessOvertaken(context_, *hold, write());
}

absl::Status Containers::CopyToStandbys(const CommitCoordinator::Hold& hold, uint64_t snapshot) {
  const ViewPtr view = context_.directory.view();
  peer::SnapshotPart part;
  part.set_snapshot(snapshot);
  part.set_revision(hold.view().revision);
  for (const View::Owner& owner : hold.view().owners) {
    for (const state::Shard::Copy& copy : view->shards.at(owner.shard).in_sync()) {
      const auto member = view->members.find(copy.id());
      if (member == view->members.end() || copy.id() == owner.primary->id()) continue;
      TY_ASSIGN_OR_RETURN(const auto stream,
                          context_.shards.OpenStream(member->second, "FetchSnapshot",
                                                     kLongestOutage, absl::OkStatus));
      TY_RETURN_IF_ERROR(stream->Send(part));
      TY_RETURN_IF_ERROR(
          Annotate(ReadReplies(*stream).status(), "the standby at " + copy.address()));
    }
    part.set_part(part.part() + 1);
  }
  return absl::OkStatus();
}

absl::Status Containers::Empty(const storage::Snapshot& undo) {
  TY_ASSIGN_OR_RETURN(
      const CommitCoordinator::HoldPtr hold,
      coordinator_.Take(HoldFor(state::Hold::BACKUP, undo.info().container(), undo.id())));
  return UnlessOvertaken(context_, *hold,
                         coordinator_.RunTask("Empty", AllHashSlots(), hold->task()));
}

absl::StatusOr<BackupInfo> Containers::Restore(const RestoreOptions& options,
                                               storage::ByteSource& bytes) {
  const Access& access = options.access;
  const std::string& given = options.container;
  const CommitCoordinator::Request request = {options.id, 0, options.check_wanted};
  if (!given.empty()) TY_RETURN_IF_ERROR(access.Check(Right::kAdmin, given));
  storage::BackupReader file(bytes);
  TY_ASSIGN_OR_RETURN(Restored restored, ReadBackupStart(file, given, context_.manager.budget()));
  const std::string container = restored.info.container;
  TY_RETURN_IF_ERROR(access.Check(Right::kAdmin, container));
  TY_ASSIGN_OR_RETURN(const CommitCoordinator::HoldPtr hold,
                      coordinator_.Take(HoldFor(state::Hold::SWAP, container, options.undo)));

  const auto fill = [&]() -> absl::Status {
    peer::Task task = hold->task();
    SetFolders(access.folders(), task);
    task.set_is_undoing(options.is_undoing);
    std::vector<std::unique_ptr<PeerStream>> streams;
    for (const View::Owner& owner : hold->view().owners) {
      TY_ASSIGN_OR_RETURN(streams.emplace_back(), StartTask(*hold, owner, "Restore", task));
    }
    peer::TaskReply part;
    storage::FunctionSink to_all([&](absl::string_view records) {
      TY_RETURN_IF_ERROR(options.check_wanted());
      part.set_data(records.data(), records.size());
      for (const auto& stream : streams) TY_RETURN_IF_ERROR(stream->Send(part));
      return absl::OkStatus();
    });
    TY_RETURN_IF_ERROR(file.CopyTo(to_all));
    TY_RETURN_IF_ERROR(to_all.Close());
    for (const auto& stream : streams)
      TY_RETURN_IF_ERROR(stream->Send(peer::TaskReply(), /*is_last=*/true));
    for (const auto& stream : streams) {
      TY_ASSIGN_OR_RETURN(const int64_t count, ReadReplies(*stream));
      restored.info.resource_count += count;
    }
    return absl::OkStatus();
  };
  TY_RETURN_IF_ERROR(UnlessOvertaken(context_, *hold, fill()));
  restored.info.file_bytes = file.file_bytes();

  // Set the durability before the swap, so that the swap is as durable as the new level.
  TY_ASSIGN_OR_RETURN(const ContainerInfo before, surveys_.DescribeContainer(container));
  if (Store::Adopts(before, restored.durability))
    TY_RETURN_IF_ERROR(SetDurability(container, restored.durability));
  const auto make_outputs = [&](int64_t) { return ToOutputs(restored); };
  TY_ASSIGN_OR_RETURN(const Outputs outputs, coordinator_.Commit(*hold, request, make_outputs));
  TY_ASSIGN_OR_RETURN(restored, RestoredFrom({request.id, 1, {{0, outputs}}}));
  return restored.info;
}

}  // namespace tensoryard::cluster
