// A staging map's tuples, and the effects that change them.
#pragma once

#include <array>
#include <bitset>
#include <cstdint>
#include <memory>
#include <utility>
#include <vector>

#include "resources/commit/effect.h"
#include "resources/staging/staging_spec.h"

namespace tensoryard {

// These numbers are written to disk, so they must not change.
enum class TupleState { kIncomplete = 1, kReady = 2, kLeased = 3, kFailed = 4 };

// "incomplete", "ready", "leased" or "failed".
absl::string_view TupleStateName(TupleState state);
absl::StatusOr<TupleState> TupleStateFromName(absl::string_view name);

// Stands for the group or the version of a tuple that has none.
inline constexpr int64_t kNoTag = INT64_MIN;

// A set of components, by their indices.
using ComponentSet = std::bitset<StagingSpec::kMaxComponents>;

// The incomplete tuples that a worker can fill.
struct Pattern {
  bool Matches(const ComponentSet& present) const {
    return (having & ~present).none() && (lacking & present).none();
  }

  bool operator==(const Pattern&) const = default;
  template <typename H>
  friend H AbslHashValue(H state, const Pattern& pattern) {
    return H::combine(std::move(state), pattern.having, pattern.lacking);
  }

  ComponentSet having;
  ComponentSet lacking;
};

struct Component {
  Component(int64_t index, Tensor value);

  int64_t index;
  Tensor value;
  int64_t bytes;  // As TensorFlow counts: a string is 24 bytes and its length.
};

// Identifies a tuple within a map. A key can have one incomplete tuple and, beside it, one complete
// (ready, leased or failed) tuple.
struct TupleKey {
  int64_t key = 0;
  bool is_complete = false;

  auto operator<=>(const TupleKey&) const = default;  // NOLINT(modernize-use-nullptr)
};

// One entry of a staging map. Immutable once a map holds it, so readers and dumps share it.
struct Tuple {
  TupleKey tuple_key() const { return {key, state != TupleState::kIncomplete}; }
  // Takes without a key get the ready tuples in ascending order of place().
  std::pair<int64_t, int64_t> place() const { return {order, key}; }
  // Null if component `index` has not been put yet, or has been taken on its own.
  const Component* Find(int64_t index) const;
  std::vector<int64_t> Missing(int64_t width) const;
  ComponentSet present() const;
  bool has_tags() const { return group != kNoTag || version != kNoTag; }
  int64_t bytes() const;
  // Roughly the memory that the map spends on this tuple beyond its tensors' elements.
  int64_t overhead() const { return 320 + 224 * std::ssize(components); }

  int64_t key = 0;
  TupleState state = TupleState::kIncomplete;
  // 0 in an ordered map. Otherwise it counts, from 1, the times that a tuple began or completed.
  int64_t order = 0;
  int64_t attempts = 0;  // How often it has been leased since it last gained a component.
  // The lease's id and its duration, or 0. A tuple that is leased to be filled stays kIncomplete.
  int64_t lease = 0;
  Micros lease_duration{0};
  std::vector<Component> components;  // By index, and never empty.
  int64_t group = kNoTag;
  int64_t version = kNoTag;
  bool failed_incomplete = false;  // Whether it is kFailed, and was kIncomplete before.
};
using TuplePtr = std::shared_ptr<const Tuple>;

// Makes a tuple in the state kIncomplete. Fails unless `values` match the spec's components
// `indices`.
absl::StatusOr<Tuple> MakeTuple(const StagingSpec& spec, int64_t key,
                                absl::Span<const int64_t> indices, TensorList values);
// RESOURCE_EXHAUSTED if the tuple exceeds the spec's whole memory_limit, or if a reply that holds
// it could exceed `max_reply_bytes`.
absl::Status CheckTupleFits(const StagingSpec& spec, const Tuple& tuple, int64_t max_reply_bytes);

// Removes `before` and inserts `after`. Either may be null; if both are set, they have the same
// key.
struct Edit {
  TuplePtr before;
  TuplePtr after;
};

// The leases that ended in anything but an acknowledgement: half-open ranges of ids, in order.
using LeaseRanges = std::vector<std::pair<int64_t, int64_t>>;

// What every map remembers besides its tuples.
struct StagingCounters {
  int64_t last_order = 0;
  int64_t next_lease = 1;
  int64_t expired = 0;
  bool closed = false;
};

// What a map remembers only once it has had a minimum version, or tuples leased to be filled.
struct RolloutCounters {
  bool operator==(const RolloutCounters&) const = default;

  int64_t min_version = kNoTag;
  int64_t stale = 0;  // The tuples that were dropped for their version, or for their group's.
  // The components that were missing from tuples that had tags or were leased to be filled.
  ComponentSet fillable;
};

struct StagingEffect final : Effect {
  // These numbers are written to disk, so they must not change.
  enum class Type : uint32_t {
    kEdits = 1,
    kExpiry = 2,
    kClear = 3,
    kClose = 4,
    kCounters = 5,
    kFills = 6,
    kStale = 7,
    kRollouts = 8
  };

  explicit StagingEffect(Type type = Type::kEdits) : type(type) {}

  static bool HasEdits(Type type) {
    return type == Type::kEdits || type == Type::kExpiry || type == Type::kFills ||
           type == Type::kStale;
  }

  Type type;
  // No two edits touch the same TupleKey. In kExpiry, each edit that removes a tuple counts toward
  // StagingCounters::expired, and in kStale toward RolloutCounters::stale. Only in kFills does the
  // lease of an incomplete tuple end as acknowledged.
  std::vector<Edit> edits;
  RolloutCounters rollouts;  // For kRollouts.
  // These two are for kCounters, which follows the tuples in a dump.
  StagingCounters counters;
  LeaseRanges revoked;
  // For kClear: Apply moves the old tuples here, so that they are freed outside the map's lock.
  std::shared_ptr<void> displaced;
};

// A map's counters, and the number and size of its tuples.
struct StagingTotals : StagingCounters, RolloutCounters {
  int64_t count(TupleState state) const { return counts[static_cast<size_t>(state)]; }
  // The ready tuples, without those whose group is not whole yet.
  int64_t takeable() const { return count(TupleState::kReady) - in_short_groups; }
  // The tuples that count toward the capacity.
  int64_t placed() const { return takeable() + count(TupleState::kLeased); }
  // The bytes that count toward the memory_limit. Short groups could fill it and never be taken.
  int64_t limited_bytes() const { return bytes - short_group_bytes; }
  // Leaves the sums over short groups to the caller.
  void Apply(const StagingEffect& effect);
  // Adds the tuple to the totals or, with a `sign` of -1, takes it out.
  void Count(const Tuple& tuple, int64_t sign);

  std::array<int64_t, 5> counts = {};
  int64_t bytes = 0;  // Of all tuples except failed ones.
  int64_t failed_bytes = 0;
  int64_t in_short_groups = 0;
  int64_t short_group_bytes = 0;
  int64_t overhead = 0;
};

}  // namespace tensoryard
