// Waits for the other side of an area without sleeping, where that pays.
#pragma once

#include <sched.h>

#include <algorithm>
#include <chrono>

namespace tensoryard {

// Waking a thread takes longer than a small op, so each side polls for a moment before it sleeps.
// A spin is wasted if the other side is slow, or is waiting for a core. So each wasted spin doubles
// the number of turns that go without one. Not thread-safe.
class Spinner {
 public:
  // Returns whether to spin in this turn.
  bool IsDue() {
    if (turns_to_skip_ == 0) return true;
    --turns_to_skip_;
    return false;
  }

  // Polls `is_ready` for at most kLongest, and returns its last result.
  template <typename Condition>
  bool Await(Condition is_ready) {
    using Clock = std::chrono::steady_clock;
    for (const Clock::time_point end = Clock::now() + kLongest; Clock::now() < end; sched_yield()) {
      for (int poll = 0; poll < kPollsBetweenYields; ++poll) {
        if (is_ready()) {
          penalty_ /= 2;
          return true;
        }
        Relax();
      }
    }
    turns_to_skip_ = penalty_;
    penalty_ = std::min(2 * penalty_ + 1, kMostSkipped);
    return is_ready();
  }

 private:
  static constexpr std::chrono::microseconds kLongest{90};
  static constexpr int kPollsBetweenYields = 128;
  static constexpr int kMostSkipped = 1024;

  static void Relax() {
#ifdef __x86_64__
    __builtin_ia32_pause();
#endif
  }

  int turns_to_skip_ = 0;
  int penalty_ = 0;
};

}  // namespace tensoryard
