// The catalog: the map from names to resources, and each container's settings.
#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <tuple>
#include <vector>

#include "absl/container/btree_map.h"
#include "absl/container/btree_set.h"
#include "resources/commit/effect.h"
#include "resources/resource.h"

namespace tensoryard {

// A commit scope holds the drafts that all shards of a cluster swap in together. Unlike other
// scopes, no call keeps it open: its drafts survive a restart and a failover, until etcd says
// whether to swap them in or drop them.
inline uint64_t NewCommitScope() { return NewId() | uint64_t{1} << 63; }
inline bool IsCommitScope(uint64_t scope) { return scope >> 63 != 0; }

// Binds a name to a resource.
struct Entry {
  // Whether the resource is part of its container's shared state, or is a draft that may become so.
  bool is_shared() const { return resource->is_shared(); }

  // Canonical, and pinned to the entry's incarnation.
  Handle handle;
  std::shared_ptr<Resource> resource;
  // For a draft: the name that it gets when it is committed. If this handle is pinned, the draft
  // may replace only that incarnation.
  std::optional<Handle> destination;
  // Memory reserved for the entry itself, so that empty resources count toward the limit too.
  Reservation memory;
};
using EntryPtr = std::shared_ptr<const Entry>;

// A container's overrides of the daemon's defaults.
struct ContainerSettings {
  std::optional<Durability> durability;
  // Set if recovery found stored data for the container although the daemon's default is `memory`.
  // The container then stays journaled. This flag is not stored.
  bool kept_journaled = false;
};

// Maps names to resources, and holds the containers' settings. A name is a scope, a container, a
// resource name and a kind; scope 0 holds the shared resources.
//
// Like a resource, the catalog changes only by applying effects (Update), which the ResourceManager
// plans. Thread-safe: reads take the shared lock, and so wait only while an Update is applied.
class Catalog final : public EffectTarget {
 public:
  struct SettingsChange {
    std::string container;
    ContainerSettings settings;
    // Instructions for recovery. `clears_log` voids all that is stored of the container so far.
    // `promoted_spool` names the spool (see DurableLog) whose records become its stored data.
    bool clears_log = false;
    uint64_t promoted_spool = 0;
  };

  struct Update final : Effect {
    std::vector<EntryPtr> removed;
    std::vector<EntryPtr> added;  // May reuse the names of `removed`.
    std::optional<SettingsChange> settings;
    // If set, the update is logged even though it changes nothing, to store its receipts.
    bool carries_receipts = false;
    bool is_rename = false;
  };

  explicit Catalog(Durability default_durability) : default_durability_(default_durability) {}

  Durability default_durability() const { return default_durability_; }
  Durability DurabilityOf(const std::string& container) const;
  ContainerSettings SettingsOf(const std::string& container) const;
  size_t settings_count() const;
  // Counts private entries too.
  size_t entry_count() const;
  // The settings of the containers that have settings and sort after `after`.
  absl::btree_map<std::string, ContainerSettings> ListSettings(const std::string& after = "") const;

  // The entries of `container` that have a shared name.
  std::vector<EntryPtr> NamedIn(const std::string& container) const;
  // The shared entries of `container`, drafts included. "" stands for all containers.
  std::vector<EntryPtr> SharedEntries(const std::string& container) const;

  std::vector<EntryPtr> EntriesOf(uint64_t scope) const;

  // The entry with this scope, container, name and kind, or null.
  EntryPtr Find(const Handle& handle) const;
  // Like Find, but if `handle` is pinned to a resource that has been renamed, gives that resource.
  EntryPtr Follow(const Handle& handle) const;

  // For each of `drafts`, the incarnation that it is to take over so that pinned handles follow it,
  // or 0. That is the one that it was backed up from, whatever its name is by now, or else the one
  // that has the draft's name. The draft must pass CheckReplacement.
  std::vector<uint64_t> InheritedIncarnations(const std::vector<EntryPtr>& drafts) const;

  // Visits entries ordered by scope, container, name and kind, from `start` until `visit` returns
  // false. `visit` runs under the read lock.
  void Visit(const Handle& start, const std::function<bool(const EntryPtr&)>& visit) const;

  // A container is *closed* while a restore replaces it in place. Its shared resources can then be
  // neither found nor written, and CheckOpen is UNAVAILABLE. The journal does not record this.
  void SetClosed(std::set<std::string, std::less<>> containers);
  bool has_closed() const { return has_closed_; }
  absl::Status CheckOpen(absl::string_view container) const;

 private:
  struct ByName {
    using is_transparent = void;

    static auto Key(const Handle& h) { return std::tie(h.scope, h.container, h.name, h.kind); }
    static auto Key(const EntryPtr& entry) { return Key(entry->handle); }
    bool operator()(const auto& a, const auto& b) const { return Key(a) < Key(b); }
  };

  void Apply(Effect& effect) override ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);

  const Durability default_durability_;
  absl::btree_map<std::string, ContainerSettings> settings_ ABSL_GUARDED_BY(mu_);
  absl::btree_set<EntryPtr, ByName> entries_ ABSL_GUARDED_BY(mu_);
  // The entries with shared names, by container and incarnation. The keys point into the entries.
  absl::btree_map<std::pair<absl::string_view, uint64_t>, EntryPtr> incarnations_
      ABSL_GUARDED_BY(mu_);

  mutable Mutex closed_mu_;
  std::set<std::string, std::less<>> closed_ ABSL_GUARDED_BY(closed_mu_);
  std::atomic<bool> has_closed_ = false;
};

}  // namespace tensoryard
