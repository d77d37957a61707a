#pragma once

#include <chrono>
#include <functional>
#include <map>
#include <memory>
#include <set>

#include "resources/resource_manager.h"

namespace tensoryard::tf_ps {

// Keeps a context's functions from overtaking its earlier ops, which a client sends by another way
// and does not wait for. Both take their ids from one counter, so a missing id is an op that is on
// its way, or else one that went to another task or was given up. Thread-safe.
class OpOrder : public std::enable_shared_from_this<OpOrder> {
 public:
  explicit OpOrder(ResourceManager& manager) : manager_(manager) {}

  // Whether the client's ops may go to other tasks, and whether it streams them.
  void SetShared(bool is_shared);
  void NoteStream();

  // For each op that is enqueued. It is finished once it has run, or is held up by one that waits.
  void Receive(int64_t id);
  void Finish(int64_t id);

  // Runs `go` now or, once the ops before `id` have finished, on the pool.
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
  // No id up to this one is missing. It is below 0 before the first.
  int64_t frontier_ ABSL_GUARDED_BY(mu_) = -1;
  std::set<int64_t> seen_ ABSL_GUARDED_BY(mu_);  // Beyond the frontier.
  int64_t last_received_ ABSL_GUARDED_BY(mu_) = -1;
  std::multiset<int64_t> unfinished_ ABSL_GUARDED_BY(mu_);
  std::multimap<int64_t, Waiter> waiters_ ABSL_GUARDED_BY(mu_);
  Instant last_vain_wait_ ABSL_GUARDED_BY(mu_) = Now() - std::chrono::hours(1);
};

}  // namespace tensoryard::tf_ps
