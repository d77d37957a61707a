#include "resources/replication/replica.h"

#include <future>

#include "resources/await.h"
#include "resources/durability/checkpointer.h"
#include "resources/durability/rebuilder.h"
#include "tensor/text.h"

namespace tensoryard {
namespace {

using ItemPtr = EffectStream::ItemPtr;

bool IsPrivateDraft(const Entry& entry) {
  return entry.destination && !IsCommitScope(entry.handle.scope);
}

// Records reach the journal as they were sent, and are applied as recovery would, so that each is
// atomic on this disk too. Until the copy is whole it stays out of the catalog and the journal.
class StoreReplica final : public Replica, Rebuilder {
 public:
  StoreReplica(Store& store, StreamPosition start)
      : Rebuilder({.budget = &store.manager().budget(), .overdraw = true}),
        store_(store),
        manager_(store.manager()),
        log_(store.parts().log),
        start_(start) {}

  absl::Status Wipe() {
    store_.stream()->Follow({});
    RecordBuilder record(manager_.budget());
    auto update = std::make_unique<Catalog::Update>();
    update->removed = manager_.catalog().SharedEntries("");
    for (const EntryPtr& entry : update->removed)
      record.header().add_dropped(entry->resource->generation());
    TY_ASSIGN_OR_RETURN(const std::string bytes, record.ToString());
    {
      const MutexLock lock(log_.replay_mutex());
      TY_RETURN_IF_ERROR(Await<absl::StatusOr<uint64_t>>([&](const auto& done) {
                           log_.AppendSent(record.header(), bytes, done);
                         }).status());
      manager_.Replay(std::move(update));
    }
    manager_.ledger().Clear();
    manager_.feed().Clear();
    for (const auto& [container, settings] : manager_.catalog().ListSettings())
      TY_RETURN_IF_ERROR(store_.SetDurability(container, std::nullopt));
    // The same generations will come again, and no old snapshot may pass for theirs.
    TY_RETURN_IF_ERROR(store_.Checkpoint());
    store_.stream()->Follow(start_);
    return absl::OkStatus();
  }

  absl::Status Load(storage::ByteSource& snapshot) override {
    while (true) {
      TY_ASSIGN_OR_RETURN(const bool at_end, snapshot.AtEnd());
      if (at_end) return absl::OkStatus();
      TY_ASSIGN_OR_RETURN(Record record, Record::Read(snapshot, allocator_));
      TY_RETURN_IF_ERROR(CheckMemory());
      TY_RETURN_IF_ERROR(PlayUnlogged(record, 0));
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
      if (is_whole_ && !record.header.has_settings()) {
        batch.push_back({item, std::move(record)});
        continue;
      }
      TY_RETURN_IF_ERROR(LogAndPlay(std::exchange(batch, {})));
      NoteHistory(*item);
      TY_RETURN_IF_ERROR(PlayUnlogged(record, item->position.sequence));
      store_.stream()->Adopt(item);
      TY_RETURN_IF_ERROR(InstallIfWhole());
    }
    return LogAndPlay(std::move(batch));
  }

  bool is_whole() const override { return is_whole_; }

  bool IsStored() override {
    if (!is_whole_ || is_stored_) return is_whole_;
    if (checkpoint_.valid()) {
      if (checkpoint_.wait_for(std::chrono::seconds(0)) != std::future_status::ready) return false;
      is_stored_ = checkpoint_.get().ok();
    } else {
      checkpoint_ = std::async(std::launch::async, &Store::Checkpoint, &store_);
    }
    return is_stored_;
  }

 private:
  struct Sent {
    ItemPtr item;
    Record record;
  };

  // It holds what its primary does, which may be at the same limit.
  absl::Status CheckMemory() const {
    const MemoryBudget& budget = manager_.budget();
    if (!budget.IsFarOverdrawn()) return absl::OkStatus();
    return Error(
        absl::StatusCode::kResourceExhausted,
        "the primary holds more than this daemon's memory limit of %s; raise --memory-limit",
        FormatBytes(budget.limit()));
  }

  absl::Status PlayUnlogged(Record& record, uint64_t sequence) {
    if (record.header.has_settings()) {
      TY_ASSIGN_OR_RETURN(const auto durability, FromProto(record.header.settings().durability()));
      return store_.SetDurability(record.header.container(), durability);
    }
    TY_RETURN_IF_ERROR(AddReceipts(record.header, allocator_, manager_.ledger()));
    return Play(record, sequence);
  }

  absl::Status LogAndPlay(std::vector<Sent> batch) {
    if (batch.empty()) return absl::OkStatus();
    const MutexLock lock(log_.replay_mutex());
    // All at once, so that they share a write and a sync.
    std::vector<std::future<absl::StatusOr<uint64_t>>> futures;
    for (const Sent& sent : batch) {
      const auto logged = std::make_shared<std::promise<absl::StatusOr<uint64_t>>>();
      futures.push_back(logged->get_future());
      log_.AppendSent(sent.record.header, sent.item->record,
                      [logged](absl::StatusOr<uint64_t> at) { logged->set_value(std::move(at)); });
    }
    std::vector<absl::StatusOr<uint64_t>> positions;
    for (auto& future : futures) positions.push_back(future.get());
    for (size_t i = 0; i < batch.size(); ++i) {
      if (!positions[i].ok()) {
        // The journal may have a later record without this one.
        is_whole_ = std::none_of(positions.begin() + i, positions.end(),
                                 [](const auto& at) { return at.value_or(0) != 0; });
        return positions[i].status();
      }
      NoteHistory(*batch[i].item);
      journal_position_ = *positions[i];
      is_whole_ = false;
      TY_RETURN_IF_ERROR(PlayIntoCatalog(batch[i].record));
      is_whole_ = true;
      store_.stream()->Adopt(batch[i].item);
    }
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
    if (is_whole_ || store_.stream()->position().sequence != whole_at_) return absl::OkStatus();
    TY_RETURN_IF_ERROR(CheckNames());
    auto update = std::make_unique<Catalog::Update>();
    for (const auto& [id, generation] : generations_) TY_RETURN_IF_ERROR(Enter(id, *update));
    manager_.Replay(std::move(update));
    is_whole_ = true;
    return absl::OkStatus();
  }

  // For before an item is played.
  void NoteHistory(const EffectStream::Item& item) {
    if (item.position.history == store_.stream()->position().history) return;
    DropPrivateDrafts(manager_);
    absl::erase_if(entries_, [](const auto& entry) { return IsPrivateDraft(*entry.second); });
    absl::erase_if(generations_, [](const auto& each) {
      return each.second.incarnation == 0 && each.second.draft.scope == 0;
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
  ResourceManager& manager_;
  DurableLog& log_;
  const StreamPosition start_;
  const uint64_t draft_scope_ = NewId();
  std::optional<uint64_t> whole_at_;
  bool is_whole_ = false;
  bool is_stored_ = false;
  uint64_t journal_position_ = 0;                    // Of the record that is being played.
  absl::flat_hash_map<uint64_t, EntryPtr> entries_;  // By generation.
  std::future<absl::Status> checkpoint_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Replica>> Replica::Begin(Store& store, StreamPosition start) {
  auto replica = std::make_unique<StoreReplica>(store, start);
  TY_RETURN_IF_ERROR(replica->Wipe());
  return replica;
}

void DropPrivateDrafts(ResourceManager& manager) {
  auto update = std::make_unique<Catalog::Update>();
  update->removed = manager.catalog().SharedEntries("");
  std::erase_if(update->removed, [](const EntryPtr& entry) { return !IsPrivateDraft(*entry); });
  manager.Replay(std::move(update));
}

}  // namespace tensoryard
