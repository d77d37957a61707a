#pragma once

#include <atomic>
#include <functional>
#include <utility>

#include "absl/status/status.h"
#include "resources/timer.h"
#include "tensor/mutex.h"

namespace tensoryard {

// Tells the work of one request that nobody waits for it any more. Thread-safe.
class Cancellation {
 public:
  using Clock = std::chrono::steady_clock;

  explicit Cancellation(Instant deadline = kNever) : deadline_(deadline) {}

  Instant deadline() const { return deadline_; }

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
    if (cancelled_) return absl::CancelledError("the request was cancelled before this op ran");
    if (deadline_ != kNever && Clock::now() >= deadline_) {
      return absl::DeadlineExceededError("the deadline passed before this op ran");
    }
    return absl::OkStatus();
  }

 private:
  const Instant deadline_;
  std::atomic<bool> cancelled_ = false;
  mutable Mutex mu_;
  mutable std::function<void()> watcher_ ABSL_GUARDED_BY(mu_);
};

// OK for null.
inline absl::Status CheckWanted(const Cancellation* cancellation) {
  return cancellation != nullptr ? cancellation->Check() : absl::OkStatus();
}

}  // namespace tensoryard
