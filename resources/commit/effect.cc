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
  changes_.push_back({std::move(target), std::move(effect), is_transaction_});
}

WritePlan::TargetState& WritePlan::StateOf(const EffectTarget& target) {
  auto* found = std::ranges::find(targets_, &target, &TargetState::target);
  return found != targets_.end() ? *found : targets_.emplace_back(TargetState{.target = &target});
}

absl::Status WritePlan::Postpone() {
  if (is_transaction_) {
    return absl::UnimplementedError(
        "in a transaction, it cannot follow another change of the same resource");
  }
  postponed_ = true;
  return absl::AbortedError("postponed");
}

void WritePlan::EndWrite(bool is_kept, size_t count) {
  for (; !if_discarded_.empty(); if_discarded_.pop_back()) {
    if (!is_kept) if_discarded_.back()();
  }
  for (const std::function<void()>& change : std::exchange(if_kept_, {})) {
    if (is_kept) change();
  }
  is_transaction_ = false;
  on_spend_ = nullptr;
  for (; !is_kept && changes_.size() > count; changes_.pop_back()) {
    TargetState& state = StateOf(*changes_.back().target);
    state.effects.pop_back();
    state.scratch = state.preview = std::any();  // The caches may reflect the discarded effect.
  }
}

}  // namespace tensoryard
