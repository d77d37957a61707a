#include "resources/staging/tuple_view.h"

#include <any>

namespace tensoryard {

struct TupleView::Overlay {
  void Set(TupleKey tuple_key, const TuplePtr& tuple) {
    TuplePtr& held = changed[tuple_key];
    if (held != nullptr && held->state == TupleState::kReady) queue.erase(held->place());
    held = tuple;
    if (held != nullptr && held->lease != 0) granted[held->lease] = tuple_key;
    if (held != nullptr && held->state == TupleState::kReady) queue.emplace(held->place(), held);
  }

  void Apply(const StagingEffect& effect) {
    totals.Apply(effect);
    if (effect.type == StagingEffect::Type::kClear) {
      hides_store = true;
      changed.clear();
      queue.clear();
    }
    for (const auto& [before, after] : effect.edits) {
      if (before != nullptr) Set(before->tuple_key(), nullptr);
      if (after != nullptr) Set(after->tuple_key(), after);
    }
  }

  StagingTotals totals;
  size_t applied = 0;  // How many of the pending effects this overlay includes.
  bool hides_store = false;
  absl::btree_map<TupleKey, TuplePtr> changed;  // The tuples that changed. Null means removed.
  TupleStore::Queue queue;
  absl::btree_map<int64_t, TupleKey> granted;  // The new leases, some of which may have ended.
};

TupleView::TupleView(const EffectTarget& map, const TupleStore& store, WritePlan& plan)
    : store_(store) {
  const absl::Span<const Effect* const> effects = plan.pending(map);
  if (effects.empty()) return;
  std::any& scratch = plan.scratch(map);
  if (!scratch.has_value()) scratch = Overlay{.totals = store.totals()};
  overlay_ = std::any_cast<Overlay>(&scratch);
  for (; overlay_->applied < effects.size(); ++overlay_->applied)
    overlay_->Apply(static_cast<const StagingEffect&>(*effects[overlay_->applied]));
}

const StagingTotals& TupleView::totals() const {
  return overlay_ != nullptr ? overlay_->totals : store_.totals();
}

TuplePtr TupleView::Find(TupleKey tuple_key) const {
  if (overlay_ == nullptr) return store_.Find(tuple_key);
  const auto changed = overlay_->changed.find(tuple_key);
  if (changed != overlay_->changed.end()) return changed->second;
  return overlay_->hides_store ? nullptr : store_.Find(tuple_key);
}

TuplePtr TupleView::FindLease(int64_t lease) const {
  TuplePtr tuple = store_.FindLease(lease);
  if (overlay_ == nullptr) return tuple;
  const auto granted = overlay_->granted.find(lease);
  if (tuple == nullptr && granted == overlay_->granted.end()) return nullptr;
  tuple = Find(tuple != nullptr ? tuple->tuple_key() : granted->second);
  return tuple != nullptr && tuple->lease == lease ? tuple : nullptr;
}

StagingTotals TupleView::PendingTotals() const {
  StagingTotals totals;
  if (overlay_ == nullptr) return totals;
  for (const auto& [tuple_key, tuple] : overlay_->changed) {
    if (tuple != nullptr) totals.Count(*tuple, 1);
  }
  return totals;
}

void TupleView::VisitReady(const std::function<bool(const TuplePtr&)>& visit) const {
  static const auto& nothing = *new Overlay();
  const Overlay& overlay = overlay_ != nullptr ? *overlay_ : nothing;
  auto added = overlay.queue.begin();
  for (const auto& [place, tuple] : overlay.hides_store ? nothing.queue : store_.queue()) {
    if (overlay.changed.contains(tuple->tuple_key())) continue;
    for (; added != overlay.queue.end() && added->first < place; ++added) {
      if (!visit(added->second)) return;
    }
    if (!visit(tuple)) return;
  }
  while (added != overlay.queue.end() && visit(added->second)) ++added;
}

}  // namespace tensoryard
