// The indexes behind a staging map's takes of groups, of fresh versions, and of tuples to fill.
#pragma once

#include <cstdint>
#include <utility>

#include "absl/container/btree_map.h"
#include "absl/container/flat_hash_map.h"
#include "resources/staging/tuple.h"

namespace tensoryard {

// Tuples by Tuple::place.
using TupleQueue = absl::btree_map<std::pair<int64_t, int64_t>, TuplePtr>;

// Indexes a set of tuples. A complete tuple without a group or a version costs nothing here. A
// group is *whole* while it has `group_size` ready tuples, and counts twice with twice as many. Not
// thread-safe.
class RolloutIndex {
 public:
  // The incomplete tuples that have the same components.
  struct Alike {
    int64_t count = 0;
    TupleQueue free;  // Those without a lease.
  };

  explicit RolloutIndex(int64_t group_size) : group_size_(group_size) {}

  void Insert(const TuplePtr& tuple);
  void Erase(const Tuple& tuple);

  int64_t group_size() const { return group_size_; }
  const absl::flat_hash_map<ComponentSet, Alike>& incomplete() const { return incomplete_; }
  const Alike& WithComponents(const ComponentSet& present) const;

  // The ready tuples of each group. Empty if the map has no `group_size`.
  const absl::btree_map<int64_t, TupleQueue>& groups() const { return groups_; }
  const TupleQueue& MembersOf(int64_t group) const;
  // The first tuple of each whole group.
  const TupleQueue& whole() const { return whole_; }
  int64_t in_short_groups() const { return in_short_groups_; }
  // The bytes of a group's ready tuples, and of those of all groups that are not whole.
  int64_t BytesOf(int64_t group) const;
  int64_t short_group_bytes() const { return short_group_bytes_; }

  // The ready tuples that have a version, by version and key.
  const TupleQueue& by_version() const { return by_version_; }

 private:
  // Adds a group to `whole_` and to the sums over short groups or, with a `sign` of -1, takes it
  // out.
  void CountGroup(const TupleQueue& members, int64_t bytes, int64_t sign);

  int64_t group_size_;
  absl::flat_hash_map<ComponentSet, Alike> incomplete_;
  absl::btree_map<int64_t, TupleQueue> groups_;
  TupleQueue whole_;
  absl::flat_hash_map<int64_t, int64_t> group_bytes_;
  int64_t in_short_groups_ = 0;
  int64_t short_group_bytes_ = 0;
  TupleQueue by_version_;
};

}  // namespace tensoryard
