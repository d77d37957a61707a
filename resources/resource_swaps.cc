// The ResourceManager's methods that replace many resources at one instant.
#include <set>
#include <utility>

#include "resources/resource_manager.h"

namespace tensoryard {
namespace {

// Freeing or comparing resources takes time in proportion to their size, so no swap runs inline.
constexpr int64_t kSwapCostBytes = kMaxInlineBytes + 1;

}  // namespace

absl::Status ResourceManager::PlanPublishing(const std::vector<Handle>& drafts,
                                             Catalog::Update& update) {
  std::vector<EntryPtr> entries;
  for (const Handle& handle : drafts) {
    TY_ASSIGN_OR_RETURN(entries.emplace_back(), FindEntry(handle));
  }
  const std::vector<uint64_t> incarnations = catalog_->InheritedIncarnations(entries);
  for (size_t i = 0; i < entries.size(); ++i) {
    Handle handle = entries[i]->resource->handle();
    handle.incarnation = incarnations[i];
    update.removed.push_back(entries[i]);
    TY_ASSIGN_OR_RETURN(update.added.emplace_back(),
                        MakeEntry(handle, entries[i]->resource, std::nullopt,
                                  {.budget = &budget_, .overdraw = true}));
  }
  return absl::OkStatus();
}

void ResourceManager::ReplaceContainer(const std::string& container, std::vector<Handle> drafts,
                                       bool is_in_place, Outputs result, Origin origin,
                                       Callback<absl::Status> done) {
  auto planner = [this, container, is_in_place, drafts = std::move(drafts),
                  result = std::move(result)](Catalog::Update& update, WritePlan& plan) {
    update.applies_when_closed = is_in_place;
    update.removed = catalog_->NamedIn(container);
    plan.SetResult(result);
    return PlanPublishing(drafts, update);
  };
  UpdateCatalog(kSwapCostBytes, std::move(planner), std::move(origin), std::move(done));
}

void ResourceManager::ReplaceResources(std::vector<Handle> drafts, std::vector<Handle> deleted,
                                       Origin origin, Callback<absl::Status> done) {
  auto planner = [this, drafts = std::move(drafts), deleted = std::move(deleted)](
                     Catalog::Update& update, WritePlan&) {
    std::vector<Handle> names = deleted;
    for (const Handle& handle : drafts) {
      TY_ASSIGN_OR_RETURN(const EntryPtr draft, FindEntry(handle));
      if (!draft->destination || !draft->is_shared())
        return Invalid("expected a draft of a shared resource, got %s", draft->handle.ToString());
      names.push_back(*draft->destination);
    }
    std::set<std::pair<std::string, std::string>> seen;
    for (const Handle& name : names) {
      if (!seen.emplace(name.name, name.kind).second)
        return Invalid("%s is named twice", name.ToString());
      EntryPtr existing = catalog_->Find(name);
      if (existing == nullptr) continue;
      update.removed.push_back(std::move(existing));
    }
    return PlanPublishing(drafts, update);
  };
  UpdateCatalog(kSwapCostBytes, std::move(planner), std::move(origin), std::move(done));
}

absl::Status ResourceManager::EmptyContainer(const std::string& container, uint64_t mark) {
  return UpdateCatalogAndWait(kSwapCostBytes, [&](Catalog::Update& update, WritePlan&) {
    if (catalog_->CheckOpen(container).ok())
      return absl::AbortedError("the restore in place has ended");
    update.applies_when_closed = true;
    update.removed = catalog_->NamedIn(container);
    // The empty resources go with the swap, and must not take room from the drafts until then.
    static auto* const uncounted = new MemoryBudget(INT64_MAX);
    for (const EntryPtr& entry : update.removed) {
      const Resource& full = *entry->resource;
      // A tiered table finds its disk through the budget, and is small while it is empty.
      const Allocator allocator = {.budget = full.is_tiered() ? &budget() : uncounted,
                                   .overdraw = true};
      TY_ASSIGN_OR_RETURN(auto empty,
                          Resource::FromSpec(full.handle(), update.added.empty() ? mark : NewId(),
                                             full.EncodeSpec(), allocator));
      TY_ASSIGN_OR_RETURN(update.added.emplace_back(),
                          MakeEntry(entry->handle, std::move(empty), std::nullopt, allocator));
    }
    return absl::OkStatus();
  });
}

}  // namespace tensoryard
