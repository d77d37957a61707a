// The in-memory storage behind a StagingMap.
#pragma once

#include <array>
#include <cstdint>
#include <utility>

#include "absl/container/btree_map.h"
#include "resources/staging/rollout_index.h"

namespace tensoryard {

// The tuples of a staging map, indexed by state, by order of delivery and by lease. It also
// remembers the *revoked* leases, which ended without an acknowledgement. Not thread-safe.
class TupleStore {
 public:
  using ByKey = absl::btree_map<int64_t, TuplePtr>;

  // Beyond this many ranges of revoked leases, the two oldest are joined. So a very old lease can
  // count as revoked although it was acknowledged.
  static constexpr size_t kMaxRevokedRanges = 1 << 14;

  explicit TupleStore(int64_t group_size) : indexes_{.rollouts = RolloutIndex(group_size)} {}

  const StagingTotals& totals() const { return totals_; }
  const ByKey& with_state(TupleState state) const {
    return indexes_.by_state[static_cast<size_t>(state)];
  }
  // The ready tuples, by Tuple::place.
  const TupleQueue& queue() const { return indexes_.queue; }
  const ByKey& by_lease() const { return indexes_.by_lease; }
  const RolloutIndex& rollouts() const { return indexes_.rollouts; }

  // Find and FindLease return null if there is no such tuple.
  TuplePtr Find(TupleKey tuple_key) const;
  TuplePtr FindLease(int64_t lease) const;

  // Whether `lease`, which must not be held now, was given out and not revoked.
  bool WasAcknowledged(int64_t lease) const;
  LeaseRanges revoked() const { return {revoked_.begin(), revoked_.end()}; }
  // Roughly the memory that the store uses beyond the tuples' elements.
  int64_t overhead() const { return totals_.overhead + 32 * std::ssize(revoked_); }

  void Apply(StagingEffect& effect);

 private:
  struct Indexes {
    std::array<ByKey, 5> by_state;
    TupleQueue queue;
    ByKey by_lease;
    RolloutIndex rollouts;
  };

  void Erase(const Tuple& tuple);
  void Insert(const TuplePtr& tuple);
  void Revoke(int64_t first, int64_t end);

  Indexes indexes_;
  StagingTotals totals_;
  // The revoked lease ids, as ranges from first to end. They tell an acknowledgement that comes too
  // late from one that is merely repeated, and are far fewer than the acknowledged ids.
  absl::btree_map<int64_t, int64_t> revoked_;
};

}  // namespace tensoryard
