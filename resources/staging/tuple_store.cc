#include "resources/staging/tuple_store.h"

#include <algorithm>
#include <iterator>
#include <memory>

namespace tensoryard {
namespace {

TuplePtr Lookup(const TupleStore::ByKey& tuples, int64_t key) {
  const auto found = tuples.find(key);
  return found == tuples.end() ? nullptr : found->second;
}

// Whether the edit ends the lease of `before` in anything but an acknowledgement.
bool RevokesLease(const Tuple& before, const Tuple* after, StagingEffect::Type type) {
  if (before.lease == 0 || (after != nullptr && after->lease == before.lease)) return false;
  return before.state == TupleState::kIncomplete ? type != StagingEffect::Type::kFills
                                                 : after != nullptr;
}

}  // namespace

TuplePtr TupleStore::Find(TupleKey tuple_key) const {
  if (!tuple_key.is_complete) return Lookup(with_state(TupleState::kIncomplete), tuple_key.key);
  for (const TupleState state : {TupleState::kReady, TupleState::kLeased, TupleState::kFailed}) {
    if (TuplePtr tuple = Lookup(with_state(state), tuple_key.key)) return tuple;
  }
  return nullptr;
}

TuplePtr TupleStore::FindLease(int64_t lease) const { return Lookup(indexes_.by_lease, lease); }

bool TupleStore::WasAcknowledged(int64_t lease) const {
  if (lease < 1 || lease >= totals_.next_lease) return false;
  const auto after = revoked_.upper_bound(lease);
  return after == revoked_.begin() || std::prev(after)->second <= lease;
}

void TupleStore::Apply(StagingEffect& effect) {
  if (effect.type == StagingEffect::Type::kCounters) {
    revoked_ = {effect.revoked.begin(), effect.revoked.end()};
  }
  if (effect.type == StagingEffect::Type::kClear) {
    for (const auto& [lease, tuple] : indexes_.by_lease) Revoke(lease, lease + 1);
    effect.displaced = std::make_shared<Indexes>(
        std::exchange(indexes_, {.rollouts = RolloutIndex(rollouts().group_size())}));
  }
  int64_t next_lease = totals_.next_lease;
  for (const auto& [before, after] : effect.edits) {
    if (before != nullptr) Erase(*before);
    if (before != nullptr && RevokesLease(*before, after.get(), effect.type))
      Revoke(before->lease, before->lease + 1);
    if (after == nullptr) continue;
    Insert(after);
    // Skipped ids count as revoked: a write that a power cut or a restore undid may have given them
    // out.
    if (after->lease > next_lease) Revoke(next_lease, after->lease);
    next_lease = std::max(next_lease, after->lease + 1);
  }
  totals_.Apply(effect);
  totals_.in_short_groups = rollouts().in_short_groups();
  totals_.short_group_bytes = rollouts().short_group_bytes();
}

void TupleStore::Erase(const Tuple& tuple) {
  indexes_.by_state[static_cast<size_t>(tuple.state)].erase(tuple.key);
  if (tuple.state == TupleState::kReady) indexes_.queue.erase(tuple.place());
  if (tuple.lease != 0) indexes_.by_lease.erase(tuple.lease);
  indexes_.rollouts.Erase(tuple);
}

void TupleStore::Insert(const TuplePtr& tuple) {
  indexes_.by_state[static_cast<size_t>(tuple->state)].emplace(tuple->key, tuple);
  if (tuple->state == TupleState::kReady) indexes_.queue.emplace(tuple->place(), tuple);
  if (tuple->lease != 0) indexes_.by_lease.emplace(tuple->lease, tuple);
  indexes_.rollouts.Insert(tuple);
}

void TupleStore::Revoke(int64_t first, int64_t end) {
  auto range = revoked_.upper_bound(first);
  if (range != revoked_.begin() && std::prev(range)->second >= first) --range;
  for (; range != revoked_.end() && range->first <= end; range = revoked_.erase(range)) {
    first = std::min(first, range->first);
    end = std::max(end, range->second);
  }
  revoked_.emplace(first, end);
  if (revoked_.size() <= kMaxRevokedRanges) return;
  const auto second = std::next(revoked_.begin());
  revoked_.begin()->second = second->second;
  revoked_.erase(second);
}

}  // namespace tensoryard
