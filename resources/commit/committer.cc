#include "resources/commit/committer.h"

#include <algorithm>
#include <iterator>
#include <thread>
#include <utility>

#include "resources/commit/queued_write.h"

namespace tensoryard {
namespace {

// Bounds how long a group keeps readers out, and how long its first write waits for its last.
constexpr int64_t kMaxGroupBytes = 4 << 20;
constexpr size_t kMaxGroupWrites = 256;

// A write's callback may submit another write, which runs inline, and so on. This bounds the depth
// of that recursion.
constexpr int kMaxNestedGroups = 8;
thread_local int nested_groups = 0;

constexpr std::chrono::seconds kUpkeepPauseAfterFailure(1);

}  // namespace

struct Committer::Group {
  Group(MemoryBudget& budget, const OwnedHashSlots& owned) : plan({.budget = &budget}, &owned) {}

  absl::string_view container() const {
    return members.front()->write.targets.front()->container();
  }

  absl::InlinedVector<std::shared_ptr<QueuedWrite>, 1> members;
  int64_t cost_bytes = 0;
  WritePlan plan;
  size_t epoch = 0;
};

void Committer::Submit(Write write, Origin origin, Callback<absl::Status> done) {
  // Such a write gets a group of its own, on a thread that may block.
  for (const auto& target : write.targets) {
    if (target->MayWaitForDisk(write.has_rows))
      write.cost_bytes = std::max(write.cost_bytes, kMaxGroupBytes);
  }
  auto queued = std::make_shared<QueuedWrite>(
      QueuedWrite{std::move(write), std::move(origin), std::move(done)});
  unanswered_.fetch_add(1, std::memory_order_relaxed);
  if (queued->write.give_up != nullptr) {
    queued->ticket = {Now() - queued->origin.waited, ++tickets_issued_};
  }
  for (const auto& target : queued->write.targets)
    queued->write.targets.front()->queue_mu_.Join(target->queue_mu_);
  {
    const auto lock = queued->write.targets.front()->queue_mu_.Lock();
    for (const auto& target : queued->write.targets) target->writers_.push_back(queued);
    if (!TryStart(*queued)) return;
  }
  if (queued->write.cost_bytes > kMaxInlineBytes || nested_groups == kMaxNestedGroups)
    return ScheduleGroup(std::move(queued));
  ++nested_groups;
  RunGroup(std::move(queued));
  --nested_groups;
}

bool Committer::TryStart(const QueuedWrite& queued) {
  const auto heads = [&](const auto& target) { return target->writers_.front().get() == &queued; };
  if (!std::ranges::all_of(queued.write.targets, heads)) return false;
  for (const auto& target : queued.write.targets) target->started_ = 1;
  return true;
}

void Committer::ScheduleGroup(QueuedPtr head) {
  const int64_t cost_bytes = head->write.cost_bytes;
  const std::shared_ptr<EffectTarget> target = head->write.targets.front();
  pool_.Schedule(cost_bytes, target->container(),
                 [this, head = std::move(head)] { RunGroup(head); });
}

void Committer::RunGroup(QueuedPtr head) {
  auto group = std::make_shared<Group>(budget_, owned_hash_slots_);
  for (auto next = std::move(head); next != nullptr && Plan(*next, *group);
       next = NextMember(*group)) {
    group->cost_bytes += std::min(next->write.cost_bytes, kMaxGroupBytes);
    group->members.push_back(next);
    for (const auto& target : next->write.targets) WakeNext(*target, group->plan);
  }
  for (const Change& change : group->plan.changes_)
    group->cost_bytes += change.effect->repeated_bytes;
  group->epoch = EnterEpoch();
  const bool is_long_task = group->members.front()->write.cost_bytes > kMaxInlineBytes;
  if (log_ == nullptr || group->plan.changes_.empty()) return ApplyGroup(group, 0, is_long_task);
  log_->Append(group->plan.changes_, group->plan.receipts_,
               [this, group](const absl::StatusOr<uint64_t>& position) {
                 if (!position.ok()) return Finish(*group, position);
                 if (ThreadPool::IsInLongTask())
                   return ApplyGroup(group, *position, /*is_long_task=*/true);
                 // Apply only small groups on the log's thread, which has other groups to answer.
                 if (group->cost_bytes <= kMaxInlineBytes || *position == 0)
                   return ApplyGroup(group, *position, /*is_long_task=*/false);
                 pool_.ScheduleLong(group->container(), [this, group, at = *position] {
                   ApplyGroup(group, at, /*is_long_task=*/true);
                 });
               });
}

size_t Committer::EnterEpoch() {
  while (true) {
    const size_t epoch = epoch_;
    ++in_flight_.at(epoch);
    if (epoch == epoch_) return epoch;
    --in_flight_.at(
        epoch);  // Drain has switched it meanwhile, and the next Drain would miss the group.
  }
}

void Committer::Drain() {
  const MutexLock one_at_a_time(drain_mu_);
  const size_t epoch = epoch_.fetch_xor(1);
  while (in_flight_.at(epoch) > 0) std::this_thread::sleep_for(std::chrono::microseconds(50));
}

Committer::QueuedPtr Committer::NextMember(const Group& group) {
  const auto& targets = group.members.front()->write.targets;
  if (targets.size() > 1 || group.members.size() >= kMaxGroupWrites) return nullptr;
  if (group.members.front()->goes_alone) return nullptr;
  const auto lock = targets.front()->queue_mu_.Lock();
  const auto& writers = targets.front()->writers_;
  if (writers.size() == group.members.size()) return nullptr;
  const auto& next = *std::next(writers.begin(), group.members.size());
  const bool fits = next->write.cost_bytes <= kMaxGroupBytes - group.cost_bytes;
  if (next->write.targets.size() > 1 || !fits || next->goes_alone) return nullptr;
  ++targets.front()->started_;
  return next;
}

bool Committer::Plan(QueuedWrite& queued, Group& group) {
  WritePlan& plan = group.plan;
  const size_t earlier = plan.changes_.size();
  if (queued.write.is_transaction && earlier > 0) return false;
  plan.is_transaction_ = queued.write.is_transaction;
  plan.ticket_ = queued.ticket;
  plan.allocator_ = {.budget = &budget_.For(queued.write.targets.front()->container()),
                     .share_of_spare = queued.origin.share_of_spare};
  const CurrentWork::Check check = [&queued] { return queued.CheckWanted(); };
  const CurrentWork work(&check);
  if (queued.has_parked) {
    queued.planned = Resume(queued, plan);
  } else {
    queued.planned = queued.CheckWanted();
    if (queued.planned.ok()) queued.planned = queued.write.plan(plan);
  }
  plan.EndWrite(/*is_kept=*/queued.planned.ok(), earlier);
  if (const auto until = std::exchange(plan.parked_until_, std::nullopt)) {
    std::shared_ptr<EffectTarget> target = std::exchange(plan.parked_at_, nullptr);
    if (target == nullptr) target = queued.write.targets.front();
    const bool awaits_change = std::exchange(plan.awaits_change_, false);
    if (absl::Status refusal = queued.has_parked ? absl::OkStatus() : CheckMayPark(plan.allocator_);
        refusal.ok()) {
      Park(queued, target, *until, awaits_change);
    } else {
      queued.write.give_up(plan, absl::StatusCode::kCancelled).IgnoreError();
      queued.planned = target->WithName(refusal);
    }
  }
  Outputs result = std::exchange(plan.result_, {});
  group.cost_bytes += KeptBytes(result);
  if (plan.changes_.size() > earlier && !queued.origin.receipt.id.client.empty()) {
    Receipt& receipt = plan.receipts_.emplace_back(queued.origin.receipt);
    if (!result.empty()) receipt.results.push_back({receipt.ops_done - 1, std::move(result)});
  }
  return !std::exchange(plan.postponed_, false);
}

Committer::Targets Committer::TargetsOf(const std::vector<Change>& changes) {
  Targets targets;
  for (const Change& change : changes) targets.push_back(change.target.get());
  std::ranges::sort(targets);
  targets.erase(std::unique(targets.begin(), targets.end()), targets.end());
  return targets;
}

// All locks are held together, so that a write to several targets is seen whole.
bool Committer::TryLock(const Targets& targets, bool waits_briefly) ABSL_NO_THREAD_SAFETY_ANALYSIS {
  const auto* const busy =
      std::ranges::find_if_not(targets, [&](EffectTarget* target) ABSL_NO_THREAD_SAFETY_ANALYSIS {
        return waits_briefly ? target->mu_.try_lock_briefly() : target->mu_.try_lock();
      });
  if (busy == targets.end()) return true;
  for (const auto* locked = targets.begin(); locked != busy; ++locked) (*locked)->mu_.unlock();
  return false;
}

void Committer::Replay(WritePlan& plan, uint64_t position) ABSL_NO_THREAD_SAFETY_ANALYSIS {
  const Targets targets = TargetsOf(plan.changes_);
  for (EffectTarget* target : targets) target->mu_.lock();
  Apply(plan.changes_, targets, position, nullptr);
}

void Committer::Apply(std::vector<Change>& changes, const Targets& targets, uint64_t position,
                      const Observer& observer) ABSL_NO_THREAD_SAFETY_ANALYSIS {
  const auto apply = [&](size_t i) ABSL_NO_THREAD_SAFETY_ANALYSIS {
    changes[i].target->Apply(*changes[i].effect);
    changes[i].target->version_.sequence = changes[i].effect->sequence;
  };
  // A transaction's changes, if each has a resource to itself, can be applied in any order.
  const bool is_parallel =
      changes.size() == targets.size() && !changes.empty() && changes.front().is_in_transaction;
  for (size_t i = 0; i < changes.size(); ++i) {
    if (observer != nullptr) observer(changes[i]);
    if (!is_parallel) apply(i);
  }
  if (is_parallel) ThreadPool::ForEach(changes.size(), apply);
  for (EffectTarget* target : targets) {
    ++target->version_.count;
    target->version_.position = std::max(target->version_.position, position);
    target->mu_.unlock();
  }
}

bool Committer::ParkIfBusy(EffectTarget& target, std::function<void()> resume) {
  const auto lock = target.queue_mu_.Lock();
  if (target.in_long_apply_) target.parked_readers_.push_back(std::move(resume));
  return target.in_long_apply_;
}

void Committer::MarkLongApply(const Group& group, bool under_way) {
  const auto lock = group.members.front()->write.targets.front()->queue_mu_.Lock();
  long_applies_ += under_way ? 1 : -1;
  for (const auto& target : group.members.front()->write.targets) {
    target->in_long_apply_ = under_way;
    for (auto& resume : std::exchange(target->parked_readers_, {}))
      pool_.Schedule(std::move(resume));
  }
}

void Committer::ApplyGroup(const std::shared_ptr<Group>& group, uint64_t position,
                           bool is_long_task) {
  const Targets targets = TargetsOf(group->plan.changes_);
  bool parks_readers = group->members.front()->write.cost_bytes > kMaxGroupBytes;
  if (parks_readers) MarkLongApply(*group, true);
  if (!TryLock(targets, /*waits_briefly=*/true)) {
    if (!is_long_task) {
      if (parks_readers) MarkLongApply(*group, false);
      return pool_.ScheduleLong(group->container(), [this, group, position] {
        ApplyGroup(group, position, /*is_long_task=*/true);
      });
    }
    if (!std::exchange(parks_readers, true)) MarkLongApply(*group, true);
    // Poll instead of queueing at the lock, which would make every later reader block its thread
    // too. Every 16th attempt does queue briefly, to get past readers that overlap.
    for (int attempt = 1; !TryLock(targets, /*waits_briefly=*/attempt % 16 == 0); ++attempt)
      std::this_thread::sleep_for(std::chrono::microseconds(200));
  }
  Apply(group->plan.changes_, targets, position, observer_);
  for (const Receipt& receipt : group->plan.receipts_) ledger_.Add(receipt);
  if (parks_readers) MarkLongApply(*group, false);
  Finish(*group, position);
}

void Committer::Finish(Group& group, const absl::StatusOr<uint64_t>& position) {
  group.plan.changes_.clear();
  group.plan.receipts_.clear();
  group.plan.targets_.clear();

  // The log may have refused the group because of one member, such as a producer on a full disk. A
  // waiter and the write that woke it must not fail for each other, so each retries alone.
  const auto can_wait = [](const QueuedPtr& member) { return member->write.give_up != nullptr; };
  const bool splits = !position.ok() && !absl::IsUnknown(position.status()) &&
                      group.members.size() > 1 && std::ranges::any_of(group.members, can_wait);
  absl::InlinedVector<QueuedPtr, 1> heads;
  {
    const auto lock = group.members.front()->write.targets.front()->queue_mu_.Lock();
    for (const auto& target : group.members.front()->write.targets) {
      if (position.ok()) {
        ArmUpkeep(target, target->UpkeepDue());
      } else {
        ArmUpkeep(target, std::max(target->UpkeepDue(), Now() + kUpkeepPauseAfterFailure));
        // The parked writes may have decided to wait because of effects that are now discarded.
        UnparkAll(*target);
      }
      auto& writers = target->writers_;
      const auto rest =
          writers.erase(writers.begin(), std::next(writers.begin(), group.members.size()));
      for (const QueuedPtr& member : group.members) {
        if (!splits || member->done == nullptr) continue;
        (*writers.insert(rest, member->Detach()))->goes_alone = true;
      }
      target->started_ = 0;
      if (!writers.empty() && TryStart(*writers.front())) heads.push_back(writers.front());
    }
  }
  --in_flight_.at(group.epoch);
  for (const auto& head : heads) ScheduleGroup(head);
  for (const auto& member : group.members) {
    member->write = {};  // Free the write's memory before the caller is answered.
    // A log error overrides even a planner's error, which may rest on effects that are now
    // discarded.
    if (member->done == nullptr) continue;
    unanswered_.fetch_sub(1, std::memory_order_relaxed);
    member->done(position.ok() ? member->planned : position.status());
  }
}

}  // namespace tensoryard
