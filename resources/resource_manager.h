// The entry point to all of a daemon's resources.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <vector>

#include "absl/container/flat_hash_set.h"
#include "absl/status/statusor.h"
#include "base/thread_pool.h"
#include "resources/access/access.h"
#include "resources/catalog.h"
#include "resources/change_feed.h"
#include "resources/commit/committer.h"
#include "resources/resource.h"

namespace tensoryard {

// Creates, finds, lists and deletes resources of every kind. It owns the Catalog and all that
// writes need: the Committer, the RequestLedger, the ChangeFeed, the thread pool and the timer.
//
// Lookups and listings read the catalog directly. Every change of names is a write to the catalog,
// so such changes are ordered, logged and atomic like any other write. See Resource for the terms
// generation, incarnation and pinned, and OpenScope and CreateDraft for scopes and drafts.
//
// Thread-safe. A method that takes a callback calls it once, on any thread, possibly before the
// method returns. Every such call must have finished before the manager is destroyed.
class ResourceManager {
 public:
  // Makes the resource to be named `handle`. It may add the resource's first effects to `plan`.
  using Factory = std::function<absl::StatusOr<std::shared_ptr<Resource>>(const Handle& handle,
                                                                          WritePlan& plan)>;
  struct Opened {
    EntryPtr entry;
    bool created = false;
  };
  using OpenCallback = Callback<absl::StatusOr<Opened>>;
  // Fills in an update of the catalog. No earlier update is pending, so the catalog that the
  // planner reads is current.
  using CatalogPlanner = std::function<absl::Status(Catalog::Update&, WritePlan&)>;
  // Gets the number of resources that were deleted.
  using DeleteCallback = Callback<absl::StatusOr<int64_t>>;

  // `log` may be null. `log` and `budget` must outlive the manager.
  ResourceManager(MemoryBudget& budget, int thread_count, EffectLog* log = nullptr,
                  Durability default_durability = Durability::kMemory);
  ~ResourceManager() { timer_.Stop(); }

  MemoryBudget& budget() const { return budget_; }
  ThreadPool& pool() { return pool_; }
  Timer& timer() { return timer_; }
  Committer& committer() { return committer_; }
  RequestLedger& ledger() { return ledger_; }
  ChangeFeed& feed() { return feed_; }
  const Catalog& catalog() const { return *catalog_; }

  void SetClosed(std::set<std::string, std::less<>> containers) {
    catalog_->SetClosed(std::move(containers));
  }

  // Sets the maximum number of resources, private ones included. Call it before any other method.
  void LimitResources(size_t count) { max_resources_ = count; }

  // Finds the entry for `handle`, or returns NOT_FOUND. If `kind` is not empty, the handle must
  // have that kind or none. If neither gives a kind, only one resource may have the name.
  absl::StatusOr<EntryPtr> FindEntry(const Handle& handle, absl::string_view kind = "") const;

  template <typename Kind>
  absl::StatusOr<std::shared_ptr<Kind>> Find(const Handle& handle) const {
    TY_ASSIGN_OR_RETURN(const EntryPtr entry, FindEntry(handle, Kind::kKind));
    return std::static_pointer_cast<Kind>(entry->resource);
  }

  // Opens the resource, and creates it if it is missing. If callers race, one runs `create` and all
  // get that resource. `handle` must have a kind. A pinned handle never creates.
  void FindOrCreate(const Handle& handle, Factory create, Origin origin, OpenCallback done);

  void Delete(const Handle& handle, Origin origin, DeleteCallback done);
  void ResetContainer(const std::string& container, Origin origin, DeleteCallback done);
  // Gives a shared resource another name in its container. Pinned handles follow it. `handle` must
  // have a kind. ALREADY_EXISTS if the name is taken. The result is the resource's new entry.
  void Rename(const Handle& handle, std::string name, Origin origin, OpenCallback done);
  // The planner of Rename.
  absl::StatusOr<EntryPtr> PlanRename(const Handle& handle, const std::string& name,
                                      Catalog::Update& update) const;
  // Submits `write`, whose one target is a resource, so that no import replaces that resource at
  // the same time. UNAVAILABLE if one has replaced it already.
  void SubmitBetweenImports(Write write, Origin origin, Callback<absl::Status> done);
  // Reads the result of Delete or ResetContainer from its receipt, to answer a retry.
  static absl::StatusOr<int64_t> DeletedCount(const Receipt& receipt);

  // A scope owns the private resources whose handles carry its id. They appear in no listing, and
  // CloseScope deletes them.
  uint64_t OpenScope();
  void CloseScope(uint64_t scope);
  bool IsOpen(uint64_t scope) const;

  // Creates a draft: a private resource that is filled over many requests, and then takes the name
  // `destination` in one step. If `destination` is pinned, the draft can replace only that
  // incarnation. `name` is the draft's own name meanwhile, and is generated if empty.
  void CreateDraft(const Handle& destination, uint64_t scope, Factory create, Origin origin,
                   OpenCallback done, std::string name = "");
  // Makes `resource` a draft for the name in its handle. Blocks.
  absl::StatusOr<EntryPtr> AddDraft(const std::shared_ptr<Resource>& resource, uint64_t scope,
                                    const std::string& name = "", const Origin& origin = {});
  // Gives a draft its destination's name. With `keep_existing`, a resource that already has that
  // name stays and the draft is dropped.
  void CommitDraft(const Handle& draft, bool keep_existing, Origin origin, OpenCallback done);

  // Atomically replaces all resources of `container` with `drafts`, each at its destination. A
  // draft that passes CheckReplacement keeps the incarnation of the resource that it replaces.
  // `result` is stored in the request's receipt. Only with `is_in_place` may the container be
  // closed.
  void ReplaceContainer(const std::string& container, std::vector<Handle> drafts, bool is_in_place,
                        Outputs result, Origin origin, Callback<absl::Status> done);

  // Atomically puts `drafts` in place, as ReplaceContainer does, and deletes the resources that
  // `deleted` names, where they exist. All must be in one container.
  void ReplaceResources(std::vector<Handle> drafts, std::vector<Handle> deleted, Origin origin,
                        Callback<absl::Status> done);
  // Frees the memory of a closed container: replaces each resource by an empty one with the same
  // spec and incarnation, so that a restore can still tell which open handles should follow it. The
  // first of them gets the generation `mark`. Blocks.
  absl::Status EmptyContainer(const std::string& container, uint64_t mark);

  // Submits a write to the catalog. The update must concern a single container, unless it only
  // removes private entries.
  void UpdateCatalog(int64_t cost_bytes, CatalogPlanner planner, Origin origin,
                     Callback<absl::Status> done);
  absl::Status UpdateCatalogAndWait(int64_t cost_bytes, const CatalogPlanner& planner);

  // Turns the upkeep of shared resources (expiry, ending leases) on or off. It is off on a standby,
  // whose shared resources change only by the primary's effects. No shared resource may be created
  // during this call.
  void SetUpkeep(bool is_on);
  // Has all shared resources journal what reads have changed (see Resource::StartFlush), and waits
  // for that, but for a short time at most. Does nothing while upkeep is off.
  void Flush();
  // Applies `update` at once without logging it: the caller has logged it, or it needs no record.
  void Replay(std::unique_ptr<Catalog::Update> update);

  ContainerInfo DescribeContainer(const std::string& container) const;
  // Up to `limit` entries that sort after `after` and that `access` may read. An empty `container`
  // means all of them.
  std::vector<EntryPtr> ListEntries(const Access& access, const std::string& container,
                                    const Handle& after, size_t limit) const;
  std::vector<ResourceInfo> ListResources(const Access& access, const std::string& container,
                                          const Handle& after, size_t limit) const;
  std::vector<ContainerInfo> ListContainers(const Access& access, const std::string& after,
                                            size_t limit) const;

 private:
  void Create(Handle handle, std::optional<Handle> destination, Factory create, Origin origin,
              OpenCallback done, bool is_for_commit = false);
  // Deletes the entries that `list` returns when the deletion is planned.
  void DeleteAll(std::function<std::vector<EntryPtr>()> list, Origin origin, DeleteCallback done);
  // Adds to `update` that each of `drafts` takes its destination's name. The caller must remove the
  // entries that have those names now.
  absl::Status PlanPublishing(const std::vector<Handle>& drafts, Catalog::Update& update);
  absl::Status CheckScope(uint64_t scope) const;

  MemoryBudget& budget_;
  size_t max_resources_ = SIZE_MAX;
  std::atomic<bool> has_upkeep_ = true;
  const std::shared_ptr<Catalog> catalog_;
  mutable Mutex scopes_mu_;
  absl::flat_hash_set<uint64_t> open_scopes_ ABSL_GUARDED_BY(scopes_mu_);
  Timer timer_;
  RequestLedger ledger_;
  ChangeFeed feed_;
  Committer committer_;
  ThreadPool pool_;  // Declared last, so that its tasks finish while the other members still exist.
};

// Makes a catalog entry and reserves its memory. `handle` gets a new incarnation if it has none.
absl::StatusOr<EntryPtr> MakeEntry(Handle handle, std::shared_ptr<Resource> resource,
                                   std::optional<Handle> destination, const Allocator& allocator);

// The result of Resource::Describe, with the entry's handle filled in.
ResourceInfo Describe(const Entry& entry);

}  // namespace tensoryard
