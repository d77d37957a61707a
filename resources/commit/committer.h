// The commit path, which every write takes. effect.h defines its terms.
#pragma once

#include <array>
#include <atomic>
#include <functional>
#include <memory>
#include <mutex>
#include <set>

#include "base/mutex.h"
#include "base/thread_pool.h"
#include "resources/commit/effect.h"
#include "resources/commit/request_ledger.h"

namespace tensoryard {

// Takes each write through three steps: plan (compute its effects), log, and apply.
//
// Writes queue at their targets without holding a thread. The write at the head of a queue and
// those behind it form a *group*, which is planned in order, appended to the log as one record, and
// then applied. The targets' locks are taken only to apply. So a busy resource pays for the log
// once per group, and readers never wait for the log. If the log refuses a group, none of it is
// applied.
//
// A write that has to wait, such as a take from an empty staging map, *parks*: it leaves the queue.
// The write that unblocks it puts it back directly behind itself, so no later arrival comes between
// the two. A write with several targets parks at one of them, and returns to the front of all their
// queues. *Upkeep* is a write that the timer submits, for changes that time alone causes.
//
// Thread-safe. Planners and callbacks run on the submitting thread, the pool or the log's threads.
// Drain and StopUpkeep block.
class Committer {
 public:
  struct Backlog {
    int64_t writes = 0;  // Submitted, and neither parked nor finished.
    int64_t waiters = 0;
    Instant oldest_waiter = kNever;
  };

  using WaiterVisitor = std::function<void(const Sender&, Instant since, std::string awaited)>;
  using Observer = std::function<void(const Change&)>;

  // `log` may be null. All arguments must outlive every write.
  Committer(MemoryBudget& budget, ThreadPool& pool, Timer& timer, RequestLedger& ledger,
            EffectLog* log)
      : budget_(budget), pool_(pool), timer_(timer), ledger_(ledger), log_(log) {}

  // Submits `write`, and calls `done` once with no lock held. Writes to one target apply in the
  // order submitted, unless they park. Without a log, a small write to an idle target usually
  // finishes before Submit returns.
  void Submit(Write write, Origin origin, Callback<absl::Status> done);

  // Sets the maximum number of parked writes. One more gets RESOURCE_EXHAUSTED. Call this before
  // the first Submit.
  void LimitWaiters(size_t count) { max_waiters_ = count; }
  // `observer` sees each change just before it is applied, under its target's lock. Call this
  // before the first Submit.
  void Observe(Observer observer) { observer_ = std::move(observer); }
  Backlog backlog();
  static size_t WaiterCount(EffectTarget& target);
  // Calls `visit` for the `most` oldest writes that are parked at `target`, once the writes before
  // this call have ended, and then calls `done`.
  void VisitWaiters(const std::shared_ptr<EffectTarget>& target, size_t most, WaiterVisitor visit,
                    Callback<absl::Status> done);
  // What planners get from WritePlan::owned_hash_slots.
  OwnedHashSlots& owned_hash_slots() { return owned_hash_slots_; }

  // Starts the target's upkeep, unless it is running already or the target needs none.
  void StartUpkeep(const std::shared_ptr<EffectTarget>& target);
  // Stops the target's upkeep. Blocks until any upkeep write in progress has finished.
  void StopUpkeep(const std::shared_ptr<EffectTarget>& target);
  // Marks a deleted or replaced target: ends its upkeep, and makes its parked writes give up.
  void Retire(EffectTarget& target);

  // Blocks until every group that had reached the log before this call is applied or has failed.
  void Drain();

  // Applies a plan that was read from the log at `position`. Nothing else may write meanwhile.
  static void Replay(WritePlan& plan, uint64_t position);

  // Lets a reader avoid blocking its thread on the target's lock. Applying a write can take seconds
  // if it is large or must wait for a long read. During such a *long apply*, this returns true and
  // runs `resume` on the pool afterwards. Otherwise it returns false and drops `resume`.
  bool ParkIfBusy(EffectTarget& target, std::function<void()> resume);
  // Whether any target is in a long apply. A cheap test to make before ParkIfBusy.
  bool HasLongApply() const { return long_applies_.load(std::memory_order_relaxed) > 0; }

 private:
  struct Group;

  using QueuedPtr = std::shared_ptr<QueuedWrite>;
  using Targets = absl::InlinedVector<EffectTarget*, 4>;

  // TryStart, Wake, TakeParked, Unpark, UnparkAll and ArmUpkeep require their targets' `queue_mu_`.

  // Counts a group as on its way to the log, and returns its epoch.
  size_t EnterEpoch();

  // If `queued` heads the queues of all its targets, marks its group as started and returns true.
  // The caller must then run or schedule that group.
  bool TryStart(const QueuedWrite& queued);
  // `targets` are the targets of `changes`. The caller has locked them, and Apply unlocks them.
  static void Apply(std::vector<Change>& changes, const Targets& targets, uint64_t position,
                    const Observer& observer);
  static Targets TargetsOf(const std::vector<Change>& changes);
  // Locks all of `targets` or none. With `waits_briefly` it waits a moment for current readers.
  static bool TryLock(const Targets& targets, bool waits_briefly);
  void ScheduleGroup(QueuedPtr head);
  void RunGroup(QueuedPtr head);
  // Plans `queued` into `group`. Returns false if the write postponed itself.
  bool Plan(QueuedWrite& queued, Group& group);
  QueuedPtr NextMember(const Group& group);
  void MarkLongApply(const Group& group, bool under_way);
  // Applies a group that the log has accepted, and calls Finish. If a long read holds a target's
  // lock, the work moves to one of the pool's threads for long tasks.
  void ApplyGroup(const std::shared_ptr<Group>& group, uint64_t position, bool is_long_task);
  void Finish(Group& group, const absl::StatusOr<uint64_t>& position);

  // The methods from here on are defined in committer_waits.cc.

  absl::Status CheckMayPark(const Allocator& allocator);
  // Moves the write to the parked writes of `target`. `queued` stays as an empty placeholder in its
  // group.
  void Park(QueuedWrite& queued, const std::shared_ptr<EffectTarget>& target, Instant until,
            bool awaits_change);
  // Plans a write that was parked. Runs `give_up` instead if the write has timed out or been
  // cancelled, or a target is retired.
  absl::Status Resume(QueuedWrite& queued, WritePlan& plan);
  // Wakes the parked write that NextToWake names, if any, and those that await a change.
  void WakeNext(EffectTarget& target, WritePlan& plan);
  // Moves a parked write directly behind the started groups of all its targets. The caller's group
  // must be one of those. Returns false if the write is not parked at `target`.
  bool Wake(EffectTarget& target, Ticket ticket);
  // Null if there is no such parked write.
  QueuedPtr TakeParked(EffectTarget& target, Ticket ticket);
  // Unpark and UnparkAll move parked writes to the back of their targets' queues.
  void Unpark(EffectTarget& target, const Ticket& ticket);
  void UnparkAll(EffectTarget& target);
  // Brings the next upkeep forward to `due`, if that is earlier.
  void ArmUpkeep(const std::shared_ptr<EffectTarget>& target, Instant due);

  MemoryBudget& budget_;
  ThreadPool& pool_;
  Timer& timer_;
  RequestLedger& ledger_;
  EffectLog* const log_;
  Observer observer_;
  OwnedHashSlots owned_hash_slots_;
  const EffectTarget::UpkeepRequest request_upkeep_ = [this](const auto& target, Instant due) {
    const auto lock = target->queue_mu_.Lock();
    ArmUpkeep(target, due);
  };
  Mutex waiters_mu_;
  size_t max_waiters_ = SIZE_MAX;
  std::set<Ticket> waiters_ ABSL_GUARDED_BY(waiters_mu_);  // The writes parked at any target.
  std::atomic<size_t> changes_awaited_ = 0;  // How many of those any change is to wake.
  std::atomic<int64_t> unanswered_ = 0;
  // Counts the groups between log and apply, by epoch. Drain switches `epoch_` and waits for the
  // old epoch's count to reach 0, so newer groups cannot delay it.
  std::array<std::atomic<int>, 2> in_flight_ = {};
  std::atomic<size_t> epoch_ = 0;
  Mutex drain_mu_;
  std::atomic<int> long_applies_ = 0;
  std::atomic<uint64_t> tickets_issued_ = 0;
};

}  // namespace tensoryard
