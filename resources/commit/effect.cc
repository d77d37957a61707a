#include "resources/commit/effect.h"

#include <algorithm>

namespace tensoryard {

absl::Span<const Effect* const> WritePlan::pending(const EffectTarget& target) const {
  const auto* found = std::ranges::find(targets_, &target, &TargetState::target);
  if (found == targets_.end()) return {};
  return found->effects;
}

void WritePlan::Add(std::shared_ptr<EffectTarget> target, std::unique_ptr<Effect> effect) {
  StateOf(*target).effects.push_back(effect.get());
  changes_.push_back({std::move(target), std::move(effect)});
}

WritePlan::TargetState& WritePlan::StateOf(const EffectTarget& target) {
  auto* found = std::ranges::find(targets_, &target, &TargetState::target);
  return found != targets_.end() ? *found : targets_.emplace_back(TargetState{.target = &target});
}

void WritePlan::Truncate(size_t count) {
  for (; changes_.size() > count; changes_.pop_back()) {
    TargetState& state = StateOf(*changes_.back().target);
    state.effects.pop_back();
    state.scratch.reset();  // The cache may reflect the discarded effect.
  }
}

}  // namespace tensoryard
