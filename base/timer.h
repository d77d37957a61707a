// Monotonic time, and a timer that runs tasks at given instants.
#pragma once

#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <functional>
#include <map>
#include <thread>

#include "base/mutex.h"
#include "base/thread_pool.h"

namespace tensoryard {

using Instant = std::chrono::steady_clock::time_point;
inline constexpr Instant kNever = Instant::max();
inline Instant Now() { return std::chrono::steady_clock::now(); }

// Sleeps for `time`. Returns false, at once, if a stop is requested.
inline bool SleepUnlessStopped(const std::stop_token& stop, Instant::duration time) {
  Mutex mu;
  const MutexLock lock(mu);
  return !std::condition_variable_any().wait_for(mu, stop, time,
                                                 [&] { return stop.stop_requested(); });
}

// Schedules each task on a ThreadPool, as a short task, when its time comes. One thread serves all
// alarms. Thread-safe.
class Timer {
 public:
  // Identifies a task given to Set, so that it can be cancelled.
  struct Alarm {
    Instant when = kNever;
    uint64_t serial = 0;

    auto operator<=>(const Alarm&) const = default;  // NOLINT(modernize-use-nullptr)
  };

  // `pool` must exist from the first Set until Stop.
  explicit Timer(ThreadPool& pool) : pool_(pool), thread_([this] { Run(); }) {}
  ~Timer() { Stop(); }

  Alarm Set(Instant when, std::function<void()> task);
  // Removes the alarm. If it has already gone off, its task still runs.
  void Cancel(const Alarm& alarm);

  // Alarms that come due during a pause go off when it ends.
  void SetPaused(bool paused);
  // No alarm goes off once this returns.
  void Stop();

 private:
  void Run();

  ThreadPool& pool_;
  Mutex mu_;
  std::condition_variable_any changed_;
  std::map<Alarm, std::function<void()>> tasks_ ABSL_GUARDED_BY(mu_);
  uint64_t alarms_set_ ABSL_GUARDED_BY(mu_) = 0;
  Instant asleep_until_ ABSL_GUARDED_BY(mu_) = kNever;
  bool paused_ ABSL_GUARDED_BY(mu_) = false;
  bool stopping_ ABSL_GUARDED_BY(mu_) = false;
  std::thread thread_;
};

}  // namespace tensoryard
