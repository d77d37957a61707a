#include "resources/durability/store.h"

#include <algorithm>
#include <chrono>
#include <utility>

#include "base/log.h"
#include "base/text.h"
#include "resources/durability/backup.h"
#include "resources/durability/checkpointer.h"
#include "resources/durability/durable_log.h"
#include "resources/durability/effect_stream.h"
#include "resources/durability/recovery.h"
#include "resources/names.h"
#include "storage/snapshot_files.h"

namespace tensoryard {
namespace {

constexpr size_t kMaxConfiguredContainers = 100'000;

}  // namespace

struct Store::Impl {
  Impl(const Options& options, MemoryBudget& budget, std::unique_ptr<storage::DataFolder> opened,
       int64_t disk_capacity)
      : checkpoint_threshold(std::min(options.checkpoint_threshold, disk_capacity / 8)),
        folder(std::move(opened)),
        database(folder->database_path()),
        room(*folder, disk_capacity),
        tier(*folder, room, budget),
        log(budget),
        stream(options.stream_bytes > 0
                   ? std::make_unique<EffectStream>(budget, log, options.stream_bytes)
                   : nullptr),
        manager(budget, options.thread_count, stream ? static_cast<EffectLog*>(stream.get()) : &log,
                options.durability) {
    manager.SetUpkeep(stream == nullptr);
  }

  StoreContext running() { return {manager, log, database, journal_files, *journal, room, tier}; }

  // Tiered tables spill during recovery too.
  absl::Status SyncJournal() {
    const ReaderLock lock(journal_start_mu);
    return journal != nullptr ? journal->Sync() : journal_files.SyncEverySegment();
  }

  // With `only_if_empty`, returns false and changes nothing if the container has any resource.
  absl::StatusOr<bool> ChangeSettings(const Catalog::SettingsChange& change, bool only_if_empty) {
    bool changed = false;
    const auto planner = [&](Catalog::Update& update, WritePlan&) {
      changed = !only_if_empty || manager.catalog().SharedEntries(change.container).empty();
      if (changed) update.settings = change;
      return absl::OkStatus();
    };
    TY_RETURN_IF_ERROR(manager.UpdateCatalogAndWait(0, planner));
    return changed;
  }

  const int64_t checkpoint_threshold;
  const std::unique_ptr<storage::DataFolder> folder;
  storage::Database database;
  storage::JournalFiles journal_files{*folder, database};
  storage::DiskRoom room;
  storage::DiskTier tier;
  const storage::SnapshotFiles snapshot_files{*folder, room};
  DurableLog log;
  const std::unique_ptr<EffectStream> stream;
  ResourceManager manager;
  SharedMutex journal_start_mu;
  std::unique_ptr<storage::Journal> journal;
  std::unique_ptr<Checkpointer> checkpointer;
  Mutex settings_mu;  // Held throughout a change of settings.
};

Store::Store(std::unique_ptr<Impl> impl) : impl_(std::move(impl)) {}

absl::StatusOr<std::unique_ptr<Store>> Store::Open(const Options& options, MemoryBudget& budget) {
  TY_ASSIGN_OR_RETURN(auto folder, storage::DataFolder::Open(options.data_dir, /*create=*/true));
  TY_ASSIGN_OR_RETURN(const storage::DataFolder::Space space, folder->space());
  return std::unique_ptr<Store>(
      new Store(std::make_unique<Impl>(options, budget, std::move(folder), space.capacity)));
}

absl::StatusOr<int64_t> Store::Verify(const std::string& data_dir) {
  TY_ASSIGN_OR_RETURN(const auto folder, storage::DataFolder::Open(data_dir, /*create=*/false));
  storage::Database database(folder->database_path());
  const storage::JournalFiles journal_files(*folder, database);
  MemoryBudget budget(INT64_MAX);
  const storage::DiskRoom room(*folder, /*capacity=*/0);
  const storage::DiskTier tier(*folder, room, budget, /*is_read_only=*/true);
  ResourceManager manager(budget, 1, nullptr, Durability::kJournal);
  TY_ASSIGN_OR_RETURN(const Recovered recovered,
                      tensoryard::Recover(*folder, database, journal_files, manager));
  if (const absl::Status status = database.VerifyChecksums(); !status.ok()) {
    return folder->Damaged(status.message());
  }
  TY_RETURN_IF_ERROR(storage::SnapshotFiles(*folder, room).Verify());
  return recovered.resource_count;
}

Store::~Store() {
  // Upkeep is the one source of writes that does not end with the clients' calls.
  impl_->manager.timer().Stop();
  impl_->tier.Stop();
  impl_->log.Stop();
  impl_->manager.committer().Drain();
}

absl::Status Store::Recover() {
  Impl& impl = *impl_;
  const auto start = std::chrono::steady_clock::now();
  impl.manager.timer().SetPaused(true);  // No upkeep until its writes can be logged.
  impl.tier.OnSyncJournal([&impl] { return impl.SyncJournal(); });
  TY_ASSIGN_OR_RETURN(
      Recovered recovered,
      tensoryard::Recover(*impl.folder, impl.database, impl.journal_files, impl.manager,
                          /*keeps_commits=*/impl.stream != nullptr));
  // A daemon that stopped at its limit must start again, and may come back a little larger.
  if (const MemoryBudget& budget = impl.manager.budget(); budget.IsFarOverdrawn()) {
    return Error(absl::StatusCode::kResourceExhausted,
                 "the resources in %s take %s, over the memory limit of %s; raise --memory-limit",
                 Printable(path()), FormatBytes(budget.used()), FormatBytes(budget.limit()));
  }
  {
    const WriterLock lock(impl.journal_start_mu);
    TY_ASSIGN_OR_RETURN(impl.journal,
                        storage::Journal::Start(*impl.folder, impl.database, impl.journal_files,
                                                impl.room, recovered.last, recovered.synced));
  }
  impl.snapshot_files.RemoveUnfinished();
  impl.log.Start(impl.manager.catalog(), *impl.journal);
  if (impl.stream != nullptr) impl.stream->Start(impl.manager.catalog(), recovered.stream);

  impl.manager.timer().SetPaused(false);
  const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - start;
  LogInfo("recovered %d resource%s in %.2f s", recovered.resource_count,
          recovered.resource_count == 1 ? "" : "s", elapsed.count());
  impl.checkpointer = std::make_unique<Checkpointer>(
      impl.running(), std::move(recovered), impl.checkpoint_threshold,
      [stream = impl.stream.get()] { return stream ? stream->position() : StreamPosition(); });
  return absl::OkStatus();
}

const std::string& Store::path() const { return impl_->folder->path(); }

ResourceManager& Store::manager() { return impl_->manager; }

const storage::SnapshotFiles& Store::snapshot_files() const { return impl_->snapshot_files; }

EffectStream* Store::stream() { return impl_->stream.get(); }

StoreContext Store::context() { return impl_->running(); }

Store::Health Store::health() const {
  const storage::Journal::State journal = impl_->journal->state();
  return {impl_->folder->UsedBytes() + impl_->snapshot_files.UsedBytes(),
          journal.refusal.ok() ? impl_->room.Check(0, /*frees_space=*/false) : journal.refusal,
          journal.syncs,
          impl_->checkpointer->count(),
          journal.bytes,
          journal.failures};
}

absl::Status Store::CheckDisk() const { return impl_->journal->CheckWritable(); }

absl::Status Store::Checkpoint() {
  return Annotate(impl_->checkpointer->TakeNow(), "cannot take a checkpoint");
}

void Store::StopCheckpoints() {
  if (impl_->checkpointer != nullptr) impl_->checkpointer->Stop();
}

absl::Status Store::SetDurability(const std::string& container,
                                  std::optional<Durability> durability) {
  TY_RETURN_IF_ERROR(CheckContainerName(container));
  const MutexLock lock(impl_->settings_mu);
  const Catalog& catalog = manager().catalog();
  const ContainerSettings old = catalog.SettingsOf(container);
  if (old.durability == durability && !old.kept_journaled) return absl::OkStatus();
  if (!old.durability && durability && catalog.settings_count() >= kMaxConfiguredContainers) {
    return Error(absl::StatusCode::kResourceExhausted,
                 "container %s: at most %d containers can have settings of their own",
                 Quote(container), kMaxConfiguredContainers);
  }
  const bool from_memory = catalog.DurabilityOf(container) == Durability::kMemory;
  const bool to_memory = durability.value_or(catalog.default_durability()) == Durability::kMemory;
  Catalog::SettingsChange change = {container, {durability}, from_memory || to_memory};
  TY_ASSIGN_OR_RETURN(const bool changed,
                      impl_->ChangeSettings(change, /*only_if_empty=*/from_memory && !to_memory));
  if (changed) return absl::OkStatus();

  const DurableLog::Tail tail(impl_->log, container, DurableLog::Tail::Purpose::kRaise);
  TY_RETURN_IF_ERROR(Annotate(Checkpoint(), "container " + Quote(container)));
  change.clears_log = false;
  change.promoted_spool = tail.spool();
  absl::Status status = impl_->ChangeSettings(change, /*only_if_empty=*/false).status();
  // Checkpoints stop listing the spool when the Tail ends, so no spooled write may be in flight
  // then.
  manager().committer().Drain();
  return status.ok() ? impl_->journal->Sync() : status;
}

absl::StatusOr<BackupInfo> Store::Backup(const std::string& container,
                                         std::function<absl::Status(std::string)> emit) {
  TY_RETURN_IF_ERROR(CheckContainerName(container));
  const auto all = [&](storage::ByteSink& sink) {
    return ContainerDump(context(), container).WriteAll(sink);
  };
  return WriteBackup(manager().DescribeContainer(container), manager().budget(), all,
                     std::move(emit));
}

absl::StatusOr<BackupInfo> Store::Restore(const RestoreOptions& options,
                                          storage::ByteSource& file) {
  // Raise the durability before the swap, so that the swap is stored at the new level.
  const auto raise = [this](const Restored& restored) {
    const std::string& name = restored.info.container;
    const bool adopts = Adopts(manager().DescribeContainer(name), restored.durability);
    return adopts ? SetDurability(name, restored.durability) : absl::OkStatus();
  };
  TY_ASSIGN_OR_RETURN(Restored restored, RestoreBackup(manager(), options, file, raise));
  return std::move(restored.info);
}

}  // namespace tensoryard
