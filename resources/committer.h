#pragma once

#include <array>
#include <atomic>
#include <condition_variable>
#include <functional>
#include <memory>

#include "resources/effect.h"
#include "resources/request_ledger.h"
#include "resources/thread_pool.h"
#include "tensor/mutex.h"

namespace tensoryard {

// Takes writes through plan, log and apply. Thread-safe.
//
// Writes queue at their targets without holding a thread. The one at the head plans itself and
// those behind it, appends the whole group to the log once, and takes the targets' locks only to
// apply it. So a busy resource pays for the log once a group, and readers never wait for the log.
class Committer {
 public:
  // `log` may be null. All four must outlive every write.
  Committer(MemoryBudget& budget, ThreadPool& pool, RequestLedger& ledger, EffectLog* log)
      : budget_(budget), pool_(pool), ledger_(ledger), log_(log) {}

  // Calls `done` once, holding no lock. Writes to one target apply in the order submitted. With no
  // log, a small write that finds no queue finishes before this returns.
  void Submit(Write write, Origin origin, Callback<absl::Status> done);

  // Waits until all that had reached the log before this call has been applied, or has failed.
  void Drain();

  // Applies a plan that came from the log at `position`, while nothing else writes.
  static void Replay(WritePlan& plan, uint64_t position) { Apply(plan.changes_, position); }

  // A large write can hold its target's lock for seconds. Meanwhile this gives true, and runs
  // `resume` on the pool afterwards, so that a reader need not block its thread.
  bool ParkIfBusy(EffectTarget& target, std::function<void()> resume);
  // A cheap test of whether that can be so for any target.
  bool HasLongApply() const { return long_applies_.load(std::memory_order_relaxed) > 0; }

 private:
  struct Group;

  static bool IsFirstInLine(const QueuedWrite& queued);
  // False if the write was postponed.
  static bool Plan(QueuedWrite& queued, WritePlan& plan);
  static void Apply(std::vector<Change>& changes, uint64_t position);

  void RunGroup(std::shared_ptr<QueuedWrite> head);
  std::shared_ptr<QueuedWrite> NextMember(const Group& group);
  void MarkLongApply(const Group& group, bool under_way);
  void Finish(Group& group, const absl::StatusOr<uint64_t>& position);

  MemoryBudget& budget_;
  ThreadPool& pool_;
  RequestLedger& ledger_;
  EffectLog* const log_;
  // Guards every target's queue. One lock lets a write join several queues at one instant, which
  // keeps their orders consistent and so rules out deadlock.
  Mutex mu_;
  // Groups between log and apply, in two counts. Drain turns to the other and waits out the one.
  std::array<int64_t, 2> in_flight_ ABSL_GUARDED_BY(mu_) = {};
  size_t epoch_ ABSL_GUARDED_BY(mu_) = 0;
  Mutex drain_mu_;
  std::condition_variable_any drained_;
  std::atomic<int> long_applies_ = 0;
};

}  // namespace tensoryard
