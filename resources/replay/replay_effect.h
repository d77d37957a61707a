// The effects that change a replay buffer, and the counters that they leave.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <vector>

#include "resources/commit/effect.h"
#include "resources/replay/item_store.h"

namespace tensoryard {

struct ReplayEffect;

// All that a replay buffer has besides its items and their priorities.
struct ReplayCounters {
  int64_t size() const { return end - first; }
  void Apply(const ReplayEffect& effect, int64_t capacity);

  int64_t KeyOf(int64_t serial) const;
  // The serial of the first item, held or yet to come, whose key is at least `key`.
  int64_t SerialFrom(int64_t key) const;
  // Nullopt unless the buffer has the item.
  std::optional<int64_t> SerialOf(int64_t key) const;

  // The items have the serials from `first` up to `end`.
  int64_t first = 0;
  int64_t end = 0;
  int64_t sampled = 0;      // Counted only with a `samples_per_insert`.
  double max_priority = 0;  // The highest that any item has had.
  // Keys go up with the serials, but jump ahead at a restore, so that no key is given twice. This
  // has the key of the serial at which each stretch without a jump starts.
  std::map<int64_t, int64_t> key_runs = {{0, 0}};
  std::vector<Shape> item_shapes = {};  // By component. The first add sets them.
};

struct ReplayEffect final : Effect {
  // These numbers are written to disk, so they must not change.
  enum class Type : uint32_t { kAdd = 1, kUpdate = 2, kCounters = 3 };

  explicit ReplayEffect(Type type) : type(type) {}

  int64_t count() const { return std::ssize(weights); }
  int64_t SerialAt(int64_t i) const { return type == Type::kAdd ? first + i : serials[i]; }

  Type type;
  int64_t first = 0;             // For kAdd: the first item's serial.
  TensorList batch;              // For kAdd.
  std::vector<int64_t> serials;  // For kUpdate.
  Tensor priorities;             // A float64 for each item that is added or updated.
  // For kCounters, which replaces all but `item_shapes`. It changes `first` and `end` only as the
  // first effect of a dump.
  ReplayCounters counters;

  // The planner prepares these, which are not stored. Apply leaves the dropped blocks in `blocks`.
  std::vector<double> weights;
  ItemStore::Blocks blocks;
};

}  // namespace tensoryard
