// A staging map's tuples, and the effects that change them.
#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <utility>
#include <vector>

#include "resources/commit/effect.h"
#include "resources/staging/staging_spec.h"

namespace tensoryard {

// The numbers are stored.
enum class TupleState { kIncomplete = 1, kReady = 2, kLeased = 3, kFailed = 4 };

// "incomplete", "ready", "leased" or "failed".
absl::string_view TupleStateName(TupleState state);
absl::StatusOr<TupleState> TupleStateFromName(absl::string_view name);

struct Component {
  Component(int64_t index, Tensor value);

  int64_t index;
  Tensor value;
  int64_t bytes;  // As TensorFlow counts: a string is 24 bytes and its length.
};

// A key has room for one incomplete tuple, and beside it for one in any other state.
struct TupleKey {
  int64_t key = 0;
  bool is_complete = false;

  auto operator<=>(const TupleKey&) const = default;  // NOLINT(modernize-use-nullptr)
};

// Never changes once a map holds it, so readers and snapshots simply share it.
struct Tuple {
  TupleKey tuple_key() const { return {key, state != TupleState::kIncomplete}; }
  // Ready tuples go out in the order of this.
  std::pair<int64_t, int64_t> place() const { return {order, key}; }
  // Null if it has not been put yet, or has been unstaged on its own.
  const Component* Find(int64_t index) const;
  std::vector<int64_t> Missing(int64_t width) const;
  int64_t bytes() const;
  // Roughly what the map spends on it beyond its elements.
  int64_t overhead() const { return 320 + 224 * std::ssize(components); }

  int64_t key = 0;
  TupleState state = TupleState::kIncomplete;
  int64_t order = 0;     // 0 in an ordered map. Otherwise it counts completions, from 1.
  int64_t attempts = 0;  // How often it has been leased.
  int64_t lease = 0;     // Both only while it is leased.
  Micros term{0};
  std::vector<Component> components;  // By index, and never empty.
};
using TuplePtr = std::shared_ptr<const Tuple>;

// An incomplete tuple of `values`, if they are the spec's components `indices`.
absl::StatusOr<Tuple> MakeTuple(const StagingSpec& spec, int64_t key,
                                absl::Span<const int64_t> indices, TensorList values);
// RESOURCE_EXHAUSTED if no map of that spec could ever hold it, or no reply could.
absl::Status CheckTupleFits(const StagingSpec& spec, const Tuple& tuple, int64_t max_reply_bytes);

// Takes one tuple out, puts one in, or both under one key.
struct Edit {
  TuplePtr before;
  TuplePtr after;
};

// The leases that ended in anything but an acknowledgement: half-open ranges of ids, in order.
using LeaseRanges = std::vector<std::pair<int64_t, int64_t>>;

// All that a map remembers besides its tuples.
struct StagingCounters {
  int64_t last_order = 0;
  int64_t next_lease = 1;
  int64_t expired = 0;
  bool closed = false;
};

struct StagingEffect final : Effect {
  // The numbers are stored.
  enum class Type : uint32_t { kEdits = 1, kExpiry = 2, kClear = 3, kClose = 4, kCounters = 5 };

  explicit StagingEffect(Type type = Type::kEdits) : type(type) {}

  Type type;
  // No two touch one slot. In kExpiry, each that ends an incomplete tuple counts as expired.
  std::vector<Edit> edits;
  // These two are for kCounters, the last effect of a snapshot.
  StagingCounters counters;
  LeaseRanges revoked;
  std::shared_ptr<void> displaced;
};

// A map in numbers.
struct StagingTotals : StagingCounters {
  int64_t count(TupleState state) const { return counts[static_cast<size_t>(state)]; }
  void Apply(const StagingEffect& effect);

  std::array<int64_t, 5> counts = {};
  int64_t bytes = 0;  // Of all but the failed.
  int64_t failed_bytes = 0;
  int64_t overhead = 0;

 private:
  void Count(const Tuple& tuple, int64_t sign);
};

}  // namespace tensoryard
