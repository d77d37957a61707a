// How a staging map's planners read its tuples.
#pragma once

#include "resources/staging/tuple_store.h"

namespace tensoryard {

// A read-only view of a TupleStore as a plan's pending effects will leave it, so that many writes
// to one map can commit together. Valid until an effect is added to the plan.
class TupleView {
 public:
  // `store` must be the store of `map`, whose pending effects are read from `plan`.
  TupleView(const EffectTarget& map, const TupleStore& store, WritePlan& plan);

  const StagingTotals& totals() const;
  // Null if there is no such tuple.
  TuplePtr Find(TupleKey tuple_key) const;

  // The tuple that is held under `lease`, or null.
  TuplePtr FindLease(int64_t lease) const;
  // The totals of only those tuples that the pending effects have added or changed.
  StagingTotals PendingTotals() const;

  // Visits the ready tuples in order of Tuple::place, until `visit` returns false.
  void VisitReady(const std::function<bool(const TuplePtr&)>& visit) const;

 private:
  struct Overlay;

  const TupleStore& store_;
  Overlay* overlay_ = nullptr;  // Owned by the plan. Null while nothing is pending.
};

}  // namespace tensoryard
