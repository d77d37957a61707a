#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <tuple>
#include <vector>

#include "absl/container/btree_set.h"
#include "resources/effect.h"
#include "resources/resource.h"

namespace tensoryard {

// A resource under its name.
struct Entry {
  // Canonical, and pinned to the entry's incarnation.
  Handle handle;
  std::shared_ptr<Resource> resource;
  // For a draft: where committing puts it. Pinned if it may only replace that incarnation.
  std::optional<Handle> destination;
  // For the entry itself, so that empty resources are not free.
  Reservation memory;
};
using EntryPtr = std::shared_ptr<const Entry>;

// Which names are bound to which resources. Thread-safe.
class Catalog final : public EffectTarget {
 public:
  struct Update final : Effect {
    std::vector<EntryPtr> removed;
    EntryPtr added;  // May be null. Its name is free once `removed` is gone.
  };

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

  absl::btree_set<EntryPtr, ByName> entries_ ABSL_GUARDED_BY(mu_);
};

}  // namespace tensoryard
