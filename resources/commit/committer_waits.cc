// The Committer's methods for parked writes and for upkeep.
#include <algorithm>
#include <iterator>
#include <utility>

#include "base/await.h"
#include "resources/commit/committer.h"
#include "resources/commit/queued_write.h"
#include "tensor/status.h"

namespace tensoryard {

Committer::Backlog Committer::backlog() {
  const MutexLock lock(waiters_mu_);
  return {std::max<int64_t>(unanswered_ - std::ssize(waiters_), 0), std::ssize(waiters_),
          waiters_.empty() ? kNever : waiters_.begin()->since};
}

size_t Committer::WaiterCount(EffectTarget& target) {
  const auto lock = target.queue_mu_.Lock();
  return target.parked_.size();
}

// While this write heads the target's queue, no write that is parked there can be planned or end.
void Committer::VisitWaiters(const std::shared_ptr<EffectTarget>& target, size_t most,
                             WaiterVisitor visit, Callback<absl::Status> done) {
  auto plan = [&target = *target, most, visit = std::move(visit)](WritePlan& plan) {
    std::vector<QueuedPtr> oldest;
    {
      const auto lock = target.queue_mu_.Lock();
      for (auto each = target.parked_.begin();
           each != target.parked_.end() && oldest.size() < most;)
        oldest.push_back((each++)->second);
    }
    for (const QueuedPtr& parked : oldest) {
      const auto& awaited = parked->write.awaited;
      visit(parked->origin.sender, parked->ticket.since, awaited != nullptr ? awaited(plan) : "");
    }
    return absl::OkStatus();
  };
  Submit({.targets = {target}, .plan = std::move(plan)}, {.share_of_spare = 1}, std::move(done));
}

absl::Status Committer::CheckMayPark(const Allocator& allocator) {
  // A parked write keeps its memory for long, so leave half of the spare room for reads.
  TY_RETURN_IF_ERROR(
      Annotate(allocator.budget->CheckHolds(0, /*share_of_spare=*/0.5), "it has no room to wait"));
  const MutexLock lock(waiters_mu_);
  if (waiters_.size() < max_waiters_) return absl::OkStatus();
  return Error(absl::StatusCode::kResourceExhausted,
               "it would have to wait, but %d ops are waiting, which is the daemon's --max-waiters",
               max_waiters_);
}

void Committer::Park(QueuedWrite& queued, const std::shared_ptr<EffectTarget>& target,
                     Instant until, bool awaits_change) {
  const QueuedPtr parked = queued.Detach();
  parked->has_parked = true;
  parked->goes_alone = false;
  auto interrupt = [this, weak = std::weak_ptr(target), ticket = parked->ticket] {
    const std::shared_ptr<EffectTarget> target = weak.lock();
    if (target == nullptr) return;
    const auto lock = target->queue_mu_.Lock();
    Unpark(*target, ticket);
  };
  {
    const auto lock = target->queue_mu_.Lock();
    target->parked_.emplace(parked->ticket, parked);
    if (awaits_change) changes_awaited_ += target->awaiting_change_.insert(parked->ticket).second;
    const MutexLock waiting(waiters_mu_);
    waiters_.insert(parked->ticket);
  }
  // No other thread can plan the parked write yet, because this group heads the target's queue.
  if (const auto& cancellation = parked->origin.cancellation) {
    cancellation->Watch(interrupt);
    until = std::min(until, cancellation->deadline());
  }
  parked->alarm = timer_.Set(until, interrupt);
  if (parked->origin.on_wait != nullptr) parked->origin.on_wait();
  if (target->is_retired() || !parked->CheckWanted().ok()) interrupt();
}

absl::Status Committer::Resume(QueuedWrite& queued, WritePlan& plan) {
  timer_.Cancel(std::exchange(queued.alarm, {}));
  if (queued.origin.cancellation != nullptr) queued.origin.cancellation->Watch(nullptr);
  absl::StatusCode cause = queued.CheckWanted().code();
  if (std::ranges::any_of(queued.write.targets, &EffectTarget::is_retired))
    cause = absl::StatusCode::kAborted;
  return cause == absl::StatusCode::kOk ? queued.write.plan(plan)
                                        : queued.write.give_up(plan, cause);
}

void Committer::WakeNext(EffectTarget& target, WritePlan& plan) {
  while (const std::optional<Ticket> ticket = target.NextToWake(plan)) {
    const auto lock = target.queue_mu_.Lock();
    // A write that was interrupted is already back in the queue.
    if (Wake(target, *ticket)) break;
  }
  if (changes_awaited_.load(std::memory_order_relaxed) == 0 || plan.pending(target).empty()) return;
  const auto lock = target.queue_mu_.Lock();
  // Each goes to the front, so waking the latest first leaves them in the order of their tickets.
  while (!target.awaiting_change_.empty()) Wake(target, *target.awaiting_change_.rbegin());
}

Committer::QueuedPtr Committer::TakeParked(EffectTarget& target, Ticket ticket) {
  auto parked = target.parked_.extract(ticket);
  if (parked.empty()) return nullptr;
  changes_awaited_ -= target.awaiting_change_.erase(ticket);
  const MutexLock waiting(waiters_mu_);
  waiters_.erase(ticket);
  return std::move(parked.mapped());
}

// The write passes every unstarted write in all its queues at one instant, so their orders stay
// consistent.
bool Committer::Wake(EffectTarget& target, Ticket ticket) {
  const QueuedPtr parked = TakeParked(target, ticket);
  if (parked == nullptr) return false;
  for (const auto& each : parked->write.targets)
    each->writers_.insert(std::next(each->writers_.begin(), each->started_), parked);
  return true;
}

void Committer::Unpark(EffectTarget& target, const Ticket& ticket) {
  QueuedPtr parked = TakeParked(target, ticket);
  if (parked == nullptr) return;
  for (const auto& each : parked->write.targets) each->writers_.push_back(parked);
  if (TryStart(*parked)) ScheduleGroup(std::move(parked));
}

void Committer::UnparkAll(EffectTarget& target) {
  while (!target.parked_.empty()) Unpark(target, Ticket(target.parked_.begin()->first));
}

void Committer::StartUpkeep(const std::shared_ptr<EffectTarget>& target) {
  if (!target->NeedsUpkeep()) return;
  const auto lock = target->queue_mu_.Lock();
  if (target->upkeep_ || target->is_retired()) return;
  target->request_upkeep_ = &request_upkeep_;
  target->upkeep_.emplace();
  ArmUpkeep(target, Now());
}

void Committer::StopUpkeep(const std::shared_ptr<EffectTarget>& target) {
  {
    const auto lock = target->queue_mu_.Lock();
    const auto alarm = std::exchange(target->upkeep_, std::nullopt);
    if (!alarm) return;
    timer_.Cancel(*alarm);
  }
  const auto end = [&](WritePlan& plan) {
    if (!plan.changes().empty()) return plan.Postpone();
    target->EndUpkeep();
    return absl::OkStatus();
  };
  Await<absl::Status>([&](const auto& done) {
    Submit({.targets = {target}, .plan = end}, {}, done);
  }).IgnoreError();
}

void Committer::Retire(EffectTarget& target) {
  const auto lock = target.queue_mu_.Lock();
  target.is_retired_ = true;
  if (const auto alarm = std::exchange(target.upkeep_, std::nullopt)) timer_.Cancel(*alarm);
  UnparkAll(target);
}

void Committer::ArmUpkeep(const std::shared_ptr<EffectTarget>& target, Instant due) {
  if (!target->upkeep_ || target->upkeep_->when <= due) return;
  timer_.Cancel(*target->upkeep_);
  target->upkeep_ = timer_.Set(due, [this, weak = std::weak_ptr(target)] {
    const std::shared_ptr<EffectTarget> target = weak.lock();
    if (target == nullptr) return;
    auto plan = [&target = *target](WritePlan& plan) {
      if (!plan.changes().empty()) return plan.Postpone();
      {
        const auto lock = target.queue_mu_.Lock();
        if (!target.upkeep_) return absl::OkStatus();
        target.upkeep_.emplace();  // The end of this group sets the next alarm.
      }
      return target.PlanUpkeep(plan);
    };
    Submit({.targets = {target}, .plan = std::move(plan)}, {.share_of_spare = 1},
           [](const absl::Status&) {});
  });
}

}  // namespace tensoryard
