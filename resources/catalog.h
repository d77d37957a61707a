#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <tuple>
#include <vector>

#include "absl/container/btree_map.h"
#include "absl/container/btree_set.h"
#include "resources/commit/effect.h"
#include "resources/resource.h"

namespace tensoryard {

// The scope of drafts that all shards of a cluster swap in together. No call keeps it open: its
// drafts outlast a restart and a failover, until etcd says what becomes of them.
inline uint64_t NewCommitScope() { return NewId() | uint64_t{1} << 63; }
inline bool IsCommitScope(uint64_t scope) { return scope >> 63 != 0; }

// A resource under its name.
struct Entry {
  // Whether it is, or as a draft may become, part of its container's shared state.
  bool is_shared() const { return resource->handle().scope == 0; }

  // Canonical, and pinned to the entry's incarnation.
  Handle handle;
  std::shared_ptr<Resource> resource;
  // For a draft: where committing puts it. Pinned if it may only replace that incarnation.
  std::optional<Handle> destination;
  // For the entry itself, so that empty resources are not free.
  Reservation memory;
};
using EntryPtr = std::shared_ptr<const Entry>;

// What a container has in place of the daemon's defaults.
struct ContainerSettings {
  std::optional<Durability> durability;
  // Set if it holds stored data though the daemon's default is `memory`. Lasts for one run.
  bool kept_journaled = false;
};

// Which names are bound to which resources, and the containers' settings. Thread-safe.
class Catalog final : public EffectTarget {
 public:
  struct SettingsChange {
    std::string container;
    ContainerSettings settings;
    // For the log: whether what it has stored of the container is void, and which of its spools
    // becomes the container's history.
    bool clears_log = false;
    uint64_t promoted_spool = 0;
  };

  struct Update final : Effect {
    std::vector<EntryPtr> removed;
    std::vector<EntryPtr> added;  // Their names are free once `removed` is gone.
    std::optional<SettingsChange> settings;
    // It changes nothing, and is logged for the receipts that come with it.
    bool carries_receipts = false;
  };

  explicit Catalog(Durability default_durability) : default_durability_(default_durability) {}

  Durability default_durability() const { return default_durability_; }
  Durability DurabilityOf(const std::string& container) const;
  ContainerSettings SettingsOf(const std::string& container) const;
  size_t settings_count() const;
  // Private ones included.
  size_t entry_count() const;
  // Of up to `limit` containers that have some and sort after `after`.
  absl::btree_map<std::string, ContainerSettings> ListSettings(const std::string& after = "",
                                                               size_t limit = SIZE_MAX) const;

  // The shared entries of one container, or with "" of all, drafts included.
  std::vector<EntryPtr> SharedEntries(const std::string& container) const;

  std::vector<EntryPtr> EntriesOf(uint64_t scope) const;

  // The entry with this scope, container, name and kind, or null.
  EntryPtr Find(const Handle& handle) const;

  // Visits entries ordered by scope, container, name and kind, from `start` until `visit` returns
  // false. `visit` runs under the read lock.
  void Visit(const Handle& start, const std::function<bool(const EntryPtr&)>& visit) const;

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
};

}  // namespace tensoryard
