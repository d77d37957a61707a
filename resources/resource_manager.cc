#include "resources/resource_manager.h"

#include <utility>

#include "absl/random/random.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "resources/names.h"

namespace tensoryard {
namespace {

// Covers an entry, an empty resource and their copies of the longest names.
constexpr int64_t kEntryBytes = 4096;

// Freeing or comparing a resource takes time in proportion to its size.
constexpr int64_t kAlwaysOnPool = kMaxInlineBytes + 1;

// Random, so that ids from before a restart match nothing after it. Never 0.
uint64_t NewId() {
  thread_local absl::BitGen random;
  return absl::Uniform<uint64_t>(random, 1, INT64_MAX);
}

absl::Status Missing(const Handle& handle) {
  return Error(absl::StatusCode::kNotFound, "%s does not exist", handle.ToString());
}

// Fails if `wanted` is pinned to anything but `entry`, which may be null.
absl::Status CheckPin(const Handle& wanted, const EntryPtr& entry) {
  if (wanted.incarnation == 0) return absl::OkStatus();
  if (entry == nullptr) return Missing(wanted);
  if (entry->handle.incarnation == wanted.incarnation) return absl::OkStatus();
  return Error(absl::StatusCode::kNotFound,
               "%s was deleted, and another has its name now; open it again", wanted.ToString());
}

absl::StatusOr<EntryPtr> MakeEntry(Handle handle, std::shared_ptr<Resource> resource,
                                   std::optional<Handle> destination, const Allocator& allocator) {
  TY_ASSIGN_OR_RETURN(Reservation memory, resource->Named(allocator.Reserve(kEntryBytes)));
  if (handle.incarnation == 0) handle.incarnation = NewId();
  return std::make_shared<const Entry>(
      Entry{std::move(handle), std::move(resource), std::move(destination), std::move(memory)});
}

// Passes on what a planner left in `result`, once its write has committed.
template <typename T>
Callback<absl::Status> Deliver(std::shared_ptr<T> result, Callback<absl::StatusOr<T>> done) {
  return [result = std::move(result), done = std::move(done)](const absl::Status& status) {
    done(status.ok() ? absl::StatusOr<T>(std::move(*result)) : status);
  };
}

}  // namespace

ResourceManager::ResourceManager(MemoryBudget& budget, int thread_count, EffectLog* log)
    : budget_(budget), committer_(budget, pool_, log), pool_(thread_count) {}

absl::StatusOr<EntryPtr> ResourceManager::FindEntry(const Handle& handle,
                                                    absl::string_view kind) const {
  TY_ASSIGN_OR_RETURN(const Handle wanted, Canonical(handle, kind));
  EntryPtr found;
  if (!wanted.kind.empty()) {
    found = catalog_->Find(wanted);
  } else {
    std::vector<std::string> kinds;
    catalog_->Visit(wanted, [&](const EntryPtr& entry) {
      const Handle& name = entry->handle;
      if (name.scope != wanted.scope || name.container != wanted.container ||
          name.name != wanted.name) {
        return false;
      }
      found = entry;
      kinds.push_back(name.kind);
      return true;
    });
    if (kinds.size() > 1) {
      return Invalid("%s is both a %s; say which kind", wanted.ToString(),
                     absl::StrJoin(kinds, " and a "));
    }
  }
  if (found == nullptr) return Missing(wanted);
  TY_RETURN_IF_ERROR(CheckPin(wanted, found));
  return found;
}

void ResourceManager::UpdateCatalog(int64_t cost_bytes, CatalogPlanner planner, Origin origin,
                                    Callback<absl::Status> done) {
  auto plan = [this, planner = std::move(planner)](WritePlan& plan) {
    if (!plan.pending().empty()) return plan.Postpone();
    auto update = std::make_unique<Catalog::Update>();
    TY_RETURN_IF_ERROR(planner(*update, plan));
    if (update->added != nullptr || !update->removed.empty()) plan.Add(catalog_, std::move(update));
    return absl::OkStatus();
  };
  committer_.Submit({.targets = {catalog_}, .cost_bytes = cost_bytes, .plan = std::move(plan)},
                    std::move(origin), std::move(done));
}

void ResourceManager::FindOrCreate(const Handle& handle, Factory create, Origin origin,
                                   OpenCallback done) {
  absl::StatusOr<EntryPtr> found = FindEntry(handle);
  if (found.ok()) return done(Opened{*std::move(found)});
  if (!absl::IsNotFound(found.status()) || handle.incarnation != 0) return done(found.status());
  Create(*Canonical(handle, ""), std::nullopt, std::move(create), std::move(origin),
         std::move(done));
}

void ResourceManager::Create(Handle handle, std::optional<Handle> destination, Factory create,
                             Origin origin, OpenCallback done) {
  auto opened = std::make_shared<Opened>();
  auto planner = [this, opened, handle = std::move(handle), destination = std::move(destination),
                  create = std::move(create)](Catalog::Update& update, WritePlan& plan) {
    opened->entry = catalog_->Find(handle);
    if (opened->entry != nullptr) return absl::OkStatus();
    if (handle.scope != 0) TY_RETURN_IF_ERROR(CheckScope(handle.scope));
    TY_ASSIGN_OR_RETURN(auto resource, create(destination.value_or(handle), plan));
    TY_ASSIGN_OR_RETURN(update.added,
                        MakeEntry(handle, std::move(resource), destination, plan.allocator()));
    *opened = {update.added, /*created=*/true};
    return absl::OkStatus();
  };
  UpdateCatalog(0, std::move(planner), std::move(origin), Deliver(opened, std::move(done)));
}

void ResourceManager::Delete(const Handle& handle, Origin origin, DeleteCallback done) {
  auto planner = [this, handle](Catalog::Update& update, WritePlan&) {
    TY_ASSIGN_OR_RETURN(EntryPtr entry, FindEntry(handle));
    update.removed.push_back(std::move(entry));
    return absl::OkStatus();
  };
  UpdateCatalog(kAlwaysOnPool, std::move(planner), std::move(origin),
                Deliver(std::make_shared<int64_t>(1), std::move(done)));
}

void ResourceManager::DeleteRange(Handle start, std::function<bool(const Handle&)> matches,
                                  Origin origin, DeleteCallback done) {
  auto count = std::make_shared<int64_t>(0);
  auto planner = [this, count, start = std::move(start), matches = std::move(matches)](
                     Catalog::Update& update, WritePlan&) {
    catalog_->Visit(start, [&](const EntryPtr& entry) {
      if (!matches(entry->handle)) return false;
      update.removed.push_back(entry);
      return true;
    });
    *count = update.removed.size();
    return absl::OkStatus();
  };
  UpdateCatalog(kAlwaysOnPool, std::move(planner), std::move(origin),
                Deliver(count, std::move(done)));
}

void ResourceManager::ResetContainer(const std::string& container, Origin origin,
                                     DeleteCallback done) {
  if (absl::Status status = CheckContainerName(container); !status.ok()) return done(status);
  DeleteRange(
      {.container = container},
      [container](const Handle& name) { return name.scope == 0 && name.container == container; },
      std::move(origin), std::move(done));
}

uint64_t ResourceManager::OpenScope() {
  const MutexLock lock(scopes_mu_);
  return *open_scopes_.insert(NewId()).first;
}

void ResourceManager::CloseScope(uint64_t scope) {
  {
    const MutexLock lock(scopes_mu_);
    if (open_scopes_.erase(scope) == 0) return;
  }
  // A creation that saw the scope open is ahead of this in the catalog's queue.
  DeleteRange(
      {.scope = scope}, [scope](const Handle& name) { return name.scope == scope; }, {},
      [](const absl::StatusOr<int64_t>&) {});
}

absl::Status ResourceManager::CheckScope(uint64_t scope) const {
  const MutexLock lock(scopes_mu_);
  if (open_scopes_.contains(scope)) return absl::OkStatus();
  return Error(absl::StatusCode::kFailedPrecondition,
               "scope %d is not open; its OpenScope call has ended", scope);
}

void ResourceManager::CreateDraft(const Handle& destination, uint64_t scope, Factory create,
                                  Origin origin, OpenCallback done) {
  absl::StatusOr<Handle> canonical = Canonical(destination, "");
  if (!canonical.ok()) return done(canonical.status());
  if (absl::Status status = CheckScope(scope); !status.ok()) return done(status);
  Handle draft = {.container = canonical->container,
                  .name = absl::StrCat("draft ", absl::Hex(NewId())),
                  .kind = canonical->kind,
                  .scope = scope};
  Create(std::move(draft), *std::move(canonical), std::move(create), std::move(origin),
         std::move(done));
}

void ResourceManager::CommitDraft(const Handle& handle, bool keep_existing, Origin origin,
                                  OpenCallback done) {
  auto opened = std::make_shared<Opened>();
  auto planner = [this, opened, handle, keep_existing](Catalog::Update& update, WritePlan& plan) {
    TY_ASSIGN_OR_RETURN(const EntryPtr draft, FindEntry(handle));
    if (!draft->destination) return Invalid("expected a draft, got %s", draft->handle.ToString());
    const Handle& destination = *draft->destination;
    const EntryPtr existing = catalog_->Find(destination);
    TY_RETURN_IF_ERROR(CheckPin(destination, existing));
    update.removed.push_back(draft);
    if (existing != nullptr && keep_existing) {
      *opened = {existing};
      return absl::OkStatus();
    }
    if (existing != nullptr) {
      TY_RETURN_IF_ERROR(existing->resource->CheckReplacement(*draft->resource));
      update.removed.push_back(existing);
    } else if (destination.scope != 0) {
      TY_RETURN_IF_ERROR(CheckScope(destination.scope));
    }
    // The incarnation carries over, so that pinned handles follow an import. The new entry takes
    // the place of the draft's, so it needs no further room.
    TY_ASSIGN_OR_RETURN(
        update.added,
        MakeEntry(existing != nullptr ? existing->handle : destination, draft->resource,
                  std::nullopt, {.budget = plan.allocator().budget, .overdraw = true}));
    *opened = {update.added, /*created=*/existing == nullptr};
    return absl::OkStatus();
  };
  UpdateCatalog(kAlwaysOnPool, std::move(planner), std::move(origin),
                Deliver(opened, std::move(done)));
}

std::vector<ResourceInfo> ResourceManager::ListResources(const std::string& container,
                                                         const Handle& after, size_t limit) const {
  Handle start = {after.container, after.name, after.kind + '\0'};
  if (start.container < container) start = {.container = container};
  std::vector<EntryPtr> entries;
  catalog_->Visit(start, [&](const EntryPtr& entry) {
    if (entry->handle.scope != 0) return false;
    if (!container.empty() && entry->handle.container != container) return false;
    entries.push_back(entry);
    return entries.size() < limit;
  });
  std::vector<ResourceInfo> infos;
  infos.reserve(entries.size());
  for (const EntryPtr& entry : entries) infos.push_back(Describe(*entry));
  return infos;
}

std::vector<ContainerInfo> ResourceManager::ListContainers(const std::string& after,
                                                           size_t limit) const {
  std::vector<EntryPtr> entries;
  size_t count = 0;
  catalog_->Visit({.container = after + '\0'}, [&](const EntryPtr& entry) {
    if (entry->handle.scope != 0) return false;
    if (entries.empty() || entries.back()->handle.container != entry->handle.container) ++count;
    if (count > limit) return false;
    entries.push_back(entry);
    return true;
  });
  std::vector<ContainerInfo> containers;
  for (const EntryPtr& entry : entries) {
    const std::string& name = entry->handle.container;
    if (containers.empty() || containers.back().name != name) containers.push_back({name});
    ++containers.back().resource_count;
    containers.back().bytes += entry->resource->Describe().bytes;
  }
  return containers;
}

ResourceInfo Describe(const Entry& entry) {
  ResourceInfo info = entry.resource->Describe();
  info.handle = entry.handle;
  return info;
}

}  // namespace tensoryard
