#include "resources/durability/recovery.h"

#include <chrono>
#include <map>
#include <utility>

#include "absl/container/flat_hash_set.h"
#include "absl/strings/str_cat.h"
#include "base/log.h"
#include "base/text.h"
#include "resources/durability/rebuilder.h"
#include "storage/journal_mark.h"

namespace tensoryard {
namespace {

using Set = storage::Database::Set;

class Recovery final : public Rebuilder {
 public:
  Recovery(const storage::DataFolder& folder, storage::Database& database,
           const storage::JournalFiles& journal, ResourceManager& manager, bool keeps_commits)
      : Rebuilder({.budget = &manager.budget(), .overdraw = true}),
        folder_(folder),
        database_(database),
        journal_(journal),
        manager_(manager),
        keeps_commits_(keeps_commits),
        total_bytes_(folder.UsedBytes()) {}

  absl::StatusOr<Recovered> Run() {
    LogInfo("recovering %s from %s", FormatBytes(total_bytes_), Printable(folder_.path()));
    if (const absl::Status status = database_.OpenToRead(); !status.ok()) {
      if (!absl::IsDataLoss(status)) return status;
      return folder_.Damaged(absl::StrCat("RocksDB cannot open ",
                                          Printable(folder_.database_path()),
                                          " by its CURRENT and MANIFEST: ", status.message()));
    }
    TY_ASSIGN_OR_RETURN(const auto dumps, database_.Dumps());
    if (!dumps.empty()) {
      result_.checkpoint.root = dumps.rbegin()->first;
      TY_RETURN_IF_ERROR(LoadDump(result_.checkpoint.root));
    }
    TY_RETURN_IF_ERROR(ReplayJournal());
    TY_ASSIGN_OR_RETURN(result_.synced,
                        CheckJournalEnd(folder_, database_, journal_, result_.last));
    if (result_.last < checkpoint_end_) {
      return WithPlace(absl::DataLossError("the checkpoint needs it, but it is missing"),
                       Set::kJournal, result_.last + 1);
    }
    result_.synced = std::max(result_.synced, checkpoint_end_);
    TY_RETURN_IF_ERROR(Install());
    return std::move(result_);
  }

 private:
  absl::Status WithPlace(const absl::Status& status, Set set, uint64_t number) const {
    // Lack of memory, or a record that needs a newer daemon, does not mean that a file is damaged.
    if (status.ok() || absl::IsResourceExhausted(status)) return status;
    const std::string place = absl::StrCat(
        set == Set::kJournal ? "journal record " : "dump ", number, " in ",
        set == Set::kJournal ? journal_.FileOf(number) : database_.FileOf(set, number));
    if (absl::IsFailedPrecondition(status)) return Annotate(status, place);
    return folder_.Damaged(absl::StrCat(place, ": ", status.message()));
  }

  absl::StatusOr<Record> ReadRecord(storage::ByteSource& source) {
    TY_ASSIGN_OR_RETURN(Record record, Record::Read(source, allocator_));
    read_bytes_ += record.bytes;
    if (Now() >= next_report_) {
      next_report_ = Now() + std::chrono::seconds(1);
      LogInfo("recovering: %s of about %s read", FormatBytes(read_bytes_),
              FormatBytes(total_bytes_));
    }
    return record;
  }

  absl::Status LoadDump(uint64_t id) {
    const bool is_root = id == result_.checkpoint.root;
    const auto source = database_.Read(Set::kDumps, id);
    for (bool has_ended = false;;) {
      TY_ASSIGN_OR_RETURN(const bool at_end, WithPlaceOr(source->AtEnd(), id));
      if (at_end && (has_ended || !is_root)) return absl::OkStatus();
      TY_ASSIGN_OR_RETURN(Record record, WithPlaceOr(ReadRecord(*source), id));
      TY_RETURN_IF_ERROR(WithPlace(PlayWhole(record, 0), Set::kDumps, id));
      if (!is_root) continue;
      if (record.header.has_start()) Begin(record.header.start());
      has_ended = record.header.end();
      if (has_ended) checkpoint_end_ = record.header.position();
      if (has_ended) result_.stream = PositionIn(record.header);
      for (const storage::Binding& binding : record.header.bindings()) {
        if (binding.dump() == 0) continue;
        TY_RETURN_IF_ERROR(LoadDump(binding.dump()));
        const Resource& resource = *generations_.at(binding.generation()).resource;
        result_.checkpoint.dumps[binding.generation()] = {binding.dump(),
                                                          resource.CurrentVersion()};
      }
    }
  }

  template <typename T>
  absl::StatusOr<T> WithPlaceOr(absl::StatusOr<T> result, uint64_t dump) const {
    TY_RETURN_IF_ERROR(WithPlace(result.status(), Set::kDumps, dump));
    return result;
  }

  void Begin(const storage::Start& start) {
    result_.last = result_.checkpoint.position = start.position();
    spools_.insert(start.spools().begin(), start.spools().end());
  }

  // The records at one position of the journal: none for a write that failed, and several only in
  // a cluster. NOT_FOUND unless all are there.
  absl::StatusOr<std::vector<Record>> ReadEntry(storage::JournalFiles::Reader& reader) {
    const auto source = reader.Next();
    for (std::vector<Record> records;;) {
      TY_ASSIGN_OR_RETURN(const bool at_end, source->AtEnd());
      if (at_end) return records;
      TY_ASSIGN_OR_RETURN(records.emplace_back(), ReadRecord(*source));
    }
  }

  absl::Status ReplayJournal() {
    for (storage::JournalFiles::Reader reader(journal_, result_.last + 1);; ++result_.last) {
      const uint64_t position = result_.last + 1;
      absl::StatusOr<std::vector<Record>> records = ReadEntry(reader);
      if (absl::IsNotFound(records.status())) return absl::OkStatus();
      TY_RETURN_IF_ERROR(WithPlace(records.status(), Set::kJournal, position));
      if (!records->empty()) NoteStreamPosition(records->back().header);
      for (Record& record : *records) {
        result_.journal_bytes += record.bytes;
        const uint64_t spool = record.header.spool();
        if (spool != 0 && !spools_.contains(spool)) continue;
        TY_RETURN_IF_ERROR(WithPlace(PlayWhole(record, position), Set::kJournal, position));
      }
    }
  }

  StreamPosition PositionIn(const storage::Record& record) const {
    return FromProto(record.stream(), manager_.catalog().default_durability());
  }

  void NoteStreamPosition(const storage::Record& last_of_entry) {
    // A checkpoint stores the position at its end, but replay starts from its beginning. So ignore
    // older positions.
    if (last_of_entry.has_stream() && last_of_entry.stream().sequence() >= result_.stream.sequence)
      result_.stream = PositionIn(last_of_entry);
  }

  absl::Status PlayWhole(Record& record, uint64_t position) {
    const storage::Record& header = record.header;
    if (header.has_settings()) {
      TY_ASSIGN_OR_RETURN(settings_[header.container()].durability,
                          FromProto(header.settings().durability()));
      promoted_spools_.insert(header.settings().promoted_spool());
    }
    if (header.settings().clear()) {
      absl::erase_if(generations_, [&](const auto& item) {
        return item.second.resource->container_name() == header.container();
      });
    }
    TY_RETURN_IF_ERROR(AddReceipts(header, allocator_, manager_.ledger()));
    return Play(record, position);
  }

  absl::StatusOr<std::shared_ptr<Resource>> Create(const Handle& handle,
                                                   const storage::Binding& binding,
                                                   const Encoded& spec) override {
    result_.checkpoint.dumps.erase(binding.generation());
    TY_ASSIGN_OR_RETURN(
        std::shared_ptr<Resource> resource,
        Resource::FromSpec(handle, binding.generation(), spec, allocator_.For(handle.container)));
    if (!binding.has_disk_rows()) return resource;
    const storage::DiskRows& saved = binding.disk_rows();
    result_.checkpoint.tier_folders.insert(saved.folder());
    TY_RETURN_IF_ERROR(
        resource->OpenDiskRows({saved.folder(), saved.spill_count(), saved.service_nanos()}));
    return resource;
  }

  absl::Status Apply(const std::shared_ptr<Resource>& resource, Encoded effect,
                     uint64_t position) override {
    TY_ASSIGN_OR_RETURN(const int64_t repeated_bytes, Replay(*resource, effect, position));
    result_.repeated_bytes += repeated_bytes;
    return absl::OkStatus();
  }

  absl::Status Install() {
    absl::erase_if(generations_, [&](const auto& item) {
      const bool stays =
          item.second.incarnation != 0 || (keeps_commits_ && item.second.draft.scope != 0);
      return !stays || !promoted_spools_.contains(item.second.spool);
    });
    if (const absl::Status status = CheckNames(); !status.ok()) {
      return folder_.Damaged(status.message());
    }
    Catalog::Update everything;
    for (const auto& [id, generation] : generations_) {
      KeepJournaled(generation.resource->container_name());
      TY_ASSIGN_OR_RETURN(everything.added.emplace_back(), EntryOf(generation, 0));
    }
    result_.resource_count = std::ssize(generations_);
    // Data without a position, as in format 1, must still rank above an empty folder.
    if (result_.stream.term == 0 && !generations_.empty()) result_.stream.last_write = 1;
    TY_RETURN_IF_ERROR(Commit(everything));
    for (const auto& [container, settings] : settings_) {
      Catalog::Update update;
      update.settings = {container, settings};
      TY_RETURN_IF_ERROR(Commit(update));
    }
    return absl::OkStatus();
  }

  // Keeps a container with stored data journaled if the default is now `memory`, so that changing a
  // flag never discards data.
  void KeepJournaled(const std::string& container) {
    if (manager_.catalog().default_durability() != Durability::kMemory) return;
    ContainerSettings& settings = settings_[container];
    if (settings.durability || std::exchange(settings.kept_journaled, true)) return;
    LogWarning(
        "container \"%1$s\" holds stored data, so it stays journaled; `tensoryard durability %1$s "
        "memory` changes that",
        container);
  }

  absl::Status Commit(Catalog::Update& update) {
    const auto planner = [&](Catalog::Update& planned, WritePlan&) {
      planned.added = std::move(update.added);
      planned.settings = std::move(update.settings);
      return absl::OkStatus();
    };
    return manager_.UpdateCatalogAndWait(0, planner);
  }

  const storage::DataFolder& folder_;
  storage::Database& database_;
  const storage::JournalFiles& journal_;
  ResourceManager& manager_;
  const bool keeps_commits_;
  const int64_t total_bytes_;
  int64_t read_bytes_ = 0;
  Instant next_report_ = Now() + std::chrono::seconds(1);

  Recovered result_;
  uint64_t checkpoint_end_ = 0;  // The dumps are consistent only from this position on.
  absl::flat_hash_set<uint64_t> spools_;
  absl::flat_hash_set<uint64_t> promoted_spools_ = {0};
  std::map<std::string, ContainerSettings> settings_;
};

}  // namespace

absl::StatusOr<Recovered> Recover(const storage::DataFolder& folder, storage::Database& database,
                                  const storage::JournalFiles& journal, ResourceManager& manager,
                                  bool keeps_commits) {
  return Recovery(folder, database, journal, manager, keeps_commits).Run();
}

}  // namespace tensoryard
