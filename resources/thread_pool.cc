#include "resources/thread_pool.h"

#include <algorithm>
#include <utility>

namespace tensoryard {

int MachineThreadCount() {
  return std::max(2, static_cast<int>(std::thread::hardware_concurrency()));
}

ThreadPool::ThreadPool(int thread_count) {
  for (int i = 0; i < thread_count; ++i) {
    threads_.emplace_back([this] {
      while (const std::function<void()> task = Take()) task();
    });
  }
}

ThreadPool::~ThreadPool() {
  {
    const MutexLock lock(mu_);
    stopping_ = true;
  }
  changed_.notify_all();
  for (std::thread& thread : threads_) thread.join();
}

void ThreadPool::Schedule(std::function<void()> task) {
  {
    const MutexLock lock(mu_);
    tasks_.push_back(std::move(task));
  }
  changed_.notify_one();
}

size_t ThreadPool::task_count() {
  const MutexLock lock(mu_);
  return tasks_.size();
}

std::function<void()> ThreadPool::Take() {
  const MutexLock lock(mu_);
  while (tasks_.empty() && !stopping_) changed_.wait(mu_);
  if (tasks_.empty()) return nullptr;
  std::function<void()> task = std::move(tasks_.front());
  tasks_.pop_front();
  return task;
}

}  // namespace tensoryard
