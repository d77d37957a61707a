#include "resources/staging/waiters.h"

namespace tensoryard {
namespace {

constexpr Ticket kFirstTicket = {Instant::min()};

bool IsProducer(const Need& need) {
  return need.type == Need::Type::kBytes || need.type == Need::Type::kPlace;
}

void KeepEarlier(std::optional<Ticket>& best, const std::optional<Ticket>& other) {
  if (other && (!best || *other < *best)) best = other;
}

}  // namespace

bool Waiters::HasProducerFor(int64_t key) const {
  const auto first = producers_.lower_bound({key, kFirstTicket});
  return first != producers_.end() && first->first == key;
}

void Waiters::Add(const Ticket& ticket, const Need& need) {
  needs_.emplace(ticket, need);
  ++size_;
  if (need.type == Need::Type::kKey) {
    readers_.emplace(need.key, ticket);
    return;
  }
  if (need.type == Need::Type::kToFill) return fillers_[*need.pattern].Add(ticket, need.amount);
  queues_.at(static_cast<size_t>(need.type)).Add(ticket, need.amount);
  if (IsProducer(need)) producers_.emplace(need.key, ticket);
  if (IsProducer(need) && need.minds_repeats) minding_repeats_.emplace(need.key, ticket);
}

void Waiters::Remove(const Ticket& ticket) {
  const auto held = needs_.extract(ticket);
  if (held.empty()) return;
  --size_;
  const Need& need = held.mapped();
  const bool was_candidate = candidates_.erase(ticket) > 0;
  if (need.type == Need::Type::kKey) {
    readers_.erase({need.key, ticket});
    if (was_candidate) Nominate(need.key);
    return;
  }
  if (need.type == Need::Type::kToFill) {
    const auto queue = fillers_.find(*need.pattern);
    queue->second.Remove(ticket);
    if (queue->second.size() == 0) fillers_.erase(queue);
    return;
  }
  queues_.at(static_cast<size_t>(need.type)).Remove(ticket);
  producers_.erase({need.key, ticket});
  minding_repeats_.erase({need.key, ticket});
}

void Waiters::Nominate(int64_t key) {
  const auto first = readers_.lower_bound({key, kFirstTicket});
  if (first != readers_.end() && first->first == key) candidates_.insert(first->second);
}

void Waiters::Notice(const StagingEffect& effect) {
  if (needs_.empty()) return;
  if (effect.type == StagingEffect::Type::kClose || effect.type == StagingEffect::Type::kClear) {
    for (const auto& [ticket, need] : needs_) {
      if (need.type == Need::Type::kKey || IsProducer(need)) candidates_.insert(ticket);
    }
  }
  for (const auto& [before, after] : effect.edits) {
    const int64_t key = (before != nullptr ? before : after)->key;
    Nominate(key);
    const bool was_incomplete = before != nullptr && !before->tuple_key().is_complete;
    const bool was_failed = before != nullptr && before->state == TupleState::kFailed;
    if (before != nullptr && !was_incomplete && !was_failed) continue;
    // When an incomplete tuple completes or is removed, any producer of its key may need less room.
    const bool concerns_all =
        was_incomplete && (after == nullptr || after->tuple_key().is_complete);
    const Numbered& concerned = concerns_all ? producers_ : minding_repeats_;
    for (auto producer = concerned.lower_bound({key, kFirstTicket});
         producer != concerned.end() && producer->first == key; ++producer) {
      candidates_.insert(producer->second);
    }
  }
}

std::optional<Ticket> Waiters::FirstCandidate(const TupleView& view) {
  for (; !candidates_.empty(); candidates_.erase(candidates_.begin())) {
    const Need& need = needs_.at(*candidates_.begin());
    if (IsProducer(need)) return *candidates_.begin();
    const TuplePtr tuple = view.Find({need.key, /*is_complete=*/true});
    const bool is_ready = tuple != nullptr && tuple->state == TupleState::kReady;
    if (is_ready || (view.totals().closed && !view.MayBecomeReady(need.key))) {
      return *candidates_.begin();
    }
  }
  return std::nullopt;
}

std::optional<Ticket> Waiters::Next(const TupleView& view) {
  const StagingTotals& totals = view.totals();
  const int64_t ready = totals.takeable();
  const bool any_batch_will_do = totals.closed && (ready > 0 || !view.MayBecomeReady(std::nullopt));
  const int64_t free_bytes =
      spec_.memory_limit == 0 ? INT64_MAX
                              : std::max<int64_t>(spec_.memory_limit - totals.limited_bytes(), 0);
  const auto first = [&](Need::Type type, int64_t available) {
    return queues_.at(static_cast<size_t>(type)).First(available);
  };

  std::optional<Ticket> next = FirstCandidate(view);
  KeepEarlier(next, first(Need::Type::kTuples, any_batch_will_do ? INT64_MAX : ready));
  KeepEarlier(next, first(Need::Type::kBytes, free_bytes));
  if (spec_.capacity == 0 || totals.placed() < spec_.capacity) {
    KeepEarlier(next, first(Need::Type::kPlace, free_bytes));
  }
  for (const auto& [pattern, queue] : fillers_) {
    const int64_t count = view.CountFree(pattern);
    const bool any_will_do = totals.closed && (count > 0 || !view.MayBeFilled(pattern));
    KeepEarlier(next, queue.First(any_will_do ? INT64_MAX : count));
  }
  if (next) Remove(*next);
  return next;
}

}  // namespace tensoryard
