// How a staging map drops the tuples whose version is too old.
#include <algorithm>
#include <utility>

#include "absl/container/btree_set.h"
#include "resources/staging/staging_map.h"

namespace tensoryard {

Write StagingMap::SetMinVersion(int64_t version) {
  const int64_t cost = totals().count(TupleState::kReady) * kEditCostBytes / 16;
  return MakePlanned(cost, [this, version](const TupleView& view, WritePlan& plan) {
    if (version == view.totals().min_version) return absl::OkStatus();
    const std::vector<TuplePtr> older = view.ReadyWithVersionBelow(version);
    auto effect = std::make_unique<StagingEffect>(StagingEffect::Type::kRollouts);
    effect->rollouts = static_cast<const RolloutCounters&>(view.totals());
    effect->rollouts.min_version = version;
    TY_RETURN_IF_ERROR(AddAsItIs(std::move(effect), plan));
    return DropStale(older, plan);
  });
}

absl::Status StagingMap::Add(EffectPtr effect, WritePlan& plan) {
  std::vector<TuplePtr> ready;
  for (const auto& [before, after] : effect->edits) {
    const bool is_ready = after != nullptr && after->state == TupleState::kReady;
    if (is_ready && after->has_tags()) ready.push_back(after);
  }
  TY_RETURN_IF_ERROR(AddAsItIs(std::move(effect), plan));
  return ready.empty() ? absl::OkStatus() : DropStale(ready, plan);
}

absl::Status StagingMap::DropStale(const std::vector<TuplePtr>& ready, WritePlan& plan) {
  const TupleView view(*this, store_, plan);
  const int64_t min_version = view.totals().min_version;
  if (min_version == kNoTag) return absl::OkStatus();
  const auto is_stale = [&](const TuplePtr& tuple) {
    return tuple->version != kNoTag && tuple->version < min_version;
  };
  // A group is dropped only once it is whole. Otherwise its later members would wait for ever.
  const int64_t size = std::max<int64_t>(spec_.group_size, 1);
  auto effect = std::make_unique<StagingEffect>(StagingEffect::Type::kStale);
  absl::btree_set<int64_t> seen;
  for (const TuplePtr& tuple : ready) {
    if (spec_.group_size != 0 && !seen.insert(tuple->group).second) continue;
    const auto members = spec_.group_size != 0 ? view.MembersOf(tuple->group) : std::vector{tuple};
    for (auto first = members.begin(); members.end() - first >= size; first += size) {
      if (std::none_of(first, first + size, is_stale)) continue;
      std::for_each(first, first + size,
                    [&](const TuplePtr& each) { effect->edits.push_back({each}); });
    }
  }
  return AddAsItIs(std::move(effect), plan);
}

}  // namespace tensoryard
