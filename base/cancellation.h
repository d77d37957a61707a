// Lets work stop early when its request has been cancelled or has passed its deadline.
#pragma once

#include <atomic>
#include <functional>
#include <utility>

#include "absl/status/status.h"
#include "base/mutex.h"
#include "base/timer.h"

namespace tensoryard {

// The deadline and the cancelled flag of one request. Cancelling interrupts nothing: the request's
// work polls Check, or registers a callback with Watch. Thread-safe.
class Cancellation {
 public:
  explicit Cancellation(Instant deadline = kNever) : deadline_(deadline) {}

  Instant deadline() const { return deadline_; }
  // Moves the deadline to `deadline` if that is earlier. Call from one thread at a time. Work that
  // is already parked keeps waiting until the old deadline.
  void BringDeadlineForward(Instant deadline) { deadline_ = std::min(deadline_.load(), deadline); }

  void Cancel() {
    const MutexLock lock(mu_);
    cancelled_ = true;
    if (watcher_ != nullptr) std::exchange(watcher_, nullptr)();
  }

  // Makes a later Cancel call `watcher`, replacing any earlier watcher. `watcher` runs under this
  // object's lock, so it must be quick and must not use this object. It is not called when the
  // deadline passes.
  void Watch(std::function<void()> watcher) const {
    const MutexLock lock(mu_);
    watcher_ = std::move(watcher);
  }

  // CANCELLED or DEADLINE_EXCEEDED if no further work should start.
  absl::Status Check() const {
    if (cancelled_)
      return absl::CancelledError("the request was cancelled before this op took effect");
    if (const Instant end = deadline(); end != kNever && Now() >= end) {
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

// Returns cancellation->Check(), or OK if `cancellation` is null.
inline absl::Status CheckWanted(const Cancellation* cancellation) {
  return cancellation != nullptr ? cancellation->Check() : absl::OkStatus();
}

// Installs a thread-local cancellation check for the lifetime of this object. A long loop deep
// within a kernel or a planner can then stop early, with no parameter passed down to it.
class CurrentWork {
 public:
  using Check = std::function<absl::Status()>;

  // `check` must outlive this object. If it is null, CheckWanted always returns OK.
  explicit CurrentWork(const Check* check);
  CurrentWork(const CurrentWork&) = delete;
  ~CurrentWork();

  // Runs this thread's innermost check, or returns OK if there is none. Call it every few
  // milliseconds during long work, but only while that work has changed nothing.
  static absl::Status CheckWanted();
  // This thread's innermost check, or null, for a thread that helps with the work.
  static const Check* check();

 private:
  const Check* const outer_;
};

}  // namespace tensoryard
