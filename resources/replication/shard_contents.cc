#include "resources/replication/shard_contents.h"

#include "base/await.h"
#include "resources/durability/checkpointer.h"
#include "resources/durability/effect_stream.h"
#include "resources/durability/record.h"
#include "resources/names.h"

namespace tensoryard {
namespace {

absl::Status CommitAndWait(ResourceManager& manager, Write write, const Origin& origin) {
  return Await<absl::Status>(
      [&](const auto& done) { manager.committer().Submit(std::move(write), origin, done); });
}

absl::Status RemoveRows(ResourceManager& manager, ShardedResource& piece,
                        const HashSlotSet& hash_slots,
                        const std::function<absl::Status()>& check_wanted) {
  constexpr int64_t kPageBytes = 1 << 20;
  const Resource::PageReader next_page = piece.StartDumpOf(hash_slots).next_page;
  while (true) {
    TY_RETURN_IF_ERROR(check_wanted());
    TY_ASSIGN_OR_RETURN(const std::optional<Encoded> page,
                        next_page(kPageBytes, {.budget = &manager.budget(), .overdraw = true}));
    if (!page) return absl::OkStatus();
    TY_ASSIGN_OR_RETURN(Write removal, piece.RemoveRowsOf(*page));
    // A restore in place waits for this removal, and may have closed the container already.
    removal.plan = [erase = std::move(removal.plan)](WritePlan& plan) {
      const size_t earlier = plan.changes().size();
      TY_RETURN_IF_ERROR(erase(plan));
      for (const Change& change : plan.changes().subspan(earlier))
        change.effect->applies_when_closed = true;
      return absl::OkStatus();
    };
    TY_RETURN_IF_ERROR(CommitAndWait(manager, std::move(removal), {.share_of_spare = 1}));
  }
}

absl::Status RemoveEntries(ResourceManager& manager, std::vector<EntryPtr> entries) {
  const auto planner = [&](Catalog::Update& update, WritePlan&) {
    update.removed = std::move(entries);
    update.applies_when_closed = true;
    return absl::OkStatus();
  };
  return manager.UpdateCatalogAndWait(kMaxInlineBytes + 1, planner);
}

// The incarnation for each restored draft. A new one for a sharded table is derived from the
// edition, so that every shard picks the same.
std::vector<uint64_t> RestoredIncarnations(const Catalog& catalog,
                                           const std::vector<EntryPtr>& drafts) {
  std::vector<uint64_t> incarnations = catalog.InheritedIncarnations(drafts);
  for (size_t i = 0; i < drafts.size(); ++i) {
    const ShardedResource* piece = drafts[i]->resource->sharded();
    if (incarnations[i] == 0)
      incarnations[i] = piece != nullptr ? MixBits(~piece->edition()) >> 2 | 1 : NewId();
  }
  return incarnations;
}

}  // namespace

EntryPtr FindPiece(const ResourceManager& manager, const Handle& handle) {
  if (!handle.kind.empty() && handle.kind != Table::kKind) return nullptr;
  const EntryPtr entry =
      manager.catalog().Follow({std::string(ContainerOrDefault(handle.container)), handle.name,
                                std::string(Table::kKind), handle.incarnation, handle.scope});
  return entry != nullptr && entry->resource->sharded() != nullptr ? entry : nullptr;
}

absl::StatusOr<std::string> EncodeDefinition(const Entry& table, MemoryBudget& budget) {
  RecordBuilder record(budget, table.handle.container);
  record.AddBinding(table, /*creates=*/true);
  return record.ToString();
}

absl::StatusOr<std::shared_ptr<Table>> FromDefinition(absl::string_view definition,
                                                      MemoryBudget& budget) {
  storage::FunctionSource bytes(definition);
  const Allocator allocator = {.budget = &budget};
  TY_ASSIGN_OR_RETURN(Record record, Record::Read(bytes, allocator));
  if (record.header.bindings_size() != 1) return Invalid("a definition must have one binding");
  const storage::Binding& binding = record.header.bindings(0);
  TY_ASSIGN_OR_RETURN(const Handle handle,
                      Canonical({record.header.container(), binding.name()}, Table::kKind));
  TY_ASSIGN_OR_RETURN(const Encoded spec, record.Take(binding.spec(), allocator));
  TY_ASSIGN_OR_RETURN(const auto made,
                      Resource::FromSpec(handle, NewId(), spec, allocator.For(handle.container)));
  return std::static_pointer_cast<Table>(made);
}

absl::StatusOr<std::string> EncodePage(const Encoded& page, MemoryBudget& budget) {
  RecordBuilder record(budget);
  record.AddChange(/*generation=*/0, page);
  return record.ToString();
}

absl::Status AddPage(ResourceManager& manager, uint64_t commit, absl::string_view page) {
  const std::vector<EntryPtr> drafts = manager.catalog().EntriesOf(commit);
  if (drafts.size() != 1) return absl::AbortedError("the copy of the table has been dropped");
  const std::shared_ptr<Resource>& draft = drafts.front()->resource;
  storage::FunctionSource bytes(page);
  const Allocator allocator = {.budget = &manager.budget().For(draft->container())};
  TY_ASSIGN_OR_RETURN(Record record, draft->Named(Record::Read(bytes, allocator)));
  if (record.header.changes_size() != 1) return Invalid("a page must have one change");
  TY_ASSIGN_OR_RETURN(const Encoded effect,
                      record.Take(record.header.changes(0).effect(), allocator));
  const auto plan = [&](WritePlan& plan) { return draft->PlanEncoded(effect, plan); };
  return CommitAndWait(manager, {.targets = {draft}, .cost_bytes = record.bytes, .plan = plan}, {});
}

std::optional<ResourceInfo> DescribeIn(const Entry& entry, const HashSlotSet& hash_slots) {
  const ShardedResource* piece = entry.resource->sharded();
  if (piece == nullptr && !hash_slots[HashSlotOfName(entry.handle)]) return std::nullopt;
  ResourceInfo info = Describe(entry);
  if (piece != nullptr) info.size = piece->SizeIn(hash_slots);
  return info;
}

ContainerInfo DescribeIn(const ResourceManager& manager, const std::string& container,
                         const HashSlotSet& hash_slots) {
  ContainerInfo info = manager.DescribeContainer(container);
  info.resource_count = 0;
  for (const EntryPtr& entry : manager.catalog().NamedIn(container))
    info.resource_count += hash_slots[HashSlotOfName(entry->handle)];
  return info;
}

bool HasUnfinishedUpload(const ResourceManager& manager, const HashSlotSet& hash_slots) {
  bool found = false;
  manager.catalog().Visit({.scope = 1}, [&](const EntryPtr& entry) {
    const Handle& handle = entry->handle;
    found = !IsCommitScope(handle.scope) && IsBeside(handle) && hash_slots[HashSlotOfName(handle)];
    return !found;
  });
  return found;
}

absl::Status RemoveAllBut(ResourceManager& manager, const HashSlotSet& kept,
                          const std::function<absl::Status()>& check_wanted) {
  std::map<std::string, std::vector<EntryPtr>> strays;
  for (const EntryPtr& entry : manager.catalog().EntriesOf(0)) {
    ShardedResource* piece = entry->resource->sharded();
    if (piece != nullptr && kept.any()) {
      TY_RETURN_IF_ERROR(RemoveRows(manager, *piece, ~kept, check_wanted));
    } else if (!kept[HashSlotOfName(entry->handle)]) {
      strays[entry->handle.container].push_back(entry);
    }
  }
  for (auto& [container, entries] : strays) {
    TY_RETURN_IF_ERROR(RemoveEntries(manager, std::move(entries)));
  }
  // The feed has recorded the moved rows as removals, which followers must not see.
  manager.feed().Clear();
  return absl::OkStatus();
}

std::vector<PlannedIncarnation> PlannedIncarnations(const ResourceManager& manager,
                                                    uint64_t commit) {
  const std::vector<EntryPtr> drafts = manager.catalog().EntriesOf(commit);
  const std::vector<uint64_t> incarnations = RestoredIncarnations(manager.catalog(), drafts);
  std::vector<PlannedIncarnation> planned;
  for (size_t i = 0; i < drafts.size(); ++i) {
    Handle table = drafts[i]->resource->handle();
    if (table.kind != Table::kKind) continue;
    const EntryPtr named = manager.catalog().Find(table);
    table.incarnation = incarnations[i];
    const bool differs_from_name =
        manager.catalog().Follow(table) != named ||
        (named != nullptr && named->handle.incarnation != table.incarnation);
    if (differs_from_name || drafts[i]->resource->sharded() != nullptr)
      planned.push_back({table.name, table.incarnation, differs_from_name});
  }
  return planned;
}

absl::Status SwapIn(ResourceManager& manager, const Swap& swap) {
  const Catalog& catalog = manager.catalog();
  const auto planner = [&](Catalog::Update& update, WritePlan& plan) {
    for (const EntryPtr& entry : catalog.SharedEntries(swap.container)) {
      const Handle& name = entry->handle;
      if (name.scope == 0 &&
          (!swap.table || (name.name == swap.table && name.kind == Table::kKind)))
        update.removed.push_back(entry);
    }
    const std::vector<EntryPtr> drafts = catalog.EntriesOf(swap.commit);
    const std::vector<uint64_t> incarnations = swap.table
                                                   ? std::vector(drafts.size(), swap.incarnation)
                                                   : RestoredIncarnations(catalog, drafts);
    for (size_t i = 0; i < drafts.size(); ++i) {
      const EntryPtr& draft = drafts[i];
      Handle handle = draft->resource->handle();
      handle.incarnation = incarnations[i];
      if (handle.kind == Table::kKind && swap.incarnations.contains(handle.name))
        handle.incarnation = swap.incarnations.at(handle.name);
      update.removed.push_back(draft);
      TY_ASSIGN_OR_RETURN(update.added.emplace_back(),
                          MakeEntry(handle, draft->resource, std::nullopt,
                                    {.budget = &manager.budget(), .overdraw = true}));
    }
    update.applies_when_closed = true;
    update.carries_receipts = update.removed.empty();
    if (!swap.receipt.id.client.empty()) plan.AddReceipt(swap.receipt);
    return absl::OkStatus();
  };
  return manager.UpdateCatalogAndWait(kMaxInlineBytes + 1, planner);
}

absl::Status AlterPiece(ResourceManager& manager, const Swap& swap, const Attrs& changes,
                        const std::optional<std::string>& new_name) {
  const Handle name = {swap.container, swap.table.value_or(""), std::string(Table::kKind),
                       swap.incarnation};
  const EntryPtr piece = FindPiece(manager, name);
  // At the durability `memory`, a shard that has restarted has no piece.
  if (piece == nullptr) return absl::OkStatus();
  if (!new_name) {
    return CommitAndWait(manager,
                         static_cast<Table&>(*piece->resource).Alter(changes, /*overdraws=*/true),
                         {.receipt = swap.receipt, .share_of_spare = 1});
  }
  return manager.UpdateCatalogAndWait(0, [&](Catalog::Update& update, WritePlan& plan) {
    TY_RETURN_IF_ERROR(manager.PlanRename(name, *new_name, update).status());
    if (!update.added.empty() && !swap.receipt.id.client.empty()) plan.AddReceipt(swap.receipt);
    return absl::OkStatus();
  });
}

void DropDrafts(ResourceManager& manager, const std::function<bool(uint64_t commit)>& has_ended) {
  std::vector<EntryPtr> ended;
  manager.catalog().Visit({.scope = uint64_t{1} << 63}, [&](const EntryPtr& draft) {
    if (has_ended(draft->handle.scope)) ended.push_back(draft);
    return true;
  });
  if (ended.empty()) return;
  // Ignore a failure: the next call finds the remaining drafts again.
  RemoveEntries(manager, std::move(ended)).IgnoreError();
}

absl::StatusOr<StreamPosition> MakeDurable(Store& store) {
  // Write a record without a container, which makes the standbys sync their journals.
  const auto planner = [](Catalog::Update& update, WritePlan&) {
    update.carries_receipts = true;
    return absl::OkStatus();
  };
  TY_RETURN_IF_ERROR(store.manager().UpdateCatalogAndWait(kMaxInlineBytes + 1, planner));
  const StreamPosition position = store.stream()->acknowledged();
  TY_RETURN_IF_ERROR(store.context().journal.Sync());
  TY_RETURN_IF_ERROR(store.stream()->AwaitReaders());
  return position;
}

}  // namespace tensoryard
