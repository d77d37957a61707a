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

// Creates, finds, lists and deletes resources of every kind. Thread-safe.
//
// Methods that take a callback call it once, possibly before they return. Every such call must
// have finished before the manager is destroyed.
class ResourceManager {
 public:
  // Makes the resource that will go by `handle`. It may add the resource's first effects to `plan`.
  using Factory = std::function<absl::StatusOr<std::shared_ptr<Resource>>(const Handle& handle,
                                                                          WritePlan& plan)>;
  struct Opened {
    EntryPtr entry;
    bool created = false;
  };
  using OpenCallback = Callback<absl::StatusOr<Opened>>;
  // Fills in an update of the catalog, which no other comes before.
  using CatalogPlanner = std::function<absl::Status(Catalog::Update&, WritePlan&)>;
  // Gets the number of resources that were deleted.
  using DeleteCallback = Callback<absl::StatusOr<int64_t>>;

  // `log` may be null. It and `budget` must outlive the manager.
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

  // No resource is created beside this many, private ones included. For before any other use.
  void LimitResources(size_t count) { max_resources_ = count; }

  // NOT_FOUND if there is none. A non-empty `kind` is required of the handle; with neither, the
  // name must belong to just one kind.
  absl::StatusOr<EntryPtr> FindEntry(const Handle& handle, absl::string_view kind = "") const;

  template <typename Kind>
  absl::StatusOr<std::shared_ptr<Kind>> Find(const Handle& handle) const {
    TY_ASSIGN_OR_RETURN(const EntryPtr entry, FindEntry(handle, Kind::kKind));
    return std::static_pointer_cast<Kind>(entry->resource);
  }

  // Of racing callers, one runs `create` and all get its resource. `handle` must have a kind. A
  // pinned handle never creates.
  void FindOrCreate(const Handle& handle, Factory create, Origin origin, OpenCallback done);

  void Delete(const Handle& handle, Origin origin, DeleteCallback done);
  void ResetContainer(const std::string& container, Origin origin, DeleteCallback done);
  // What either of them gave, from the receipt that it earned.
  static absl::StatusOr<int64_t> DeletedCount(const Receipt& receipt);

  // A scope owns the resources whose handles name it. They are unlisted, and closing frees them.
  uint64_t OpenScope();
  void CloseScope(uint64_t scope);
  bool IsOpen(uint64_t scope) const;

  // A draft is a private resource that is filled over many requests and then takes the name
  // `destination` in one step. If that is pinned, only its incarnation can be replaced. Without
  // a `name` for the draft itself, it gets a new one.
  void CreateDraft(const Handle& destination, uint64_t scope, Factory create, Origin origin,
                   OpenCallback done, std::string name = "");
  // With `keep_existing`, a resource that already has the name stays and the draft is dropped.
  void CommitDraft(const Handle& draft, bool keep_existing, Origin origin, OpenCallback done);

  // Leaves `container` with these drafts, each at its destination, and nothing else. One that may
  // replace the resource of its name takes over its incarnation. `result` is for the receipt.
  void ReplaceContainer(const std::string& container, std::vector<Handle> drafts, Outputs result,
                        Origin origin, Callback<absl::Status> done);

  // An update must concern one container, unless it only removes private entries.
  void UpdateCatalog(int64_t cost_bytes, CatalogPlanner planner, Origin origin,
                     Callback<absl::Status> done);

  // A standby's shared resources change only by what it is sent, so they get no upkeep until it is
  // promoted. No shared resource may be created during this call.
  void SetUpkeep(bool is_on);
  // Applies an update that has been logged by other means, or need not be.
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
  // Deletes the run of entries from `start` on for which `matches` holds.
  void DeleteRange(Handle start, std::function<bool(const Handle&)> matches, Origin origin,
                   DeleteCallback done);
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
  ThreadPool pool_;  // Last, so that its tasks finish while the rest still exists.
};

// `handle` is given an incarnation if it has none.
absl::StatusOr<EntryPtr> MakeEntry(Handle handle, std::shared_ptr<Resource> resource,
                                   std::optional<Handle> destination, const Allocator& allocator);

// What the resource says of itself, under the entry's handle.
ResourceInfo Describe(const Entry& entry);

}  // namespace tensoryard
