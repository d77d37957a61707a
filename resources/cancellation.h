#pragma once

#include <atomic>
#include <chrono>

#include "absl/status/status.h"

namespace tensoryard {

// Tells the work of one request that nobody waits for it any more. Thread-safe.
class Cancellation {
 public:
  using Clock = std::chrono::steady_clock;

  explicit Cancellation(Clock::time_point deadline = Clock::time_point::max())
      : deadline_(deadline) {}

  void Cancel() { cancelled_ = true; }

  // CANCELLED or DEADLINE_EXCEEDED if no further work should start.
  absl::Status Check() const {
    if (cancelled_) return absl::CancelledError("the request was cancelled before this op ran");
    if (deadline_ != Clock::time_point::max() && Clock::now() >= deadline_) {
      return absl::DeadlineExceededError("the deadline passed before this op ran");
    }
    return absl::OkStatus();
  }

 private:
  const Clock::time_point deadline_;
  std::atomic<bool> cancelled_ = false;
};

}  // namespace tensoryard
