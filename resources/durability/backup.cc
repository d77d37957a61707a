#include "resources/durability/backup.h"

#include <utility>

#include "absl/container/flat_hash_set.h"
#include "base/text.h"
#include "resources/durability/record.h"
#include "resources/durability/snapshot_writer.h"
#include "storage/backup_file.h"

namespace tensoryard {
namespace {

class Backup {
 public:
  Backup(const StoreContext& context, const std::string& container, const HashSlotSet& hash_slots,
         storage::ByteSink& sink)
      : context_(context),
        budget_(context.manager.budget()),
        container_(container),
        failures_(context.journal.state().failures),
        follower_(context.log, container, DurableLog::Tail::Purpose::kBackup),
        hash_slots_(hash_slots),
        file_([this, &sink](absl::string_view bytes) {
          TY_RETURN_IF_ERROR(follower_.Renew());
          return sink.Write(bytes);
        }) {}

  absl::StatusOr<int64_t> Run() {
    Committer& committer = context_.manager.committer();
    committer.Drain();
    TY_RETURN_IF_ERROR(WriteSnapshots());
    // The backup shows the state at this position.
    const uint64_t end = context_.journal.state().last;
    committer.Drain();
    follower_.StopSpooling();
    if (context_.journal.state().failures != failures_) {
      return absl::AbortedError("the daemon's disk failed during the backup");
    }
    for (uint64_t position = follower_.start() + 1; position <= end; ++position) {
      const absl::Status copied = CopyRecord(position);
      TY_RETURN_IF_ERROR(follower_.Renew());  // First: an abort would explain a missing record.
      TY_RETURN_IF_ERROR(copied);
    }
    TY_RETURN_IF_ERROR(file_.Close());
    return std::ssize(named_);
  }

 private:
  absl::Status WriteSnapshots() {
    const Catalog& catalog = context_.manager.catalog();
    const SnapshotWriter writer(budget_, [](int64_t) { return absl::OkStatus(); });
    for (const auto& pending :
         SnapshotWriter::PendingResourcesOf(catalog.SharedEntries(container_))) {
      std::optional<Entry> entry = pending.Lock();
      if (!entry) continue;
      if (!entry->destination && hash_slots_[HashSlotOfName(entry->handle)])
        named_.insert(entry->resource->generation());
      const Resource::Snapshot snapshot = entry->resource->StartSnapshot();
      TY_RETURN_IF_ERROR(writer.WriteBinding(*entry, snapshot.start.position, 0, 0, file_));
      TY_RETURN_IF_ERROR(writer.WritePages(std::move(entry), snapshot.next_page, file_));
    }
    return absl::OkStatus();
  }

  absl::Status CopyRecord(uint64_t position) {
    const auto source = context_.database.Read(storage::Database::Set::kJournal, position);
    // Not charged to the budget: the reservation for a hostile header would starve requests while a
    // large receipt is read.
    TY_ASSIGN_OR_RETURN(Record record, Record::ReadHeader(*source, {}));
    storage::Record& header = record.header;
    if (header.container() != container_ || header.has_settings()) return absl::OkStatus();
    for (const uint64_t generation : header.dropped()) named_.erase(generation);
    for (const storage::Binding& binding : header.bindings()) {
      if (binding.incarnation() != 0) named_.insert(binding.generation());
    }
    header.set_position(position);
    header.clear_container();
    header.clear_spool();
    header.clear_receipts();
    return record.Forward(*source, file_);
  }

  const StoreContext context_;
  MemoryBudget& budget_;
  const std::string container_;
  const int64_t failures_;
  DurableLog::Tail follower_;
  const HashSlotSet hash_slots_;
  storage::FunctionSink file_;
  absl::flat_hash_set<uint64_t> named_;  // The generations that are not drafts.
};

}  // namespace

absl::StatusOr<int64_t> WriteBackupPart(const StoreContext& context, const std::string& container,
                                        const HashSlotSet& hash_slots, storage::ByteSink& sink) {
  return Backup(context, container, hash_slots, sink).Run();
}

absl::StatusOr<BackupInfo> WriteBackup(const ContainerInfo& container, MemoryBudget& budget,
                                       absl::Span<const PartWriter> context,
                                       std::function<absl::Status(std::string)> emit) {
  if (container.resource_count == 0 && !container.has_own_durability)
    return Error(absl::StatusCode::kNotFound, "container %s does not exist", Quote(container.name));
  storage::BackupWriter file(std::move(emit));
  BackupInfo info = {container.name};
  const absl::Status status = [&] {
    RecordBuilder first(budget, container.name);
    first.header().mutable_start();
    first.header().mutable_settings()->set_durability(
        ToProto(container.has_own_durability ? std::optional(container.durability) : std::nullopt));
    TY_RETURN_IF_ERROR(first.WriteTo(file));
    for (const PartWriter& write : context) {
      RecordBuilder opening(budget);
      opening.header().set_part(true);
      if (context.size() > 1) TY_RETURN_IF_ERROR(opening.WriteTo(file));
      TY_ASSIGN_OR_RETURN(const int64_t count, write(file));
      info.resource_count += count;
    }
    RecordBuilder last(budget);
    last.header().set_end(true);
    TY_RETURN_IF_ERROR(last.WriteTo(file));
    return file.Close();
  }();
  TY_RETURN_IF_ERROR(Annotate(status, "container " + Quote(container.name)));
  info.file_bytes = file.file_bytes();
  return info;
}

}  // namespace tensoryard
