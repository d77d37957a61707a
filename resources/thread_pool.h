#pragma once

#include <condition_variable>
#include <cstdint>
#include <deque>
#include <functional>
#include <thread>
#include <vector>

#include "tensor/mutex.h"

namespace tensoryard {

// Work that touches more bytes than this, a few hundred microseconds' worth, leaves the network
// threads for the pool. Less than this would spend a noticeable share on the hand-over.
inline constexpr int64_t kMaxInlineBytes = 1 << 20;

// For a set of threads that is to fill the machine: one for each core, and at least two.
int MachineThreadCount();

// Runs tasks on a fixed number of threads, oldest first. Thread-safe.
class ThreadPool {
 public:
  explicit ThreadPool(int thread_count);
  // Finishes every task, including those that tasks add meanwhile.
  ~ThreadPool();

  void Schedule(std::function<void()> task);
  // Those that have not started.
  size_t task_count();

 private:
  // Waits for a task. Returns none once the pool is stopping and has run dry.
  std::function<void()> Take();

  Mutex mu_;
  std::condition_variable_any changed_;
  std::deque<std::function<void()>> tasks_ ABSL_GUARDED_BY(mu_);
  bool stopping_ ABSL_GUARDED_BY(mu_) = false;
  std::vector<std::thread> threads_;
};

}  // namespace tensoryard
