#include "resources/durability/checkpointer.h"

#include <algorithm>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "absl/container/flat_hash_set.h"
#include "base/log.h"
#include "base/text.h"
#include "resources/durability/record.h"

namespace tensoryard {
namespace {

using std::chrono::milliseconds;

// A resource of this size gets a file of its own.
constexpr int64_t kOwnDumpBytes = 1 << 20;
// An allowance for each record beyond its contents. It stands for recovery time more than for disk
// space.
constexpr int64_t kRecordOverheadBytes = 512;

// Filling memory is this many times as fast as replaying stored bytes.
constexpr int64_t kRepeatedBytesPerByte = 16;

}  // namespace

Checkpointer::Checkpointer(StoreContext context, Recovered recovered, int64_t threshold_bytes,
                           std::function<StreamPosition()> stream_position)
    : context_(context),
      threshold_bytes_(threshold_bytes),
      stream_position_(std::move(stream_position)),
      stored_(std::move(recovered.checkpoint)),
      next_id_(stored_.root + 1),
      journal_bytes_(-recovered.journal_bytes - recovered.repeated_bytes / kRepeatedBytesPerByte),
      thread_([this] { Work(); }) {}

Checkpointer::~Checkpointer() {
  Stop();
  thread_.join();
}

void Checkpointer::Stop() {
  const MutexLock lock(sleep_mu_);
  stopping_ = true;
  stopped_.notify_one();
}

void Checkpointer::Work() {
  bool was_failing = false;
  for (Instant::duration pause{0};;) {
    {
      const MutexLock lock(sleep_mu_);
      if (stopped_.wait_for(sleep_mu_, pause, [this] { return stopping_.load(); })) return;
    }
    const MutexLock lock(mu_);
    const Instant began = Now();
    const absl::Status status = Tick();
    if (!status.ok() && !was_failing && !stopping_) {
      LogWarning("cannot take a checkpoint, and will keep trying: %s", status.message());
    }
    was_failing = !status.ok();
    // Pause long enough that neither repeated failures nor measuring very many resources can occupy
    // a core.
    pause = status.ok() ? milliseconds(20) + entry_count_ * std::chrono::microseconds(10)
                        : milliseconds(500) + (Now() - began);
  }
}

absl::Status Checkpointer::Tick() {
  const storage::Journal::State journal = context_.journal.state();
  if (journal.needs_checkpoint) return Take();
  const absl::Status reclaimed = Reclaim();
  const int64_t closed_bytes = context_.tier.ClosedBytes();
  const bool has_drops = context_.log.drop_count() != drop_count_ || closed_bytes > 0;
  if (journal.last == stored_.position && !has_drops) return reclaimed;
  if (std::exchange(seen_position_, journal.last) != journal.last) seen_since_ = Now();

  int64_t stored_bytes =
      closed_bytes + JournalBytes(journal) - journal_bytes_ +
      static_cast<int64_t>(journal.last - stored_.position) * kRecordOverheadBytes;
  TY_ASSIGN_OR_RETURN(const auto dumps, context_.database.Dumps());
  for (const auto& [id, bytes] : dumps) stored_bytes += bytes;
  std::vector<EntryPtr> entries = StoredEntries({});
  entry_count_ = std::ssize(entries);
  const Sizes sizes = Measure(std::exchange(entries, {}));
  // Only a checkpoint frees space, so there must always be room for one.
  context_.room.Claim(sizes.to_write);
  TY_ASSIGN_OR_RETURN(const int64_t spare, context_.room.Spare());
  const CheckpointFacts facts = {.garbage_bytes = stored_bytes - sizes.live,
                                 .cost_bytes = sizes.to_write,
                                 .spare_disk_bytes = spare,
                                 .has_closed_folders = closed_bytes > 0,
                                 .has_drops = has_drops,
                                 .is_idle = Now() - seen_since_ > milliseconds(2000),
                                 .since_last = Now() - finished_};
  return IsCheckpointDue(facts, threshold_bytes_) ? Take() : reclaimed;
}

int64_t Checkpointer::JournalBytes(const storage::Journal::State& journal) const {
  return journal.bytes + context_.log.repeated_bytes() / kRepeatedBytesPerByte;
}

std::vector<EntryPtr> Checkpointer::StoredEntries(
    const std::map<std::string, uint64_t>& raising) const {
  const Catalog& catalog = context_.manager.catalog();
  std::vector<EntryPtr> entries = catalog.SharedEntries("");
  std::erase_if(entries, [&](const EntryPtr& entry) {
    const std::string& container = entry->handle.container;
    return catalog.DurabilityOf(container) == Durability::kMemory && !raising.contains(container);
  });
  return entries;
}

const StoredCheckpoint::Dump* Checkpointer::Unchanged(const Resource& resource) const {
  const auto found = stored_.dumps.find(resource.generation());
  const bool is_unchanged = found != stored_.dumps.end() &&
                            found->second.version.count == resource.CurrentVersion().count;
  return is_unchanged ? &found->second : nullptr;
}

Checkpointer::Sizes Checkpointer::Measure(const std::vector<EntryPtr>& entries) const {
  const int64_t listing =
      context_.manager.ledger().bytes() + std::ssize(entries) * kRecordOverheadBytes;
  Sizes sizes = {.live = listing, .to_write = listing};
  for (const EntryPtr& entry : entries) {
    if (entry->resource->is_tiered()) {
      sizes.to_write += entry->resource->UnsavedBytes();
      continue;
    }
    const int64_t bytes = entry->resource->DumpBytes();
    sizes.live += bytes;
    if (Unchanged(*entry->resource) == nullptr) sizes.to_write += bytes;
  }
  return sizes;
}

absl::Status Checkpointer::TakeNow() {
  const MutexLock lock(mu_);
  return Take();
}

absl::Status Checkpointer::Take() {
  const auto& [manager, log, database, journal_files, journal, room, tier] = context_;
  const Instant start_time = Now();
  const std::map<std::string, uint64_t> raising = log.Raising();
  const int64_t drop_count = log.drop_count();
  journal.EndSegment().IgnoreError();  // The journal's state has any error.
  std::unique_lock between_records(log.replay_mutex());
  const storage::Journal::State began = journal.state();
  const int64_t journal_bytes = JournalBytes(began);
  if (!began.needs_checkpoint) TY_RETURN_IF_ERROR(began.refusal);
  manager.committer().Drain();

  std::vector<EntryPtr> entries = StoredEntries(raising);
  between_records.unlock();
  int64_t unwritten = Measure(entries).to_write;
  const auto resources = DumpWriter::PendingResourcesOf(std::exchange(entries, {}));
  // The next Tick claims room again.
  const absl::Cleanup release = [this] { context_.room.Claim(0); };
  int64_t written = 0;
  const auto on_page = [&](int64_t bytes) {
    if (stopping_) return absl::UnavailableError("the daemon is stopping");
    written += bytes;
    unwritten = std::max<int64_t>(unwritten - bytes, 0);
    TY_RETURN_IF_ERROR(
        context_.room.Check(unwritten + context_.room.reserve() / 8, /*frees_space=*/true));
    context_.room.Claim(unwritten);
    return absl::OkStatus();
  };
  TY_RETURN_IF_ERROR(on_page(0));
  LogDebug("checkpoint started");

  // The root has the highest id, which is how recovery finds it.
  StoredCheckpoint next = {.position = began.last, .root = next_id_ + resources.size()};
  const absl::Cleanup skip_ids = [&]() ABSL_NO_THREAD_SAFETY_ANALYSIS { next_id_ = next.root + 1; };
  Files files(1);
  TY_ASSIGN_OR_RETURN(files.front(), database.CreateDump(next.root));
  storage::DumpFile& root = *files.front();
  TY_RETURN_IF_ERROR(WritePreamble(began.last, raising, root));
  const DumpWriter writer(manager.budget(), on_page);
  for (const DumpWriter::PendingResource& pending : resources) {
    const auto spool = raising.find(pending.container());
    TY_RETURN_IF_ERROR(
        WriteResource(writer, pending, spool == raising.end() ? 0 : spool->second, next, files));
  }
  RecordBuilder end(manager.budget());
  end.header().set_end(true);
  *end.header().mutable_stream() =
      ToProto(stream_position_(), context_.manager.catalog().default_durability());
  end.header().set_position(journal.state().last);
  TY_RETURN_IF_ERROR(end.WriteTo(root));
  TY_RETURN_IF_ERROR(root.Close());

  // The pages may hold parts of any write up to now, so the journal must be synced to complete
  // them.
  TY_RETURN_IF_ERROR(journal.Sync());
  if (journal.state().failures != began.failures) {
    return absl::AbortedError("the disk failed during the checkpoint");
  }
  is_in_doubt_ = true;
  TY_RETURN_IF_ERROR(database.Publish(files));
  is_in_doubt_ = false;
  journal.Checkpointed(began);
  stored_ = next;
  trimmed_.reset();
  journal_bytes_ = journal_bytes;
  drop_count_ = drop_count;
  absl::Status reclaimed = Reclaim();
  finished_ = Now();
  ++count_;
  const std::chrono::duration<double> elapsed = finished_ - start_time;
  Log(elapsed.count() < 1 ? LogLevel::kDebug : LogLevel::kInfo,
      "checkpoint finished: %s written in %.2f s", FormatBytes(written), elapsed.count());
  return reclaimed;
}

absl::Status Checkpointer::WritePreamble(uint64_t position,
                                         const std::map<std::string, uint64_t>& raising,
                                         storage::ByteSink& root) const {
  MemoryBudget& budget = context_.manager.budget();
  const RequestLedger::Contents ledger = context_.manager.ledger().contents();
  RecordBuilder first(budget);
  storage::Start& start = *first.header().mutable_start();
  start.set_position(position);
  for (const auto& [container, spool] : raising) start.add_spools(spool);
  NoteForgotten(ledger, start);
  TY_RETURN_IF_ERROR(first.WriteTo(root));
  TY_RETURN_IF_ERROR(WriteSettings(context_.manager.catalog(), budget, root));
  return WriteReceipts(ledger.receipts, budget, root);
}

absl::Status Checkpointer::WriteResource(const DumpWriter& writer,
                                         const DumpWriter::PendingResource& pending, uint64_t spool,
                                         StoredCheckpoint& next, Files& files) {
  std::optional<Entry> entry = pending.Lock();
  if (!entry) return absl::OkStatus();
  const Resource& resource = *entry->resource;
  storage::DumpFile& root = *files.front();
  // If the raise has finished, its promotion may precede this checkpoint, where recovery would not
  // see it. So do not mark the resource as spooled.
  if (context_.manager.catalog().DurabilityOf(pending.container()) != Durability::kMemory)
    spool = 0;
  if (resource.is_tiered()) {
    const Resource::Saving saving = [&] {
      const MutexLock between_records(context_.log.replay_mutex());
      return resource.StartSave();
    }();
    TY_ASSIGN_OR_RETURN(const uint64_t folder, writer.WriteTiered(*entry, saving, spool, root));
    next.tier_folders.insert(folder);
    return absl::OkStatus();
  }
  if (const StoredCheckpoint::Dump* kept = Unchanged(resource)) {
    next.dumps[resource.generation()] = *kept;
    return writer.WriteBinding(*entry, kept->version.position, kept->id, spool, root);
  }
  const uint64_t id = resource.DumpBytes() < kOwnDumpBytes ? 0 : next_id_++;
  const Resource::Dump dump = [&] {
    const MutexLock between_records(context_.log.replay_mutex());
    return resource.StartDump();
  }();
  TY_RETURN_IF_ERROR(writer.WriteBinding(*entry, dump.start.position, id, spool, root));
  if (id != 0) next.dumps[resource.generation()] = {id, dump.start};
  if (id == 0) return writer.WritePages(std::move(entry), dump.next_page, root);
  TY_ASSIGN_OR_RETURN(auto file, context_.database.CreateDump(id));
  TY_RETURN_IF_ERROR(writer.WritePages(std::move(entry), dump.next_page, *file));
  return files.emplace_back(std::move(file))->Close();
}

absl::Status Checkpointer::Reclaim() {
  if (!is_in_doubt_) TY_RETURN_IF_ERROR(context_.tier.Reclaim(stored_.tier_folders));
  // If the disk is short, abort the backups that hold the journal, rather than refuse all writes.
  const bool is_tight = !context_.room.Check(threshold_bytes_, /*frees_space=*/false).ok();
  const uint64_t limit =
      std::min(stored_.position, context_.log.TrimLimit(is_tight ? stored_.position : 0));
  if (is_in_doubt_ || stored_.root == 0 || trimmed_ == limit) return absl::OkStatus();
  absl::flat_hash_set<uint64_t> needed = {stored_.root};
  for (const auto& [generation, dump] : stored_.dumps) needed.insert(dump.id);
  TY_ASSIGN_OR_RETURN(const auto dumps, context_.database.Dumps());
  std::vector<uint64_t> needless;
  for (const auto& [id, bytes] : dumps) {
    if (!needed.contains(id)) needless.push_back(id);
  }
  TY_RETURN_IF_ERROR(context_.database.DeleteDumps(needless));
  TY_RETURN_IF_ERROR(context_.journal_files.Trim(limit));
  trimmed_ = limit;
  return absl::OkStatus();
}

}  // namespace tensoryard
