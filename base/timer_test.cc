#include "base/timer.h"

#include <atomic>
#include <future>
#include <vector>

#include "gmock/gmock.h"
#include "gtest/gtest.h"

namespace tensoryard {
namespace {

using std::chrono::hours;
using std::chrono::milliseconds;

class TimerTest : public testing::Test {
 protected:
  // Returns once the pool has run every alarm that is due by `when`.
  void RunUntil(Instant when) {
    auto reached = std::make_shared<std::promise<void>>();
    timer_.Set(when, [reached] { reached->set_value(); });
    reached->get_future().wait();
  }

  ThreadPool pool_{1};
  Timer timer_{pool_};
};

TEST_F(TimerTest, AlarmsGoOffInOrderAndNeverEarly) {
  std::vector<int> order;
  timer_.Set(Now() + hours(1), [&] { order.push_back(-1); });
  timer_.SetPaused(true);
  const Instant start = Now();
  for (const int delay : {30, 10, 20}) {
    timer_.Set(start + milliseconds(delay), [&order, start, delay] {
      EXPECT_GE(Now(), start + milliseconds(delay));
      order.push_back(delay);
    });
  }
  timer_.Cancel(timer_.Set(start + milliseconds(15), [&] { order.push_back(15); }));
  timer_.SetPaused(false);
  RunUntil(start + milliseconds(40));
  EXPECT_THAT(order, testing::ElementsAre(10, 20, 30));
}

TEST_F(TimerTest, APauseHoldsAlarmsBack) {
  std::atomic<bool> rang = false;
  timer_.SetPaused(true);
  timer_.Set(Now(), [&] { rang = true; });
  std::this_thread::sleep_for(milliseconds(20));
  EXPECT_FALSE(rang);
  timer_.SetPaused(false);
  RunUntil(Now());
  EXPECT_TRUE(rang);
}

}  // namespace
}  // namespace tensoryard
