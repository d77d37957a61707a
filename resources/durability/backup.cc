#include "resources/durability/backup.h"

#include <utility>

#include "base/text.h"
#include "resources/durability/dump_writer.h"
#include "resources/durability/record.h"
#include "storage/backup_file.h"

namespace tensoryard {

ContainerDump::ContainerDump(const StoreContext& context, const std::string& container,
                             bool is_undo)
    : context_(context),
      container_(container),
      is_undo_(is_undo),
      failures_(context.journal.state().failures),
      tail_(context.log, container, DurableLog::Tail::Purpose::kBackup) {}

absl::Status ContainerDump::CheckOpen() const {
  return is_undo_ ? absl::OkStatus() : context_.manager.catalog().CheckOpen(container_);
}

absl::Status ContainerDump::WriteTo(storage::ByteSink& sink,
                                    absl::FunctionRef<absl::Status(storage::ByteSink&)> write) {
  storage::FunctionSink watched([&](absl::string_view bytes) {
    TY_RETURN_IF_ERROR(KeepAlive());
    return sink.Write(bytes);
  });
  TY_RETURN_IF_ERROR(write(watched));
  return watched.Close();
}

absl::Status ContainerDump::WriteResources(const HashSlotSet& hash_slots, storage::ByteSink& sink) {
  TY_RETURN_IF_ERROR(CheckOpen());
  context_.manager.committer().Drain();
  const DumpWriter writer(context_.manager.budget(), [](int64_t) { return absl::OkStatus(); });
  const auto resources =
      DumpWriter::PendingResourcesOf(context_.manager.catalog().SharedEntries(container_));
  return WriteTo(sink, [&](storage::ByteSink& watched) {
    for (const DumpWriter::PendingResource& pending : resources) {
      std::optional<Entry> entry = pending.Lock();
      if (!entry) continue;
      if (!entry->destination && hash_slots[HashSlotOfName(entry->handle)])
        named_.insert(entry->resource->generation());
      const Resource::Dump dump = entry->resource->StartDump();
      TY_RETURN_IF_ERROR(writer.WriteBinding(*entry, dump.start.position, 0, 0, watched));
      TY_RETURN_IF_ERROR(writer.WritePages(std::move(entry), dump.next_page, watched));
    }
    return absl::OkStatus();
  });
}

absl::Status ContainerDump::Cut() {
  // Check on both sides, since a restore in place may begin or end in between.
  TY_RETURN_IF_ERROR(CheckOpen());
  end_ = context_.journal.state().last;
  return CheckOpen();
}

absl::StatusOr<int64_t> ContainerDump::WriteJournal(storage::ByteSink& sink) {
  context_.manager.committer().Drain();
  tail_.StopSpooling();
  if (context_.journal.state().failures != failures_)
    return absl::AbortedError("the daemon's disk failed during the backup");
  TY_RETURN_IF_ERROR(WriteTo(sink, [this](storage::ByteSink& watched) {
    storage::JournalFiles::Reader reader(context_.journal_files, tail_.start() + 1);
    for (uint64_t position = tail_.start() + 1; position <= end_; ++position) {
      const absl::Status copied = CopyRecord(position, *reader.Next(), watched);
      TY_RETURN_IF_ERROR(KeepAlive());  // First: an abort would explain a missing record.
      TY_RETURN_IF_ERROR(copied);
    }
    return KeepAlive();
  }));
  return std::ssize(named_);
}

absl::StatusOr<int64_t> ContainerDump::WriteAll(storage::ByteSink& sink) {
  TY_RETURN_IF_ERROR(WriteResources(AllHashSlots(), sink));
  TY_RETURN_IF_ERROR(Cut());
  return WriteJournal(sink);
}

absl::Status ContainerDump::CopyRecord(uint64_t position, storage::ByteSource& source,
                                       storage::ByteSink& sink) {
  // Not charged to the budget: the reservation for a hostile header would starve requests while a
  // large receipt is read.
  TY_ASSIGN_OR_RETURN(Record record, Record::ReadHeader(source, {}));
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
  return record.Forward(source, sink);
}

absl::Status WriteBackupStart(const ContainerInfo& container, MemoryBudget& budget,
                              storage::ByteSink& sink) {
  RecordBuilder record(budget, container.name);
  record.header().mutable_start();
  record.header().mutable_settings()->set_durability(
      ToProto(container.has_own_durability ? std::optional(container.durability) : std::nullopt));
  return record.WriteTo(sink);
}

absl::Status WritePartStart(uint32_t resumed, MemoryBudget& budget, storage::ByteSink& sink) {
  RecordBuilder record(budget);
  record.header().set_part(true);
  record.header().set_resumed_part(resumed);
  return record.WriteTo(sink);
}

absl::Status WriteBackupEnd(MemoryBudget& budget, storage::ByteSink& sink) {
  RecordBuilder record(budget);
  record.header().set_end(true);
  return record.WriteTo(sink);
}

absl::StatusOr<BackupInfo> WriteBackup(
    const ContainerInfo& container, MemoryBudget& budget,
    absl::FunctionRef<absl::StatusOr<int64_t>(storage::ByteSink&)> write_parts,
    std::function<absl::Status(std::string)> emit) {
  if (container.resource_count == 0 && !container.has_own_durability)
    return Error(absl::StatusCode::kNotFound, "container %s does not exist", Quote(container.name));
  storage::BackupWriter file(std::move(emit));
  BackupInfo info = {container.name};
  const absl::Status status = [&] {
    TY_RETURN_IF_ERROR(WriteBackupStart(container, budget, file));
    TY_ASSIGN_OR_RETURN(info.resource_count, write_parts(file));
    TY_RETURN_IF_ERROR(WriteBackupEnd(budget, file));
    return file.Close();
  }();
  TY_RETURN_IF_ERROR(Annotate(status, "container " + Quote(container.name)));
  info.file_bytes = file.file_bytes();
  return info;
}

}  // namespace tensoryard
