#pragma once

#include <array>
#include <atomic>
#include <condition_variable>
#include <functional>
#include <memory>
#include <set>

#include "base/mutex.h"
#include "base/thread_pool.h"
#include "resources/commit/effect.h"
#include "resources/commit/request_ledger.h"

namespace tensoryard {

// Takes writes through plan, log and apply. Thread-safe.
//
// Writes queue at their targets without holding a thread. The one at the head plans itself and
// those behind it, appends the whole group to the log once, and takes the targets' locks only to
// apply it. So a busy resource pays for the log once a group, and readers never wait for the log.
//
// A write that has to wait leaves the queue. The write that lets it go on puts it back right behind
// itself, so the two commit together and no later arrival comes between them.
class Committer {
 public:
  struct Backlog {
    int64_t writes = 0;  // That have been submitted, and have neither parked nor ended.
    int64_t waiters = 0;
    Instant oldest_waiter = kNever;
  };

  using Observer = std::function<void(const Change&)>;

  // `log` may be null. All five must outlive every write.
  Committer(MemoryBudget& budget, ThreadPool& pool, Timer& timer, RequestLedger& ledger,
            EffectLog* log)
      : budget_(budget), pool_(pool), timer_(timer), ledger_(ledger), log_(log) {}

  // Calls `done` once, holding no lock. Writes to one target apply in the order submitted. With no
  // log, a small write that finds no queue finishes before this returns.
  void Submit(Write write, Origin origin, Callback<absl::Status> done);

  // A write that would park beside this many gets RESOURCE_EXHAUSTED. For before any other use.
  void LimitWaiters(size_t count) { max_waiters_ = count; }
  // It sees each change just before it is applied, under its target's lock. Likewise.
  void Observe(Observer observer) { observer_ = std::move(observer); }
  Backlog backlog();

  // Puts a target into service, unless it is already.
  void StartUpkeep(const std::shared_ptr<EffectTarget>& target);
  // Takes it out of service again. Blocks until no upkeep of it is under way.
  void StopUpkeep(const std::shared_ptr<EffectTarget>& target);
  // Ends its upkeep, and every wait at it.
  void Retire(EffectTarget& target);

  // Waits until all that had reached the log before this call has been applied, or has failed.
  void Drain();

  // Applies a plan that came from the log at `position`, while nothing else writes.
  static void Replay(WritePlan& plan, uint64_t position);

  // A write can take seconds to apply, if it is large or must wait for a long read. Meanwhile this
  // gives true, and runs `resume` on the pool afterwards, so that a reader need not block its
  // thread.
  bool ParkIfBusy(EffectTarget& target, std::function<void()> resume);
  // A cheap test of whether that can be so for any target.
  bool HasLongApply() const { return long_applies_.load(std::memory_order_relaxed) > 0; }

 private:
  struct Group;

  using QueuedPtr = std::shared_ptr<QueuedWrite>;
  using Targets = absl::InlinedVector<EffectTarget*, 4>;

  static bool IsFirstInLine(const QueuedWrite& queued);
  // `targets` are those of `changes`. It takes them locked, and unlocks them.
  static void Apply(std::vector<Change>& changes, const Targets& targets, uint64_t position,
                    const Observer& observer);
  static Targets TargetsOf(const std::vector<Change>& changes);
  // All or none. It waits for the readers that there are only if it `waits_briefly`.
  static bool TryLock(const Targets& targets, bool waits_briefly);
  void ScheduleGroup(QueuedPtr head);
  void RunGroup(QueuedPtr head);
  // False if the write was postponed.
  bool Plan(QueuedWrite& queued, Group& group);
  QueuedPtr NextMember(const Group& group);
  void MarkLongApply(const Group& group, bool under_way);
  // Applies a group that the log has taken, and finishes it. If a long read is in the way, that
  // moves to a long task.
  void ApplyGroup(const std::shared_ptr<Group>& group, uint64_t position, bool is_long_task);
  void Finish(Group& group, const absl::StatusOr<uint64_t>& position);

  // These are in committer_waits.cc.

  absl::Status CheckMayPark(const Allocator& allocator);
  // Leaves `queued` a husk that only holds its place in its group.
  void Park(QueuedWrite& queued, Instant until);
  // Runs the planner or, if the write has waited in vain, `give_up`.
  absl::Status Resume(QueuedWrite& queued, WritePlan& plan);
  // Puts the parked write that the target names, if any, at this place in its queue.
  void WakeNext(EffectTarget& target, WritePlan& plan, size_t place);
  // Both send parked writes to the back of their queue.
  void Unpark(EffectTarget& target, const Ticket& ticket) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  void UnparkAll(EffectTarget& target) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  // Brings the next upkeep forward to `due`, if that is earlier.
  void ArmUpkeep(const std::shared_ptr<EffectTarget>& target, Instant due)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);

  MemoryBudget& budget_;
  ThreadPool& pool_;
  Timer& timer_;
  RequestLedger& ledger_;
  EffectLog* const log_;
  Observer observer_;
  // Guards every target's queue. One lock lets a write join several queues at one instant, which
  // keeps their orders consistent and so rules out deadlock.
  Mutex mu_;
  size_t max_waiters_ = SIZE_MAX;
  std::set<Ticket> waiters_ ABSL_GUARDED_BY(mu_);  // Those parked at all targets.
  std::atomic<int64_t> unanswered_ = 0;
  // Groups between log and apply, in two counts. Drain turns to the other and waits out the one.
  std::array<int64_t, 2> in_flight_ ABSL_GUARDED_BY(mu_) = {};
  size_t epoch_ ABSL_GUARDED_BY(mu_) = 0;
  Mutex drain_mu_;
  std::condition_variable_any drained_;
  std::atomic<int> long_applies_ = 0;
  std::atomic<uint64_t> tickets_issued_ = 0;
};

}  // namespace tensoryard
