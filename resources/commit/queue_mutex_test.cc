#include "resources/commit/queue_mutex.h"

#include <array>
#include <thread>
#include <vector>

#include "gtest/gtest.h"

namespace tensoryard {
namespace {

TEST(QueueMutexTest, OnlyJoinedMutexesAreOne) {
  std::array<QueueMutex, 4> mutexes;
  const auto of = [&](int i) { return mutexes.at(i).Lock().mutex(); };
  mutexes[0].Join(mutexes[1]);
  mutexes[2].Join(mutexes[3]);
  EXPECT_EQ(of(0), of(1));
  EXPECT_NE(of(1), of(2));
  mutexes[1].Join(mutexes[3]);
  EXPECT_EQ(of(0), of(2));
}

TEST(QueueMutexTest, ExcludesWhileOthersJoin) {
  constexpr int kThreads = 4;
  constexpr int kRounds = 2000;
  std::vector<QueueMutex> shared(kRounds);
  std::vector<int> counts(kRounds);
  {
    std::vector<std::jthread> threads;
    for (int i = 0; i < kThreads; ++i) {
      threads.emplace_back([&] {
        for (int round = 0; round < kRounds; ++round) {
          QueueMutex own;
          own.Join(shared[round]);
          const auto lock = own.Lock();
          ++counts[round];
        }
      });
    }
  }
  EXPECT_EQ(counts, std::vector(kRounds, kThreads));
}

}  // namespace
}  // namespace tensoryard
