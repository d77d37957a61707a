// Frees memory under pressure, so that a slow or idle client does not make other clients' writes
// fail.
#pragma once

#include <condition_variable>
#include <list>
#include <thread>

#include "kernels/dataset/engine.h"
#include "server/rpc/open_calls.h"

namespace tensoryard {

// Reclaims memory that holds no stored data: it drops replies that clients have not read, stops
// dataset passes, and compacts the holes that removed rows leave. Thread-safe.
//
// It runs two threads. One drops replies and stops passes, both periodically and when a reservation
// would otherwise be refused. The other compacts resources. A thread that reserves memory may hold
// any lock, so it frees nothing itself: it queues a request and waits briefly.
class MemoryReclaimer {
 public:
  // Starts the threads. The arguments must outlive the reclaimer.
  MemoryReclaimer(ResourceManager& manager, OpenCalls& calls, DatasetEngine& datasets);

  // The MemoryBudget::ShortageHandler. Blocks for up to half a second, and returns whether the
  // reservation is worth trying again.
  bool Relieve(const MemoryBudget::Shortage& shortage);
  // Whether it has compacted a resource since the last call.
  bool HasCompacted() { return has_compacted_.exchange(false); }
  // Joins the threads. Afterwards Relieve always returns false.
  void Stop();

 private:
  struct Request {
    MemoryBudget::Shortage shortage;
    std::optional<bool> is_relieved;
  };

  void Serve(const std::stop_token& stop);
  // Drops replies and stops passes to cover `shortage`. Returns the bytes that this will free,
  // which may take a moment to reach the budget.
  int64_t Free(const MemoryBudget::Shortage& shortage);
  // Keeps unread replies and idle passes within their bounds, even when no reservation is failing.
  void Sweep();
  void CompactResources(const std::stop_token& stop);

  ResourceManager& manager_;
  OpenCalls& calls_;
  DatasetEngine& datasets_;

  Mutex mu_;
  std::condition_variable_any asked_;
  std::condition_variable_any answered_;
  std::list<std::shared_ptr<Request>> requests_ ABSL_GUARDED_BY(mu_);
  std::atomic<bool> is_stopped_ = false;
  std::atomic<bool> has_compacted_ = false;
  std::jthread server_;
  std::jthread compactor_;
};

}  // namespace tensoryard
