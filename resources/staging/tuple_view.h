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

  // The ready tuples of `group`, in that order too.
  std::vector<TuplePtr> MembersOf(int64_t group) const;
  // The tuples of the first `count` whole groups, group by group.
  std::vector<TuplePtr> WholeGroups(int64_t count) const;
  std::vector<TuplePtr> ReadyWithVersionBelow(int64_t version) const;

  // The incomplete tuples that match `pattern` and have no lease: their number, and the first few.
  int64_t CountFree(const Pattern& pattern) const;
  std::vector<TuplePtr> FirstFree(const Pattern& pattern, int64_t count) const;
  // For a closed map: whether workers may yet make an incomplete tuple have the components `having`
  // while it lacks those in `lacking`.
  bool MayBeFilled(const Pattern& pattern) const;
  // For a closed map: whether a tuple may yet become ready, under `key` if that is given.
  bool MayBecomeReady(std::optional<int64_t> key) const;

 private:
  struct Overlay;

  // The store's index, which is empty after a pending clear.
  const RolloutIndex& stored() const;
  bool IsChanged(const Tuple& stored) const;
  // Appends up to `count` tuples of `stored` that no pending effect has changed.
  void AppendUnchanged(const TupleQueue& stored, int64_t count,
                       std::vector<TuplePtr>& tuples) const;

  const TupleStore& store_;
  Overlay* overlay_ = nullptr;  // Owned by the plan. Null while nothing is pending.
};

}  // namespace tensoryard
