#pragma once

#include <condition_variable>
#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <string>
#include <thread>
#include <vector>

#include "absl/strings/string_view.h"
#include "base/mutex.h"

namespace tensoryard {

// Work that touches more bytes than this, a few hundred microseconds' worth, leaves the network
// threads for the pool. Less than this would spend a noticeable share on the hand-over.
inline constexpr int64_t kMaxInlineBytes = 1 << 20;

// For a set of threads that is to fill the machine: one for each core, and at least two.
int MachineThreadCount();

// Runs short and long tasks, on separate threads. Thread-safe.
//
// Short tasks take a millisecond or so, and never block. They run oldest first on a fixed number of
// threads, and so never wait for long ones.
//
// Each long task has an *owner*, such as its container. As many run at once as there are short
// threads, and the owner that has fewest running goes next. An owner that has none running does not
// wait for that limit, so nobody's work stands behind another's.
class ThreadPool {
 public:
  explicit ThreadPool(int thread_count);
  // Finishes every task, including those that tasks add meanwhile.
  ~ThreadPool();

  void Schedule(std::function<void()> task);
  void ScheduleLong(absl::string_view owner, std::function<void()> task);
  // Either, by the bytes that the task will touch.
  void Schedule(int64_t cost_bytes, absl::string_view owner, std::function<void()> task) {
    cost_bytes > kMaxInlineBytes ? ScheduleLong(owner, std::move(task)) : Schedule(std::move(task));
  }

  // Those that have not started.
  size_t short_task_count();
  size_t long_task_count();

 private:
  struct Owner {
    std::deque<std::function<void()>> tasks;
    int running = 0;
    uint64_t last_turn = 0;
  };
  using Owners = std::map<std::string, Owner, std::less<>>;

  void RunShortTasks();
  void RunLongTasks();
  // The owner whose task may start now, or the end.
  Owners::iterator NextOwner() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  // Sees to it that a thread takes that task.
  void WakeLongThread() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  void EndTask() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);

  const int thread_count_;
  Mutex mu_;
  std::condition_variable_any short_added_;
  std::condition_variable_any long_added_;
  std::condition_variable_any drained_;
  std::deque<std::function<void()>> short_tasks_ ABSL_GUARDED_BY(mu_);
  Owners owners_ ABSL_GUARDED_BY(mu_);  // Those with a long task that waits or runs.
  uint64_t turns_ ABSL_GUARDED_BY(mu_) = 0;
  int64_t unfinished_ ABSL_GUARDED_BY(mu_) = 0;  // Tasks of both sorts.
  int running_long_ ABSL_GUARDED_BY(mu_) = 0;
  bool stopping_ ABSL_GUARDED_BY(mu_) = false;
  std::vector<std::thread> short_threads_;
  std::vector<std::thread> long_threads_ ABSL_GUARDED_BY(mu_);  // Started as they are needed.
};

}  // namespace tensoryard
