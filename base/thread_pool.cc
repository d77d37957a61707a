#include "base/thread_pool.h"

#include <algorithm>
#include <atomic>
#include <memory>
#include <system_error>
#include <utility>

#include "base/cancellation.h"

namespace tensoryard {
namespace {

// The pool and the owner of the long task that this thread is running, if any.
thread_local ThreadPool* current_pool = nullptr;
thread_local absl::string_view current_owner;

// One call of ForEach. A helper may start after the call has returned, and then finds nothing left.
struct SharedLoop {
  void Run() {
    for (size_t i = next++; i < count; i = next++) {
      const CurrentWork current(check);
      work(i);
      if (++finished == count) finished.notify_one();
    }
  }

  const size_t count;
  const absl::FunctionRef<void(size_t)> work;
  const CurrentWork::Check* const check;
  std::atomic<size_t> next = 0;
  std::atomic<size_t> finished = 0;
};

}  // namespace

int MachineThreadCount() {
  return std::max(2, static_cast<int>(std::thread::hardware_concurrency()));
}

ThreadPool::ThreadPool(int thread_count) : thread_count_(thread_count) {
  for (int i = 0; i < thread_count; ++i)
    short_threads_.emplace_back(&ThreadPool::RunShortTasks, this);
  const MutexLock lock(mu_);
  long_threads_.emplace_back(&ThreadPool::RunLongTasks, this);
}

ThreadPool::~ThreadPool() {
  std::vector<std::thread> long_threads;
  {
    const MutexLock lock(mu_);
    stopping_ = true;
    while (unfinished_ > 0) drained_.wait(mu_);
    long_threads.swap(long_threads_);
  }
  short_added_.notify_all();
  long_added_.notify_all();
  for (std::thread& thread : short_threads_) thread.join();
  for (std::thread& thread : long_threads) thread.join();
}

void ThreadPool::Schedule(std::function<void()> task) {
  {
    const MutexLock lock(mu_);
    short_tasks_.push_back(std::move(task));
    ++unfinished_;
  }
  short_added_.notify_one();
}

void ThreadPool::ScheduleLong(absl::string_view owner, std::function<void()> task) {
  const MutexLock lock(mu_);
  owners_[std::string(owner)].tasks.push_back(std::move(task));
  ++unfinished_;
  WakeLongThread();
}

bool ThreadPool::IsInLongTask() { return current_pool != nullptr; }

int ThreadPool::idle_core_count() {
  const MutexLock lock(mu_);
  int idle = thread_count_ - running_long_;
  for (const auto& [name, owner] : owners_) idle -= static_cast<int>(owner.tasks.size());
  return std::max(idle, 0);
}

void ThreadPool::ForEach(size_t count, absl::FunctionRef<void(size_t)> work) {
  const size_t helpers = count > 1 && IsInLongTask()
                             ? std::min<size_t>(current_pool->idle_core_count(), count - 1)
                             : 0;
  if (helpers == 0) {
    for (size_t i = 0; i < count; ++i) work(i);
    return;
  }
  const std::shared_ptr<SharedLoop> loop(new SharedLoop{count, work, CurrentWork::check()});
  for (size_t i = 0; i < helpers; ++i)
    current_pool->ScheduleLong(current_owner, [loop] { loop->Run(); });
  loop->Run();
  for (size_t finished = 0; (finished = loop->finished) < count;) loop->finished.wait(finished);
}

void ThreadPool::ForEachBlock(int64_t count, int64_t item_bytes,
                              absl::FunctionRef<void(int64_t, int64_t)> work) {
  const int64_t most = std::max<int64_t>(kMaxInlineBytes / std::max<int64_t>(item_bytes, 1), 4);
  if (count <= most) return work(0, count);
  const int64_t block = most / 4;
  ForEach((count + block - 1) / block, [&](size_t i) {
    const int64_t begin = static_cast<int64_t>(i) * block;
    work(begin, std::min(begin + block, count));
  });
}

size_t ThreadPool::short_task_count() {
  const MutexLock lock(mu_);
  return short_tasks_.size();
}

size_t ThreadPool::long_task_count() {
  const MutexLock lock(mu_);
  size_t count = 0;
  for (const auto& [name, owner] : owners_) count += owner.tasks.size();
  return count;
}

void ThreadPool::EndTask() {
  if (--unfinished_ == 0 && stopping_) drained_.notify_one();
}

void ThreadPool::RunShortTasks() {
  const MutexLock lock(mu_);
  while (!stopping_ || unfinished_ > 0) {
    if (short_tasks_.empty()) {
      short_added_.wait(mu_);
      continue;
    }
    std::function<void()> task = std::move(short_tasks_.front());
    short_tasks_.pop_front();
    mu_.unlock();
    std::exchange(task, nullptr)();
    mu_.lock();
    EndTask();
  }
}

ThreadPool::Owners::iterator ThreadPool::NextOwner() {
  // Caps the threads beyond thread_count_. More would take too much CPU from the short tasks.
  constexpr int kMostExtraThreads = 14;
  const auto rank = [](const auto& entry) {
    const Owner& owner = entry.second;
    return std::tuple(owner.tasks.empty(), owner.running, owner.last_turn);
  };
  const auto next = std::ranges::min_element(owners_, {}, rank);
  if (next == owners_.end() || next->second.tasks.empty()) return owners_.end();
  const int most = thread_count_ + (next->second.running == 0 ? kMostExtraThreads : 0);
  return running_long_ < most ? next : owners_.end();
}

void ThreadPool::WakeLongThread() {
  if (NextOwner() == owners_.end()) return;
  if (running_long_ < std::ssize(long_threads_)) return long_added_.notify_one();
  try {
    long_threads_.emplace_back(&ThreadPool::RunLongTasks, this);
  } catch (const std::system_error&) {
    return;  // The task waits for an existing thread.
  }
}

void ThreadPool::RunLongTasks() {
  current_pool = this;
  const MutexLock lock(mu_);
  while (!stopping_ || unfinished_ > 0) {
    const auto entry = NextOwner();
    if (entry == owners_.end()) {
      long_added_.wait(mu_);
      continue;
    }
    Owner& owner = entry->second;
    std::function<void()> task = std::move(owner.tasks.front());
    owner.tasks.pop_front();
    owner.last_turn = ++turns_;
    current_owner = entry->first;
    ++owner.running;
    ++running_long_;
    WakeLongThread();  // One wake-up may stand for several new tasks, so pass it on.
    mu_.unlock();
    std::exchange(task, nullptr)();
    mu_.lock();
    --running_long_;
    if (--owner.running == 0 && owner.tasks.empty()) owners_.erase(entry);
    EndTask();
  }
}

}  // namespace tensoryard
