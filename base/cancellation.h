#pragma once

#include <atomic>
#include <functional>
#include <utility>

#include "absl/status/status.h"
#include "base/mutex.h"
#include "base/timer.h"

namespace tensoryard {

// Tells the work of one request that nobody waits for it any more. Thread-safe.
class Cancellation {
 public:
  using Clock = std::chrono::steady_clock;

  explicit Cancellation(Instant deadline = kNever) : deadline_(deadline) {}

  Instant deadline() const { return deadline_; }
  // For one thread at a time. Work that is parked already does not notice.
  void BringDeadlineForward(Instant deadline) { deadline_ = std::min(deadline_.load(), deadline); }

  void Cancel() {
    const MutexLock lock(mu_);
    cancelled_ = true;
    if (watcher_ != nullptr) std::exchange(watcher_, nullptr)();
  }

  // Has a later Cancel call `watcher`, in place of any other. It must be quick, and must not use
  // this object. Nothing watches the deadline.
  void Watch(std::function<void()> watcher) const {
    const MutexLock lock(mu_);
    watcher_ = std::move(watcher);
  }

  // CANCELLED or DEADLINE_EXCEEDED if no further work should start.
  absl::Status Check() const {
    if (cancelled_)
      return absl::CancelledError("the request was cancelled before this op took effect");
    if (const Instant end = deadline(); end != kNever && Clock::now() >= end) {
      return absl::DeadlineExceededError("the deadline passed before this op took effect");
    }
    return absl::OkStatus();
  }

 private:
  std::atomic<Instant> deadline_;
  std::atomic<bool> cancelled_ = false;
  mutable Mutex mu_;
  mutable std::function<void()> watcher_ ABSL_GUARDED_BY(mu_);
};

// OK for null.
inline absl::Status CheckWanted(const Cancellation* cancellation) {
  return cancellation != nullptr ? cancellation->Check() : absl::OkStatus();
}

// While it exists, says whether the work that this thread is doing is still wanted. A long loop
// deep within a kernel or a planner can then stop early, with no parameter passed down to it.
class CurrentWork {
 public:
  using Check = std::function<absl::Status()>;

  // `check` must outlive it. With null the work is always wanted.
  explicit CurrentWork(const Check* check);
  CurrentWork(const CurrentWork&) = delete;
  ~CurrentWork();

  // For every few milliseconds of work that has changed nothing yet.
  static absl::Status CheckWanted();

 private:
  const Check* const outer_;
};

}  // namespace tensoryard
