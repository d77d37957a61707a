#pragma once

#include <array>
#include <cstdint>
#include <utility>

#include "absl/container/btree_map.h"
#include "resources/staging/tuple.h"

namespace tensoryard {

// The tuples of a staging map, as its effects have left them. Not thread-safe.
class TupleStore {
 public:
  using ByKey = absl::btree_map<int64_t, TuplePtr>;
  using Line = absl::btree_map<std::pair<int64_t, int64_t>, TuplePtr>;

  // Beyond this many ranges the oldest are joined, so a very old lease counts as revoked.
  static constexpr size_t kMaxRevokedRanges = 1 << 14;

  const StagingTotals& totals() const { return totals_; }
  const ByKey& with_state(TupleState state) const {
    return indexes_.by_state[static_cast<size_t>(state)];
  }
  // The ready tuples, by Tuple::place.
  const Line& line() const { return indexes_.line; }

  // Both give null if there is none.
  TuplePtr Find(TupleKey tuple_key) const;
  TuplePtr FindLease(int64_t lease) const;

  // For a lease that is not held.
  bool WasAcknowledged(int64_t lease) const;
  LeaseRanges revoked() const { return {revoked_.begin(), revoked_.end()}; }
  // Roughly what it spends beyond the tuples' elements.
  int64_t overhead() const { return totals_.overhead + 32 * std::ssize(revoked_); }

  void Apply(StagingEffect& effect);

 private:
  struct Indexes {
    std::array<ByKey, 5> by_state;
    Line line;
    ByKey by_lease;
  };

  void Erase(const Tuple& tuple);
  void Insert(const TuplePtr& tuple);
  void Revoke(int64_t first, int64_t end);

  Indexes indexes_;
  StagingTotals totals_;
  // Keeping the few leases that went wrong tells a late acknowledgement from a repeated one.
  absl::btree_map<int64_t, int64_t> revoked_;
};

}  // namespace tensoryard
