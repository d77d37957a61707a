#include "resources/resource_manager.h"

#include <algorithm>
#include <thread>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "base/await.h"
#include "resources/names.h"

namespace tensoryard {
namespace {

// Enough for an entry and an empty resource, each with a copy of the longest possible name.
constexpr int64_t kEntryBytes = 4096;

// A cost that keeps a write from running inline. Freeing or comparing a resource takes time in
// proportion to its size.
constexpr int64_t kAlwaysOnPool = kMaxInlineBytes + 1;

absl::Status Missing(const Handle& handle) {
  return Error(absl::StatusCode::kNotFound, "%s does not exist", handle.ToString());
}

// Fails if `wanted` is pinned to an incarnation other than that of `entry`, which may be null.
absl::Status CheckPin(const Handle& wanted, const EntryPtr& entry) {
  if (wanted.incarnation == 0) return absl::OkStatus();
  if (entry == nullptr) return Missing(wanted);
  if (entry->handle.incarnation == wanted.incarnation) return absl::OkStatus();
  return Error(absl::StatusCode::kNotFound,
               "%s was deleted, and another has its name now; open it again", wanted.ToString());
}

// Returns a write's callback, which passes `done` the write's error or else the value that its
// planner left in `result`.
template <typename T>
Callback<absl::Status> Deliver(std::shared_ptr<T> result, Callback<absl::StatusOr<T>> done) {
  return [result = std::move(result), done = std::move(done)](const absl::Status& status) {
    done(status.ok() ? absl::StatusOr<T>(std::move(*result)) : status);
  };
}

}  // namespace

absl::StatusOr<EntryPtr> MakeEntry(Handle handle, std::shared_ptr<Resource> resource,
                                   std::optional<Handle> destination, const Allocator& allocator) {
  TY_ASSIGN_OR_RETURN(Reservation memory,
                      resource->Named(allocator.For(handle.container).Reserve(kEntryBytes)));
  if (handle.incarnation == 0) handle.incarnation = NewId();
  return std::make_shared<const Entry>(
      Entry{std::move(handle), std::move(resource), std::move(destination), std::move(memory)});
}

ResourceManager::ResourceManager(MemoryBudget& budget, int thread_count, EffectLog* log,
                                 Durability default_durability)
    : budget_(budget),
      catalog_(std::make_shared<Catalog>(default_durability)),
      timer_(pool_),
      ledger_(budget, pool_),
      feed_(budget),
      committer_(budget, pool_, timer_, ledger_, log),
      pool_(thread_count) {
  committer_.Observe([this](const Change& change) { feed_.Record(change); });
}

absl::StatusOr<EntryPtr> ResourceManager::FindEntry(const Handle& handle,
                                                    absl::string_view kind) const {
  TY_ASSIGN_OR_RETURN(const Handle wanted, Canonical(handle, kind));
  if (wanted.scope == 0) TY_RETURN_IF_ERROR(catalog_->CheckOpen(wanted.container));
  EntryPtr found;
  if (!wanted.kind.empty()) {
    found = catalog_->Follow(wanted);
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
  if (found == nullptr && wanted.scope != 0 && !IsOpen(wanted.scope)) {
    return Error(
        absl::StatusCode::kNotFound,
        "%s was private, and went with its client's connection or a restart of the daemon; "
        "an import that it belonged to has changed nothing, and can be started again",
        wanted.ToString());
  }
  if (found == nullptr) return Missing(wanted);
  TY_RETURN_IF_ERROR(CheckPin(wanted, found));
  return found;
}

void ResourceManager::UpdateCatalog(int64_t cost_bytes, CatalogPlanner planner, Origin origin,
                                    Callback<absl::Status> done) {
  struct Turnover {
    absl::flat_hash_set<std::shared_ptr<Resource>> ended;
    std::vector<std::shared_ptr<Resource>> started;
  };
  auto turnover = std::make_shared<Turnover>();
  auto plan = [this, turnover, planner = std::move(planner)](WritePlan& plan) {
    if (!plan.changes().empty()) return plan.Postpone();
    auto update = std::make_unique<Catalog::Update>();
    TY_RETURN_IF_ERROR(planner(*update, plan));
    for (const EntryPtr& entry : update->removed) turnover->ended.insert(entry->resource);
    for (const EntryPtr& entry : update->added) {
      turnover->ended.erase(entry->resource);
      if (!entry->destination && (has_upkeep_ || !entry->is_shared()))
        turnover->started.push_back(entry->resource);
    }
    if (!update->added.empty() || !update->removed.empty() || update->settings ||
        update->carries_receipts) {
      plan.Add(catalog_, std::move(update));
    }
    return absl::OkStatus();
  };
  auto finish = [this, turnover, done = std::move(done)](const absl::Status& status) {
    if (status.ok()) {
      for (const auto& resource : turnover->ended) committer_.Retire(*resource);
      for (const auto& resource : turnover->started) committer_.StartUpkeep(resource);
    }
    *turnover = {};  // Free the deleted resources before the caller is answered.
    done(status);
  };
  committer_.Submit({.targets = {catalog_}, .cost_bytes = cost_bytes, .plan = std::move(plan)},
                    std::move(origin), std::move(finish));
}

void ResourceManager::SetUpkeep(bool is_on) {
  has_upkeep_ = is_on;
  for (const EntryPtr& entry : catalog_->EntriesOf(0))
    is_on ? committer_.StartUpkeep(entry->resource) : committer_.StopUpkeep(entry->resource);
}

void ResourceManager::Flush() {
  // A primary that has lost its standbys or its lease may be unable to write at all.
  const Instant deadline = Now() + std::chrono::seconds(2);
  if (!has_upkeep_) return;
  const std::vector<EntryPtr> entries = catalog_->EntriesOf(0);
  for (const EntryPtr& entry : entries) entry->resource->StartFlush();
  for (const EntryPtr& entry : entries) {
    while (entry->resource->is_flushing() && !entry->resource->is_retired() && Now() < deadline)
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
}

void ResourceManager::Replay(std::unique_ptr<Catalog::Update> update) {
  absl::flat_hash_set<std::shared_ptr<Resource>> ended;
  for (const EntryPtr& entry : update->removed) ended.insert(entry->resource);
  for (const EntryPtr& entry : update->added) ended.erase(entry->resource);
  WritePlan plan({.budget = &budget_});
  plan.Add(catalog_, std::move(update));
  Committer::Replay(plan, 0);
  for (const auto& resource : ended) committer_.Retire(*resource);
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
                             Origin origin, OpenCallback done, bool is_for_commit) {
  if (!origin.may_create.ok()) {
    return done(Annotate(origin.may_create, handle.ToString() + " does not exist"));
  }
  auto opened = std::make_shared<Opened>();
  auto planner = [this, opened, handle = std::move(handle), destination = std::move(destination),
                  is_for_commit,
                  create = std::move(create)](Catalog::Update& update, WritePlan& plan) {
    opened->entry = catalog_->Find(handle);
    if (opened->entry != nullptr) return absl::OkStatus();
    if (handle.scope != 0 && !is_for_commit) TY_RETURN_IF_ERROR(CheckScope(handle.scope));
    // A read's temporary resources may go up to twice the limit, just as reads may use the spare
    // room in memory. Undoing a restore, which has more than all of that room, has no limit.
    const double share = plan.allocator().share_of_spare;
    if (share <= 1 && catalog_->entry_count() / (share == 1 ? 2 : 1) >= max_resources_) {
      return Error(
          absl::StatusCode::kResourceExhausted,
          "%s cannot be created: the daemon holds %d resources, which is its --max-resources",
          destination.value_or(handle).ToString(), max_resources_);
    }
    plan.ChargeTo(handle.container);
    TY_ASSIGN_OR_RETURN(auto resource, create(destination.value_or(handle), plan));
    TY_ASSIGN_OR_RETURN(update.added.emplace_back(),
                        MakeEntry(handle, std::move(resource), destination, plan.allocator()));
    *opened = {update.added.back(), /*created=*/true};
    plan.SetResult({opened->entry->handle});
    return absl::OkStatus();
  };
  UpdateCatalog(0, std::move(planner), std::move(origin), Deliver(opened, std::move(done)));
}

void ResourceManager::Delete(const Handle& handle, Origin origin, DeleteCallback done) {
  auto planner = [this, handle](Catalog::Update& update, WritePlan& plan) {
    TY_ASSIGN_OR_RETURN(EntryPtr entry, FindEntry(handle));
    update.removed.push_back(std::move(entry));
    plan.SetResult({Tensor::Scalar<int64_t>(1)});
    return absl::OkStatus();
  };
  UpdateCatalog(kAlwaysOnPool, std::move(planner), std::move(origin),
                Deliver(std::make_shared<int64_t>(1), std::move(done)));
}

absl::StatusOr<EntryPtr> ResourceManager::PlanRename(const Handle& handle, const std::string& name,
                                                     Catalog::Update& update) const {
  TY_ASSIGN_OR_RETURN(const EntryPtr entry, FindEntry(handle));
  if (entry->handle.scope != 0)
    return Invalid("%s is private, so it cannot be renamed", entry->handle.ToString());
  if (entry->handle.name == name) return entry;
  Handle renamed = entry->handle;
  renamed.name = name;
  TY_RETURN_IF_ERROR(Canonical(renamed, "").status());
  if (catalog_->Find(renamed) != nullptr) {
    return entry->resource->Fail(absl::StatusCode::kAlreadyExists,
                                 "it cannot be renamed, since %s exists", renamed.ToString());
  }
  update.is_rename = true;
  update.removed.push_back(entry);
  // The new entry takes the place of the old one, so it needs no further room.
  TY_ASSIGN_OR_RETURN(
      update.added.emplace_back(),
      MakeEntry(renamed, entry->resource, std::nullopt, {.budget = &budget_, .overdraw = true}));
  return update.added.back();
}

void ResourceManager::Rename(const Handle& handle, std::string name, Origin origin,
                             OpenCallback done) {
  auto opened = std::make_shared<Opened>();
  auto planner = [this, opened, handle, name = std::move(name)](Catalog::Update& update,
                                                                WritePlan& plan) {
    TY_ASSIGN_OR_RETURN(opened->entry, PlanRename(handle, name, update));
    plan.SetResult({opened->entry->handle});
    return absl::OkStatus();
  };
  UpdateCatalog(0, std::move(planner), std::move(origin), Deliver(opened, std::move(done)));
}

void ResourceManager::SubmitBetweenImports(Write write, Origin origin,
                                           Callback<absl::Status> done) {
  const auto& resource = static_cast<const Resource&>(*write.targets.front());
  write.targets.push_back(catalog_);
  write.plan = [this, &resource, plan_write = std::move(write.plan)](WritePlan& plan) {
    const EntryPtr entry = catalog_->Find(resource.handle());
    if (entry != nullptr && entry->resource.get() == &resource) return plan_write(plan);
    return resource.Fail(absl::StatusCode::kUnavailable, "it has just been replaced or deleted");
  };
  committer_.Submit(std::move(write), std::move(origin), std::move(done));
}

void ResourceManager::DeleteAll(std::function<std::vector<EntryPtr>()> list, Origin origin,
                                DeleteCallback done) {
  auto count = std::make_shared<int64_t>(0);
  auto planner = [count, list = std::move(list)](Catalog::Update& update, WritePlan& plan) {
    update.removed = list();
    *count = update.removed.size();
    plan.SetResult({Tensor::Scalar(*count)});
    return absl::OkStatus();
  };
  UpdateCatalog(kAlwaysOnPool, std::move(planner), std::move(origin),
                Deliver(count, std::move(done)));
}

absl::Status ResourceManager::UpdateCatalogAndWait(int64_t cost_bytes,
                                                   const CatalogPlanner& planner) {
  return Await<absl::Status>(
      [&](const auto& done) { UpdateCatalog(cost_bytes, planner, {}, done); });
}

absl::StatusOr<EntryPtr> ResourceManager::AddDraft(const std::shared_ptr<Resource>& resource,
                                                   uint64_t scope, const std::string& name,
                                                   const Origin& origin) {
  const auto given = [&](const Handle&, WritePlan&) { return resource; };
  TY_ASSIGN_OR_RETURN(const Opened draft, Await<absl::StatusOr<Opened>>([&](const auto& done) {
                        CreateDraft(resource->handle(), scope, given, origin, done, name);
                      }));
  return draft.entry;
}

void ResourceManager::ResetContainer(const std::string& container, Origin origin,
                                     DeleteCallback done) {
  if (absl::Status status = CheckContainerName(container); !status.ok()) return done(status);
  DeleteAll([this, container] { return catalog_->NamedIn(container); }, std::move(origin),
            std::move(done));
}

absl::StatusOr<int64_t> ResourceManager::DeletedCount(const Receipt& receipt) {
  const Tensor* count = receipt.results.empty() || receipt.results.front().outputs.empty()
                            ? nullptr
                            : std::get_if<Tensor>(&receipt.results.front().outputs.front());
  if (count == nullptr || count->dtype() != DType::kInt64 || count->rank() != 0) {
    return Invalid("request %d of this client was not a deletion", receipt.id.sequence);
  }
  return count->values<int64_t>()[0];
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
  // Any creation that saw the scope open is ahead of this deletion in the catalog's queue, so its
  // resource is deleted too.
  DeleteAll([this, scope] { return catalog_->EntriesOf(scope); }, {},
            [](const absl::StatusOr<int64_t>&) {});
}

bool ResourceManager::IsOpen(uint64_t scope) const {
  const MutexLock lock(scopes_mu_);
  return open_scopes_.contains(scope);
}

absl::Status ResourceManager::CheckScope(uint64_t scope) const {
  if (IsOpen(scope)) return absl::OkStatus();
  return Error(absl::StatusCode::kFailedPrecondition,
               "scope %d is not open; its OpenScope call has ended", scope);
}

void ResourceManager::CreateDraft(const Handle& destination, uint64_t scope, Factory create,
                                  Origin origin, OpenCallback done, std::string name) {
  absl::StatusOr<Handle> canonical = Canonical(destination, "");
  if (!canonical.ok()) return done(canonical.status());
  // Clients cannot name their drafts, so a scope id from the network is never accepted as a commit
  // scope.
  const bool is_for_commit = !name.empty() && IsCommitScope(scope);
  if (absl::Status status = CheckScope(scope); !status.ok() && !is_for_commit) return done(status);
  if (name.empty()) name = absl::StrCat("draft ", absl::Hex(NewId()), SuffixBeside(*canonical));
  Handle draft = {.container = canonical->container,
                  .name = std::move(name),
                  .kind = canonical->kind,
                  .scope = scope};
  Create(std::move(draft), *std::move(canonical), std::move(create), std::move(origin),
         std::move(done), is_for_commit);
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
      plan.SetResult({existing->handle});
      return absl::OkStatus();
    }
    if (existing != nullptr) {
      TY_RETURN_IF_ERROR(existing->resource->CheckImport(*draft->resource));
      update.removed.push_back(existing);
    } else if (destination.scope != 0) {
      TY_RETURN_IF_ERROR(CheckScope(destination.scope));
    }
    // The incarnation carries over, so that pinned handles follow an import. The new entry takes
    // the place of the draft's, so it needs no further room.
    TY_ASSIGN_OR_RETURN(
        update.added.emplace_back(),
        MakeEntry(existing != nullptr ? existing->handle : destination, draft->resource,
                  std::nullopt, {.budget = plan.allocator().budget, .overdraw = true}));
    *opened = {update.added.back(), /*created=*/existing == nullptr};
    plan.SetResult({opened->entry->handle});
    return absl::OkStatus();
  };
  UpdateCatalog(kAlwaysOnPool, std::move(planner), std::move(origin),
                Deliver(opened, std::move(done)));
}

}  // namespace tensoryard
