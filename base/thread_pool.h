// The daemon's worker threads.
#pragma once

#include <condition_variable>
#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <string>
#include <thread>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/strings/string_view.h"
#include "base/mutex.h"

namespace tensoryard {

// Work that touches more bytes than this, a few hundred microseconds' worth, moves from the network
// threads to the pool. For smaller work, switching threads would be a noticeable share of the time.
inline constexpr int64_t kMaxInlineBytes = 1 << 20;

// The number of threads that keeps the machine busy: one for each core, and at least two.
int MachineThreadCount();

// Runs short and long tasks, on separate threads. Thread-safe.
//
// Short tasks take a millisecond or so, and never block. They run oldest first on a fixed number of
// threads, and so never wait for long ones.
//
// Each long task has an *owner*, such as its container. Normally `thread_count` long tasks run at
// once, and the owner with the fewest running goes next. An owner with no task running may exceed
// that limit, by up to 14 threads in all, so one busy owner cannot hold up the others.
//
// Scheduling never blocks or fails, and the queues are unbounded.
class ThreadPool {
 public:
  explicit ThreadPool(int thread_count);
  // Finishes every task, including those that tasks add meanwhile.
  ~ThreadPool();

  // Schedule queues a short task, and ScheduleLong a long one.
  void Schedule(std::function<void()> task);
  void ScheduleLong(absl::string_view owner, std::function<void()> task);
  // Queues a long task if `cost_bytes`, the bytes that it will touch, exceeds kMaxInlineBytes, and
  // a short task otherwise.
  void Schedule(int64_t cost_bytes, absl::string_view owner, std::function<void()> task) {
    cost_bytes > kMaxInlineBytes ? ScheduleLong(owner, std::move(task)) : Schedule(std::move(task));
  }

  // Whether the calling thread is running a long task of any pool.
  static bool IsInLongTask();
  // Calls `work` with each number below `count`, in any order, and returns when all calls have. In
  // a long task, cores that no other long task uses take a share, under the caller's CurrentWork.
  static void ForEach(size_t count, absl::FunctionRef<void(size_t)> work);
  // Like ForEach, for blocks of the range from 0 to `count`, each of whose items touches
  // `item_bytes`. A range of up to kMaxInlineBytes is one block.
  static void ForEachBlock(int64_t count, int64_t item_bytes,
                           absl::FunctionRef<void(int64_t begin, int64_t end)> work);
  // The cores that no long task is using or waiting for.
  int idle_core_count();

  // The numbers of tasks that are queued and have not started.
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
  // Returns the owner whose next task may start now, or owners_.end() if there is none.
  Owners::iterator NextOwner() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  // If a long task may start now, wakes an idle thread for it or starts a new thread.
  void WakeLongThread() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  void EndTask() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);

  const int thread_count_;
  Mutex mu_;
  std::condition_variable_any short_added_;
  std::condition_variable_any long_added_;
  std::condition_variable_any drained_;
  std::deque<std::function<void()>> short_tasks_ ABSL_GUARDED_BY(mu_);
  Owners owners_ ABSL_GUARDED_BY(mu_);  // Owners with a queued or running long task.
  uint64_t turns_ ABSL_GUARDED_BY(mu_) = 0;
  int64_t unfinished_ ABSL_GUARDED_BY(mu_) = 0;  // Short and long tasks, queued or running.
  int running_long_ ABSL_GUARDED_BY(mu_) = 0;
  bool stopping_ ABSL_GUARDED_BY(mu_) = false;
  std::vector<std::thread> short_threads_;
  std::vector<std::thread> long_threads_ ABSL_GUARDED_BY(mu_);  // Started as they are needed.
};

}  // namespace tensoryard
