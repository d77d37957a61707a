#include "resources/replication/replica.h"

#include <future>

#include "base/text.h"
#include "resources/durability/checkpointer.h"
#include "resources/durability/rebuilder.h"
#include "resources/replication/copy.h"

namespace tensoryard {
namespace {

using ItemPtr = EffectStream::ItemPtr;

bool IsPrivateDraft(const Entry& entry) {
  return entry.destination && !IsCommitScope(entry.handle.scope);
}

// Records are journaled exactly as they were sent, and applied as recovery would apply them, so
// each is atomic on this disk too. Until a dump is whole, its resources stay out of the catalog
// and the journal.
class StoreReplica final : public Replica, Rebuilder {
 public:
  explicit StoreReplica(Store& store)
      : Rebuilder({.budget = &store.manager().budget(), .overdraw = true}),
        store_(store),
        stream_(*store.stream()),
        manager_(store.manager()),
        log_(store.context().log) {}

  void KeepAll() {
    DropPrivateDrafts(manager_);
    manager_.feed().Clear();  // The feed does not see the changes that a standby applies.
    for (const EntryPtr& entry : manager_.catalog().SharedEntries("")) {
      const uint64_t generation = entry->resource->generation();
      entries_[generation] = entry;
      generations_[generation] = {.resource = entry->resource,
                                  .incarnation = entry->destination ? 0 : entry->handle.incarnation,
                                  .draft = entry->destination ? entry->handle : Handle()};
    }
    stream_.Follow(stream_.position());
    is_whole_ = is_stored_ = true;
  }

  absl::Status DropAll(StreamPosition start) {
    stream_.Follow({});
    stream_.SetLacksMemory(true);
    RecordBuilder record(manager_.budget());
    auto update = std::make_unique<Catalog::Update>();
    update->removed = manager_.catalog().SharedEntries("");
    for (const EntryPtr& entry : update->removed)
      record.header().add_dropped(entry->resource->generation());
    TY_ASSIGN_OR_RETURN(const std::string bytes, record.ToString());
    {
      const MutexLock lock(log_.replay_mutex());
      TY_RETURN_IF_ERROR(log_.AppendSent({{&record.header(), bytes}}, {}).status());
      manager_.Replay(std::move(update));
    }
    manager_.ledger().Clear();
    manager_.feed().Clear();
    for (const auto& [container, settings] : manager_.catalog().ListSettings())
      TY_RETURN_IF_ERROR(store_.SetDurability(container, std::nullopt));
    // The copy will bring the same generations again. Checkpoint now, so that no later checkpoint
    // reuses an old dump for one of them.
    TY_RETURN_IF_ERROR(store_.Checkpoint());
    stream_.Follow(start);
    return absl::OkStatus();
  }

  void BeginMemoryCopy(StreamPosition start, uint64_t through) override {
    stream_.SetLacksMemory(true);
    auto update = std::make_unique<Catalog::Update>();
    update->removed = MemoryEntries(manager_.catalog());
    for (const EntryPtr& entry : update->removed) {
      entries_.erase(entry->resource->generation());
      generations_.erase(entry->resource->generation());
    }
    manager_.Replay(std::move(update));
    stream_.Follow(start);
    memory_through_ = through;
  }

  absl::Status Load(storage::ByteSource& dump) override {
    while (true) {
      TY_ASSIGN_OR_RETURN(const bool at_end, dump.AtEnd());
      if (at_end) return absl::OkStatus();
      TY_ASSIGN_OR_RETURN(Record record, Record::Read(dump, allocator_));
      TY_RETURN_IF_ERROR(CheckMemory());
      TY_RETURN_IF_ERROR(record.header.has_settings() ? ChangeSettings(record.header)
                                                      : PlayUnlogged(record, 0));
    }
  }

  absl::Status ExpectWholeAt(uint64_t sequence) override {
    whole_at_ = sequence;
    return InstallIfWhole();
  }

  absl::Status Apply(absl::Span<const ItemPtr> items) override {
    std::vector<Sent> batch;
    for (const ItemPtr& item : items) {
      storage::FunctionSource bytes(item->record);
      TY_ASSIGN_OR_RETURN(Record record, Record::Read(bytes, allocator_));
      TY_RETURN_IF_ERROR(CheckMemory());
      if (record.header.has_settings() || !is_whole_) {
        TY_RETURN_IF_ERROR(LogAndPlay(std::exchange(batch, {})));
        TY_RETURN_IF_ERROR(ApplyAlone(item, record));
      } else {
        const bool is_for_dump = whole_at_ && IsInMemory(record.header.container());
        batch.push_back({item, std::move(record), is_for_dump});
      }
      if (item->position.sequence != whole_at_) continue;
      TY_RETURN_IF_ERROR(LogAndPlay(std::exchange(batch, {})));
      TY_RETURN_IF_ERROR(InstallIfWhole());
    }
    return LogAndPlay(std::move(batch));
  }

  void Interrupt() override {
    absl::erase_if(generations_, [&](const auto& each) { return !entries_.contains(each.first); });
    whole_at_.reset();
  }

  bool is_whole() const override { return is_whole_; }
  bool can_go_on() const override { return can_go_on_; }

  absl::StatusOr<bool> IsStored() override {
    if (!is_whole_ || is_stored_) return is_whole_;
    if (!checkpoint_.valid()) {
      checkpoint_ = std::async(std::launch::async, &Store::Checkpoint, &store_);
    } else if (checkpoint_.wait_for(std::chrono::seconds(0)) == std::future_status::ready) {
      checkpoint_outcome_ = checkpoint_.get();
      is_stored_ = checkpoint_outcome_.ok();
    }
    TY_RETURN_IF_ERROR(checkpoint_outcome_);
    return is_stored_;
  }

 private:
  struct Sent {
    ItemPtr item;
    Record record;
    bool is_for_dump = false;  // Whether it changes a memory copy that is not whole yet.
  };

  bool IsInMemory(const std::string& container) const {
    return !container.empty() && manager_.catalog().DurabilityOf(container) == Durability::kMemory;
  }

  absl::Status NeedsFullCopy(absl::string_view reason) {
    can_go_on_ = false;
    return Error(absl::StatusCode::kUnavailable, "it needs a full copy, since %s", reason);
  }

  // Fails only when far over the limit: a standby must hold all that its primary does, and the
  // primary may be at the same limit.
  absl::Status CheckMemory() const {
    const MemoryBudget& budget = manager_.budget();
    if (!budget.IsFarOverdrawn()) return absl::OkStatus();
    return Error(
        absl::StatusCode::kResourceExhausted,
        "the primary holds more than this daemon's memory limit of %s; raise --memory-limit",
        FormatBytes(budget.limit()));
  }

  absl::Status ChangeSettings(const storage::Record& header) {
    TY_ASSIGN_OR_RETURN(const auto durability, FromProto(header.settings().durability()));
    const bool to_memory =
        durability.value_or(manager_.catalog().default_durability()) == Durability::kMemory;
    if (is_whole_ && whole_at_ && to_memory != IsInMemory(header.container()))
      return NeedsFullCopy("a container has changed to or from `memory` meanwhile");
    return store_.SetDurability(header.container(), durability);
  }

  absl::Status PlayUnlogged(Record& record, uint64_t sequence) {
    TY_RETURN_IF_ERROR(AddReceipts(record.header, allocator_, manager_.ledger()));
    return Play(record, sequence);
  }

  // Plays an item that changes the resources of a dump that is not whole yet.
  absl::Status PlayIntoDump(const EffectStream::Item& item, Record& record) {
    const uint64_t sequence = item.position.sequence;
    return sequence > memory_through_ ? PlayUnlogged(record, sequence) : absl::OkStatus();
  }

  // Applies an item that cannot be batched: one with settings, or one for an unfinished full copy.
  absl::Status ApplyAlone(const ItemPtr& item, Record& record) {
    NoteTerm(*item);
    if (record.header.has_settings()) {
      TY_RETURN_IF_ERROR(ChangeSettings(record.header));
      if (is_whole_) TY_RETURN_IF_ERROR(log_.AppendSent({}, item->position).status());
    } else {
      TY_RETURN_IF_ERROR(PlayIntoDump(*item, record));
    }
    stream_.Adopt(item);
    return absl::OkStatus();
  }

  // Fails if the batch names a draft that this daemon lacks. A restart drops the drafts of imports,
  // and the primary may still commit one.
  absl::Status CheckDraftsAreHere(absl::Span<const Sent> batch) {
    absl::flat_hash_set<uint64_t> created;
    for (const Sent& sent : batch) {
      if (sent.is_for_dump) continue;
      for (const storage::Binding& binding : sent.record.header.bindings()) {
        if (binding.has_spec()) created.insert(binding.generation());
        if (!created.contains(binding.generation()) && !generations_.contains(binding.generation()))
          return NeedsFullCopy("an import was under way when it restarted");
      }
    }
    return absl::OkStatus();
  }

  absl::Status LogAndPlay(std::vector<Sent> batch) {
    if (batch.empty()) return absl::OkStatus();
    TY_RETURN_IF_ERROR(CheckDraftsAreHere(batch));
    std::vector<DurableLog::Sent> records;
    for (const Sent& sent : batch) records.push_back({&sent.record.header, sent.item->record});
    const MutexLock lock(log_.replay_mutex());
    TY_ASSIGN_OR_RETURN(journal_position_, log_.AppendSent(records, batch.back().item->position));
    is_whole_ = false;  // Stays false if a record cannot be played.
    for (Sent& sent : batch) {
      NoteTerm(*sent.item);
      TY_RETURN_IF_ERROR(sent.is_for_dump ? PlayIntoDump(*sent.item, sent.record)
                                          : PlayIntoCatalog(sent.record));
      stream_.Adopt(sent.item);
    }
    is_whole_ = true;
    return absl::OkStatus();
  }

  absl::Status PlayIntoCatalog(Record& record) {
    const storage::Record& header = record.header;
    TY_RETURN_IF_ERROR(Play(record, 0));
    TY_RETURN_IF_ERROR(AddReceipts(header, allocator_, manager_.ledger()));
    if (header.dropped().empty() && header.bindings().empty()) return absl::OkStatus();
    auto update = std::make_unique<Catalog::Update>();
    const auto remove = [&](uint64_t generation) {
      if (auto entry = entries_.extract(generation)) update->removed.push_back(entry.mapped());
    };
    std::ranges::for_each(header.dropped(), remove);
    for (const storage::Binding& binding : header.bindings()) {
      remove(binding.generation());
      if (generations_.contains(binding.generation()))
        TY_RETURN_IF_ERROR(Enter(binding.generation(), *update));
    }
    manager_.Replay(std::move(update));
    return absl::OkStatus();
  }

  absl::Status Enter(uint64_t generation, Catalog::Update& update) {
    TY_ASSIGN_OR_RETURN(entries_[generation], EntryOf(generations_.at(generation), draft_scope_));
    update.added.push_back(entries_[generation]);
    return absl::OkStatus();
  }

  absl::Status InstallIfWhole() {
    if (stream_.position().sequence != whole_at_) return absl::OkStatus();
    TY_RETURN_IF_ERROR(CheckNames());
    auto update = std::make_unique<Catalog::Update>();
    for (const auto& [id, generation] : generations_) {
      if (!entries_.contains(id)) TY_RETURN_IF_ERROR(Enter(id, *update));
    }
    manager_.Replay(std::move(update));
    stream_.SetLacksMemory(false);
    whole_at_.reset();
    is_whole_ = true;
    return absl::OkStatus();
  }

  // Call before playing an item. If the item starts a new term, drops the drafts of the old term's
  // imports.
  void NoteTerm(const EffectStream::Item& item) {
    if (item.position.term == stream_.position().term) return;
    DropPrivateDrafts(manager_);
    absl::erase_if(entries_, [this](const auto& entry) {
      const bool goes = IsPrivateDraft(*entry.second);
      if (goes) generations_.erase(entry.first);
      return goes;
    });
  }

  absl::StatusOr<std::shared_ptr<Resource>> Create(const Handle& handle,
                                                   const storage::Binding& binding,
                                                   const Encoded& spec) override {
    return Resource::FromSpec(handle, binding.generation(), spec, allocator_.For(handle.container));
  }

  absl::Status Apply(const std::shared_ptr<Resource>& resource, Encoded effect,
                     uint64_t /*sequence*/) override {
    return Replay(*resource, effect, journal_position_).status();
  }

  Store& store_;
  EffectStream& stream_;
  ResourceManager& manager_;
  DurableLog& log_;
  const uint64_t draft_scope_ = NewId();
  // While a dump is not whole: the sequence number at which it will be.
  std::optional<uint64_t> whole_at_;
  uint64_t memory_through_ = 0;  // The memory copy already includes the items through this number.
  bool is_whole_ = false;
  bool is_stored_ = false;
  bool can_go_on_ = true;
  uint64_t journal_position_ = 0;  // The journal position of the batch being played.
  absl::flat_hash_map<uint64_t, EntryPtr> entries_;  // The catalog's entries, by generation.
  std::future<absl::Status> checkpoint_;
  absl::Status checkpoint_outcome_;
};

}  // namespace

std::unique_ptr<Replica> Replica::Resume(Store& store) {
  auto replica = std::make_unique<StoreReplica>(store);
  replica->KeepAll();
  return replica;
}

absl::StatusOr<std::unique_ptr<Replica>> Replica::BeginCopy(Store& store, StreamPosition start) {
  auto replica = std::make_unique<StoreReplica>(store);
  TY_RETURN_IF_ERROR(replica->DropAll(start));
  return replica;
}

void DropPrivateDrafts(ResourceManager& manager) {
  auto update = std::make_unique<Catalog::Update>();
  update->removed = manager.catalog().SharedEntries("");
  std::erase_if(update->removed, [](const EntryPtr& entry) { return !IsPrivateDraft(*entry); });
  manager.Replay(std::move(update));
}

}  // namespace tensoryard
