// The clock by which a table's rows age.
#pragma once

#include <algorithm>
#include <atomic>
#include <chrono>
#include <optional>

#include "base/mutex.h"
#include "base/timer.h"

namespace tensoryard {

// How long a table has been in service, over all the daemons that have had it.
using ServiceTime = std::chrono::nanoseconds;

// Tells a table's ServiceTime. It runs between Start and Stop, except during a hold. So rows do not
// age while nobody can use them: while the daemon is down, or the table is a draft or on a standby.
// Thread-safe.
class ServiceClock {
 public:
  // Even a clock that stands advances by a nanosecond with each reading, which keeps uses in order.
  ServiceTime now() const {
    return is_running_ ? Now() - started_.load() : ServiceTime(++standing_at_);
  }
  bool is_running() const { return is_running_; }

  void Start() { Change(/*is_started=*/true, 0); }
  void Stop() { Change(/*is_started=*/false, 0); }
  void Hold() { Change(std::nullopt, 1); }
  void Release() { Change(std::nullopt, -1); }

  // Sets a clock that stands forward to a stored time. It never goes back.
  void CatchUp(ServiceTime time) {
    const MutexLock lock(mu_);
    if (!is_running_) standing_at_ = std::max(standing_at_.load(), time.count());
  }

 private:
  void Change(std::optional<bool> is_started, int more_holds) {
    const MutexLock lock(mu_);
    is_started_ = is_started.value_or(is_started_);
    holds_ += more_holds;
    const ServiceTime time = now();
    standing_at_ = time.count();
    if (!is_running_) started_ = Now() - time;
    is_running_ = is_started_ && holds_ == 0;
  }

  Mutex mu_;
  bool is_started_ ABSL_GUARDED_BY(mu_) = false;
  int holds_ ABSL_GUARDED_BY(mu_) = 0;
  std::atomic<bool> is_running_ = false;
  std::atomic<Instant> started_ =
      Instant();  // When a clock that had never stood would have shown 0.
  mutable std::atomic<ServiceTime::rep> standing_at_ = 0;
};

}  // namespace tensoryard
