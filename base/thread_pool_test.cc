#include "base/thread_pool.h"

#include <atomic>
#include <future>
#include <latch>

#include "gmock/gmock.h"
#include "gtest/gtest.h"

namespace tensoryard {
namespace {

TEST(ThreadPoolTest, OneOwnersLongTasksHoldUpNeitherShortOnesNorAnotherOwners) {
  std::promise<void> release;
  const std::shared_future<void> released = release.get_future();
  std::atomic<int> started = 0;
  std::latch both_run(2);
  {
    ThreadPool pool(2);
    for (int i = 0; i < 10; ++i) {
      pool.ScheduleLong("greedy", [&] {
        if (++started <= 2) both_run.count_down();
        released.wait();
      });
    }
    both_run.wait();
    std::latch others_ran(2);
    pool.Schedule([&] { others_ran.count_down(); });
    pool.ScheduleLong("modest", [&] { others_ran.count_down(); });
    others_ran.wait();
    EXPECT_EQ(started, 2);
    EXPECT_EQ(pool.long_task_count(), 8);
    release.set_value();
  }
  EXPECT_EQ(started, 10);
}

TEST(ThreadPoolTest, ItsEndWaitsForTasksThatTasksAdd) {
  std::atomic<int> left = 1000;
  std::function<void()> step;
  {
    ThreadPool pool(1);
    step = [&] {
      if (--left > 0) left % 2 == 0 ? pool.Schedule(step) : pool.ScheduleLong("", step);
    };
    pool.Schedule(step);
  }
  EXPECT_EQ(left, 0);
}

TEST(ThreadPoolTest, IdleCoresShareALongTasksLoopAndEachItemIsVisitedOnce) {
  std::vector<int> visits(100'000);
  std::latch both_cores(2);
  {
    ThreadPool pool(2);
    pool.ScheduleLong("owner", [&] {
      ThreadPool::ForEach(2, [&](size_t) { both_cores.arrive_and_wait(); });
      ThreadPool::ForEachBlock(std::ssize(visits), 999, [&](int64_t begin, int64_t end) {
        for (int64_t i = begin; i < end; ++i) ++visits[i];
      });
    });
  }
  EXPECT_EQ(visits, std::vector(visits.size(), 1));
}

}  // namespace
}  // namespace tensoryard
