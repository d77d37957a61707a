// Orders an eager program's function calls after its earlier ops.
#pragma once

#include <chrono>
#include <functional>
#include <map>
#include <memory>
#include <set>

#include "resources/resource_manager.h"

namespace tensoryard::tf_ps {

// Keeps a context's functions from overtaking its earlier ops. A client streams ops without waiting
// for them but calls functions by a separate RPC, so a function can arrive first.
//
// Ops and functions take their ids from one counter, so a function waits until all lower ids have
// arrived and finished. A missing id may be an op in transit, but also one that went to another
// task or was never sent, so the wait for a missing id times out. No method blocks. Thread-safe.
class OpOrder : public std::enable_shared_from_this<OpOrder> {
 public:
  explicit OpOrder(ResourceManager& manager) : manager_(manager) {}

  // Record that the client's ops may also go to other tasks, and that it streams them. Both affect
  // how long a function waits for a missing id.
  void SetShared(bool is_shared);
  void NoteStream();

  // Call Receive when an op is enqueued. Call Finish once it has run, or as soon as it waits or is
  // queued behind an op that waits.
  void Receive(int64_t id);
  void Finish(int64_t id);

  // Runs `go` at once if the ops before `id` have finished, and otherwise later on the pool.
  void AfterEarlier(int64_t id, std::function<void()> go);

 private:
  struct Waiter {
    std::function<void()> go;
    std::vector<Timer::Alarm> alarms;
  };

  void See(int64_t id) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  void SkipTo(int64_t id) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  bool MayGo(int64_t id) const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  void Wake() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  Timer::Alarm GiveUpLater(int64_t last_id, Instant::duration patience);

  ResourceManager& manager_;
  Mutex mu_;
  bool is_shared_ ABSL_GUARDED_BY(mu_) = false;
  bool has_stream_ ABSL_GUARDED_BY(mu_) = false;
  // Every id up to this one has arrived or been given up on. Negative before the first id.
  int64_t frontier_ ABSL_GUARDED_BY(mu_) = -1;
  std::set<int64_t> seen_ ABSL_GUARDED_BY(mu_);  // The ids that have arrived above frontier_.
  int64_t last_received_ ABSL_GUARDED_BY(mu_) = -1;
  std::multiset<int64_t> unfinished_ ABSL_GUARDED_BY(mu_);
  std::multimap<int64_t, Waiter> waiters_ ABSL_GUARDED_BY(mu_);
  Instant last_vain_wait_ ABSL_GUARDED_BY(mu_) = Now() - std::chrono::hours(1);
};

}  // namespace tensoryard::tf_ps
