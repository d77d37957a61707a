#include "resources/staging/tuple_view.h"

#include <algorithm>
#include <any>

#include "absl/container/btree_set.h"

namespace tensoryard {

namespace {

void SortByPlace(std::vector<TuplePtr>& tuples) { std::ranges::sort(tuples, {}, &Tuple::place); }

// The pattern of a complete tuple. Components beyond the map's own count as fillable.
const Pattern kComplete = {.having = ComponentSet().set()};

}  // namespace

struct TupleView::Overlay {
  explicit Overlay(const TupleStore& store)
      : totals(store.totals()),
        stored(&store.rollouts()),
        hidden(stored->group_size()),
        added(hidden) {}

  void Remove(const TuplePtr& tuple) {
    const auto [place, is_stored] = changed.try_emplace(tuple->tuple_key());
    CountGroup(*tuple, -1);
    is_stored ? hidden.Insert(tuple) : added.Erase(*tuple);
    CountGroup(*tuple, 1);
    if (tuple->state == TupleState::kReady) queue.erase(tuple->place());
    place->second = nullptr;
  }

  void Insert(const TuplePtr& tuple) {
    changed[tuple->tuple_key()] = tuple;
    CountGroup(*tuple, -1);
    added.Insert(tuple);
    CountGroup(*tuple, 1);
    if (tuple->lease != 0) granted[tuple->lease] = tuple->tuple_key();
    if (tuple->state == TupleState::kReady) queue.emplace(tuple->place(), tuple);
  }

  void CountGroup(const Tuple& member, int64_t sign) {
    if (added.group_size() == 0) return;
    const auto size_in = [&](const RolloutIndex& index) {
      return std::ssize(index.MembersOf(member.group));
    };
    const int64_t size = size_in(*stored) - size_in(hidden) + size_in(added);
    totals.in_short_groups += sign * (size % added.group_size());
    if (size >= added.group_size()) return;
    totals.short_group_bytes += sign * (stored->BytesOf(member.group) -
                                        hidden.BytesOf(member.group) + added.BytesOf(member.group));
  }

  void Apply(const StagingEffect& effect) {
    totals.Apply(effect);
    if (effect.type == StagingEffect::Type::kClear) {
      static const auto& nothing = *new RolloutIndex(0);
      hides_store = true;
      stored = &nothing;
      hidden = added = RolloutIndex(added.group_size());
      totals.in_short_groups = totals.short_group_bytes = 0;
      changed.clear();
      queue.clear();
    }
    for (const auto& [before, after] : effect.edits) {
      if (before != nullptr) Remove(before);
      if (after != nullptr) Insert(after);
    }
  }

  StagingTotals totals;
  size_t applied = 0;  // How many of the pending effects this overlay includes.
  bool hides_store = false;
  absl::btree_map<TupleKey, TuplePtr> changed;  // The tuples that changed. Null means removed.
  TupleQueue queue;
  // The view's index is `stored` without `hidden`, and with `added`.
  const RolloutIndex* stored;
  RolloutIndex hidden;
  RolloutIndex added;
  absl::btree_map<int64_t, TupleKey> granted;  // The new leases, some of which may have ended.
};

TupleView::TupleView(const EffectTarget& map, const TupleStore& store, WritePlan& plan)
    : store_(store) {
  const absl::Span<const Effect* const> effects = plan.pending(map);
  if (effects.empty()) return;
  std::any& scratch = plan.scratch(map);
  if (!scratch.has_value()) scratch = Overlay(store);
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
  totals.in_short_groups = overlay_->added.in_short_groups();
  totals.short_group_bytes = overlay_->added.short_group_bytes();
  return totals;
}

void TupleView::VisitReady(const std::function<bool(const TuplePtr&)>& visit) const {
  static const auto& nothing = *new TupleQueue();
  const TupleQueue& pending = overlay_ != nullptr ? overlay_->queue : nothing;
  auto added = pending.begin();
  for (const auto& [place, tuple] :
       overlay_ != nullptr && overlay_->hides_store ? nothing : store_.queue()) {
    if (IsChanged(*tuple)) continue;
    for (; added != pending.end() && added->first < place; ++added) {
      if (!visit(added->second)) return;
    }
    if (!visit(tuple)) return;
  }
  while (added != pending.end() && visit(added->second)) ++added;
}

const RolloutIndex& TupleView::stored() const {
  return overlay_ != nullptr ? *overlay_->stored : store_.rollouts();
}

bool TupleView::IsChanged(const Tuple& stored) const {
  return overlay_ != nullptr && overlay_->changed.contains(stored.tuple_key());
}

void TupleView::AppendUnchanged(const TupleQueue& stored, int64_t count,
                                std::vector<TuplePtr>& tuples) const {
  for (auto next = stored.begin(); next != stored.end() && count > 0; ++next) {
    if (IsChanged(*next->second)) continue;
    tuples.push_back(next->second);
    --count;
  }
}

std::vector<TuplePtr> TupleView::MembersOf(int64_t group) const {
  std::vector<TuplePtr> members;
  AppendUnchanged(stored().MembersOf(group), INT64_MAX, members);
  if (overlay_ == nullptr) return members;
  for (const auto& [place, tuple] : overlay_->added.MembersOf(group)) members.push_back(tuple);
  SortByPlace(members);
  return members;
}

std::vector<TuplePtr> TupleView::WholeGroups(int64_t count) const {
  // The candidates are the groups that pending effects add to, and enough of the stored ones.
  absl::btree_set<int64_t> groups;
  int64_t wanted = count;
  if (overlay_ != nullptr) {
    for (const auto& [group, members] : overlay_->added.groups()) groups.insert(group);
    wanted += std::ssize(overlay_->hidden.groups());
  }
  const TupleQueue& whole = stored().whole();
  for (auto next = whole.begin(); next != whole.end() && wanted > 0; ++next, --wanted)
    groups.insert(next->second->group);

  const int64_t size = store_.rollouts().group_size();
  std::vector<std::vector<TuplePtr>> found;
  for (const int64_t group : groups) {
    const std::vector<TuplePtr> members = MembersOf(group);
    for (auto first = members.begin(); members.end() - first >= size; first += size)
      found.emplace_back(first, first + size);
  }
  std::ranges::sort(found, {}, [](const auto& members) { return members.front()->place(); });
  std::vector<TuplePtr> tuples;
  for (const auto& members : absl::MakeConstSpan(found).subspan(0, count))
    tuples.insert(tuples.end(), members.begin(), members.end());
  return tuples;
}

std::vector<TuplePtr> TupleView::ReadyWithVersionBelow(int64_t version) const {
  std::vector<TuplePtr> tuples;
  const auto append = [&](const RolloutIndex& index, bool is_stored) {
    for (const auto& [place, tuple] : index.by_version()) {
      if (tuple->version >= version) break;
      if (!is_stored || !IsChanged(*tuple)) tuples.push_back(tuple);
    }
  };
  append(stored(), /*is_stored=*/true);
  if (overlay_ != nullptr) append(overlay_->added, /*is_stored=*/false);
  return tuples;
}

int64_t TupleView::CountFree(const Pattern& pattern) const {
  const auto count_in = [&](const RolloutIndex& index) {
    int64_t count = 0;
    for (const auto& [present, alike] : index.incomplete())
      count += pattern.Matches(present) ? std::ssize(alike.free) : 0;
    return count;
  };
  return count_in(stored()) +
         (overlay_ != nullptr ? count_in(overlay_->added) - count_in(overlay_->hidden) : 0);
}

std::vector<TuplePtr> TupleView::FirstFree(const Pattern& pattern, int64_t count) const {
  std::vector<TuplePtr> tuples;
  for (const auto& [present, alike] : stored().incomplete()) {
    if (pattern.Matches(present)) AppendUnchanged(alike.free, count, tuples);
  }
  if (overlay_ != nullptr) {
    for (const auto& [present, alike] : overlay_->added.incomplete()) {
      if (!pattern.Matches(present)) continue;
      int64_t left = count;
      for (auto next = alike.free.begin(); next != alike.free.end() && left > 0; ++next, --left)
        tuples.push_back(next->second);
    }
  }
  SortByPlace(tuples);
  tuples.resize(std::min(count, std::ssize(tuples)));
  return tuples;
}

bool TupleView::MayBeFilled(const Pattern& pattern) const {
  // A worker that fills tuples also waits for other such workers that have not begun yet.
  const ComponentSet fillable = pattern.lacking.any() ? ~pattern.lacking : totals().fillable;
  const auto may_match = [&](const ComponentSet& present) {
    return pattern.Matches(present | fillable);
  };
  const auto is_stored_match = [&](const auto& entry) {
    const int64_t hidden =
        overlay_ != nullptr ? overlay_->hidden.WithComponents(entry.first).count : 0;
    return entry.second.count > hidden && may_match(entry.first);
  };
  return std::ranges::any_of(stored().incomplete(), is_stored_match) ||
         (overlay_ != nullptr &&
          std::ranges::any_of(overlay_->added.incomplete(),
                              [&](const auto& entry) { return may_match(entry.first); }));
}

bool TupleView::MayBecomeReady(std::optional<int64_t> key) const {
  if (!key) return totals().count(TupleState::kLeased) > 0 || MayBeFilled(kComplete);
  if (const TuplePtr complete = Find({*key, /*is_complete=*/true})) return complete->lease != 0;
  const TuplePtr incomplete = Find({*key, /*is_complete=*/false});
  return incomplete != nullptr && kComplete.Matches(incomplete->present() | totals().fillable);
}

}  // namespace tensoryard
