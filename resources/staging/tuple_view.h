#pragma once

#include <cstdint>
#include <vector>

#include "resources/staging/tuple_store.h"

namespace tensoryard {

// A store as a plan's pending effects will leave it, so that many writes to one map can commit
// together. Valid until an effect is added to the plan.
class TupleView {
 public:
  // All of the plan's pending effects must be the store's.
  TupleView(const EffectTarget& map, const TupleStore& store, WritePlan& plan);

  const StagingTotals& totals() const;
  // Null if it is empty.
  TuplePtr Find(TupleKey tuple_key) const;

  // Visits the ready tuples in line order, until `visit` returns false.
  void VisitReady(const std::function<bool(const TuplePtr&)>& visit) const;

 private:
  struct Overlay;

  const TupleStore& store_;
  Overlay* overlay_ = nullptr;  // The plan's. Null while nothing is pending.
};

}  // namespace tensoryard
