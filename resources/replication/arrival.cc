#include "resources/replication/arrival.h"

#include <condition_variable>

#include "resources/durability/rebuilder.h"
#include "resources/sharded_resource.h"

namespace tensoryard {
namespace {

// Enough to share the round trips to the disk and the standbys.
constexpr int64_t kMaxPendingBytes = 8 << 20;
constexpr int64_t kBytesPerWrite = 1024;
constexpr size_t kReceiptsPerRecord = 1024;

class HashSlotArrival final : public Arrival, Rebuilder {
 public:
  HashSlotArrival(Store& store, const HashSlotSet& hash_slots, bool is_new)
      : Rebuilder({.budget = &store.manager().budget()}),
        store_(store),
        manager_(store.manager()),
        hash_slots_(hash_slots),
        is_new_(is_new) {}

  ~HashSlotArrival() override {
    AwaitWrites(0).IgnoreError();
    manager_.CloseScope(scope_);
  }

  absl::Status Load(storage::ByteSource& dump) override {
    for (const auto& [container, settings] : manager_.catalog().ListSettings()) {
      if (is_new_) TY_RETURN_IF_ERROR(store_.SetDurability(container, std::nullopt));
    }
    return ForEachRecord(dump, [this](Record& record) -> absl::Status {
      if (!record.header.has_settings()) return Play(record, 0);
      TY_ASSIGN_OR_RETURN(const auto durability, FromProto(record.header.settings().durability()));
      return is_new_ ? store_.SetDurability(record.header.container(), durability)
                     : absl::OkStatus();
    });
  }

  absl::Status Apply(absl::Span<const EffectStream::ItemPtr> items) override {
    for (const EffectStream::ItemPtr& item : items) {
      storage::FunctionSource bytes(item->record);
      TY_RETURN_IF_ERROR(ForEachRecord(
          bytes, [&](Record& record) { return Play(record, item->position.sequence); }));
    }
    return absl::OkStatus();
  }

  absl::Status Finish(storage::ByteSource& ledger) override {
    TY_RETURN_IF_ERROR(AwaitWrites(0));
    TY_RETURN_IF_ERROR(CheckNames());
    std::map<std::string, Catalog::Update> updates;
    for (const auto& [id, generation] : generations_) {
      const auto draft = drafts_.find(generation.resource.get());
      if (draft == drafts_.end() || generation.incarnation == 0) continue;
      Catalog::Update& update = updates[draft->second->handle.container];
      update.removed.push_back(draft->second);
      TY_ASSIGN_OR_RETURN(update.added.emplace_back(), EntryOf(generation, 0));
    }
    for (auto& [container, update] : updates) TY_RETURN_IF_ERROR(Commit(update, {}));

    std::vector<Receipt> receipts;
    const auto commit_receipts = [&] {
      Catalog::Update update;
      update.carries_receipts = true;
      return Commit(update, std::exchange(receipts, {}));
    };
    TY_RETURN_IF_ERROR(ForEachRecord(ledger, [&](const Record& record) -> absl::Status {
      if (record.header.has_start())
        return AddReceipts(record.header, allocator_, manager_.ledger());
      for (const storage::Receipt& proto : record.header.receipts()) {
        TY_ASSIGN_OR_RETURN(receipts.emplace_back(), FromProto(proto, allocator_));
      }
      return receipts.size() < kReceiptsPerRecord ? absl::OkStatus() : commit_receipts();
    }));
    return commit_receipts();
  }

 private:
  absl::Status ForEachRecord(storage::ByteSource& source,
                             absl::FunctionRef<absl::Status(Record&)> visit) {
    while (true) {
      TY_ASSIGN_OR_RETURN(const bool at_end, source.AtEnd());
      if (at_end) return absl::OkStatus();
      TY_ASSIGN_OR_RETURN(Record record,
                          Record::Read(source, {.budget = allocator_.budget, .overdraw = true}));
      TY_RETURN_IF_ERROR(visit(record));
    }
  }

  absl::Status Commit(Catalog::Update& update, std::vector<Receipt> receipts) {
    const auto planner = [&](Catalog::Update& planned, WritePlan& plan) {
      for (const EntryPtr& entry : update.added) {
        if (manager_.catalog().Find(entry->handle) != nullptr)
          return absl::InternalError(entry->handle.ToString() + " is on both shards");
      }
      planned.added = std::move(update.added);
      planned.removed = std::move(update.removed);
      planned.carries_receipts = update.carries_receipts;
      for (Receipt& receipt : receipts) plan.AddReceipt(std::move(receipt));
      return absl::OkStatus();
    };
    return manager_.UpdateCatalogAndWait(0, planner);
  }

  absl::StatusOr<std::shared_ptr<Resource>> Create(const Handle& handle,
                                                   const storage::Binding& binding,
                                                   const Encoded& spec) override {
    // Use a new generation, because this shard may have owned the hash slot before.
    TY_ASSIGN_OR_RETURN(const auto made, Resource::FromSpec(handle, NewId(), spec,
                                                            allocator_.For(handle.container)));
    if (made->sharded() != nullptr)
      return binding.incarnation() == 0 ? nullptr : OwnPiece(made, binding.incarnation());
    if (!hash_slots_[HashSlotOfName(handle)]) return nullptr;
    TY_ASSIGN_OR_RETURN(const EntryPtr draft, manager_.AddDraft(made, scope_));
    drafts_[made.get()] = draft;
    return made;
  }

  // Returns this shard's piece of the table. If the shard has none, `empty` becomes that piece.
  absl::StatusOr<std::shared_ptr<Resource>> OwnPiece(const std::shared_ptr<Resource>& empty,
                                                     uint64_t incarnation) {
    if (const EntryPtr entry = manager_.catalog().Find(empty->handle())) {
      const ShardedResource* own = entry->resource->sharded();
      if (own != nullptr && own->edition() == empty->sharded()->edition())
        return Held(entry->resource);
      return empty->Fail(absl::StatusCode::kFailedPrecondition,
                         "the two shards have different tables of this name; delete it");
    }
    Catalog::Update update;
    TY_ASSIGN_OR_RETURN(update.added.emplace_back(), EntryOf({empty, incarnation}, 0));
    TY_RETURN_IF_ERROR(Commit(update, {}));
    return Held(empty);
  }

  // Suspends the piece's expiry during the move: the arriving rows are still in use on their old
  // shard.
  std::shared_ptr<Resource> Held(std::shared_ptr<Resource> piece) {
    expiry_holds_.push_back(piece->HoldExpiry());
    return piece;
  }

  absl::Status Apply(const std::shared_ptr<Resource>& resource, Encoded effect,
                     uint64_t /*sequence*/) override {
    const ShardedResource* piece = resource->sharded();
    if (piece != nullptr) {
      TY_ASSIGN_OR_RETURN(effect, piece->Restrict(std::move(effect), hash_slots_, /*merges=*/true,
                                                  allocator_.For(resource->container())));
      if (effect.tensors.front().size() == 0) return absl::OkStatus();
    }
    int64_t bytes = kBytesPerWrite;
    for (const Tensor& tensor : effect.tensors) bytes += tensor.HeldBytes();
    TY_RETURN_IF_ERROR(AwaitWrites(kMaxPendingBytes));
    {
      const MutexLock lock(mu_);
      pending_bytes_ += bytes;
    }
    auto plan = [&resource = *resource, is_piece = piece != nullptr,
                 effect = std::move(effect)](WritePlan& plan) {
      // PlanEncoded may validate an effect against the applied state, so the previous effect must
      // be applied first. A piece's effects need no such order.
      return is_piece || plan.pending(resource).empty() ? resource.PlanEncoded(effect, plan)
                                                        : plan.Postpone();
    };
    Write write = {.targets = {resource}, .cost_bytes = bytes, .plan = std::move(plan)};
    manager_.committer().Submit(std::move(write), {}, [this, bytes](const absl::Status& status) {
      const MutexLock lock(mu_);
      failure_.Update(status);
      pending_bytes_ -= bytes;
      written_.notify_one();
    });
    return absl::OkStatus();
  }

  absl::Status AwaitWrites(int64_t allowed_bytes) {
    const MutexLock lock(mu_);
    while (pending_bytes_ > allowed_bytes) written_.wait(mu_);
    return failure_;
  }

  void Drop(const Resource& resource) override {
    if (const auto draft = drafts_.extract(&resource))
      manager_.Delete(draft.mapped()->handle, {}, [](const absl::StatusOr<int64_t>&) {});
  }

  Store& store_;
  ResourceManager& manager_;
  const HashSlotSet hash_slots_;
  const bool is_new_;
  const uint64_t scope_ = manager_.OpenScope();
  absl::flat_hash_map<const Resource*, EntryPtr> drafts_;
  std::vector<std::shared_ptr<void>> expiry_holds_;

  Mutex mu_;
  std::condition_variable_any written_;
  int64_t pending_bytes_ ABSL_GUARDED_BY(mu_) = 0;
  absl::Status failure_ ABSL_GUARDED_BY(mu_);
};

}  // namespace

std::unique_ptr<Arrival> Arrival::Begin(Store& store, const HashSlotSet& hash_slots, bool is_new) {
  return std::make_unique<HashSlotArrival>(store, hash_slots, is_new);
}

}  // namespace tensoryard
