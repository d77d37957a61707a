#include "base/timer.h"

#include <algorithm>
#include <utility>

namespace tensoryard {

Timer::Alarm Timer::Set(Instant when, std::function<void()> task) {
  if (when == kNever) return {};
  const MutexLock lock(mu_);
  const Alarm alarm = {when, ++alarms_set_};
  tasks_.emplace(alarm, std::move(task));
  // Most alarms are cancelled long before they are due, and so never wake the thread.
  if (when < asleep_until_) {
    asleep_until_ = when;
    changed_.notify_one();
  }
  return alarm;
}

void Timer::Cancel(const Alarm& alarm) {
  if (alarm.when == kNever) return;
  const MutexLock lock(mu_);
  tasks_.erase(alarm);
}

void Timer::SetPaused(bool paused) {
  const MutexLock lock(mu_);
  paused_ = paused;
  changed_.notify_one();
}

void Timer::Stop() {
  {
    const MutexLock lock(mu_);
    if (std::exchange(stopping_, true)) return;
  }
  changed_.notify_one();
  thread_.join();
}

void Timer::Run() {
  const MutexLock lock(mu_);
  while (!stopping_) {
    const Instant now = Now();
    while (!paused_ && !tasks_.empty() && tasks_.begin()->first.when <= now) {
      pool_.Schedule(std::move(tasks_.extract(tasks_.begin()).mapped()));
    }
    const Instant next = paused_ || tasks_.empty() ? kNever : tasks_.begin()->first.when;
    asleep_until_ = std::min(next, asleep_until_ > now ? asleep_until_ : kNever);
    const Instant wake = std::min(asleep_until_, now + std::chrono::hours(1));
    changed_.wait_until(mu_, wake);
  }
}

}  // namespace tensoryard
