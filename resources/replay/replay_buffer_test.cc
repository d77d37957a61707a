#include "resources/replay/replay_buffer.h"

#include <random>

#include "resources/testing.h"

namespace tensoryard {
namespace {

TEST(SumTreeTest, FindsWhatARunningSumFinds) {
  std::mt19937 random(1);
  SumTree tree;
  std::vector<double> weights;
  for (const size_t size : {1, 8, 9, 64, 65, 700}) {
    tree.Grow(static_cast<int64_t>(size));
    weights.resize(size);
    for (size_t i = 0; i < size; ++i) {
      const size_t position = i == 0 ? size - 1 : random() % (size - 1);
      tree.Set(static_cast<int64_t>(position),
               weights[position] = i == 0 ? 1 : static_cast<double>(random() % 3));
    }
    double sum = 0;
    for (int64_t position = 0; position < std::ssize(weights); sum += weights[position++]) {
      if (weights[position] > 0) EXPECT_EQ(tree.Find(sum + 0.5), position);
    }
    EXPECT_EQ(tree.total(), sum);
    EXPECT_EQ(tree.Find(2 * sum), size - 1);
  }
}

class ReplayBufferTest : public ResourceTest {
 protected:
  std::shared_ptr<ReplayBuffer> Filled(int64_t capacity, int64_t count) {
    const ReplaySpec spec = {
        .dtypes = {DType::kInt64, DType::kString}, .capacity = capacity, .priority_exponent = 1};
    auto buffer = ReplayBuffer::Create({"c", "r", "replay_buffer"}, spec, allocator_).value();
    for (int64_t i = 0; i < count; ++i) {
      EXPECT_OK(Commit(buffer->Add({Ints({i}), EncodeTexts({std::to_string(i)})},
                                   Floats({static_cast<float>(i)}), [](int64_t, WritePlan&) {})));
      if (i == count - 2) EXPECT_OK(Commit(buffer->VoidLeases().value_or(Write())));
    }
    return buffer;
  }

  // Each item's key, priority and components.
  static TensorList Contents(const Resource& resource) {
    TensorList all;
    for (int64_t key = 0;;) {
      const auto page = static_cast<const ReplayBuffer&>(resource).Scan(key, 1, {}).value();
      if (page.batch.empty()) return all;
      all.insert(all.end(),
                 {page.keys, page.numbers, page.batch[0].Clone().value(), page.batch[1]});
      key = page.keys.values<int64_t>().back() + 1;
    }
  }
};

TEST_F(ReplayBufferTest, ADumpIsOfOneInstantWhereverTheRingStands) {
  for (const int64_t count : {0, 1, 49, 50, 51, 137}) {
    const auto buffer = Filled(50, count);
    const TensorList before = Contents(*buffer);
    ASSERT_EQ(before.size(), 4 * std::min<int64_t>(count, 50));
    const Resource::PageReader next = buffer->StartDump().next_page;
    for (int i = 0; i < 60; ++i)
      ASSERT_OK(Commit(buffer->Add({Ints({-1}), EncodeTexts({"later"})}, std::nullopt,
                                   [](int64_t, WritePlan&) {})));
    std::vector<Encoded> pages;
    while (auto page = next(100, allocator_).value()) pages.push_back(*std::move(page));
    EXPECT_EQ(Contents(*Rebuild(*buffer, pages).value()), before);
  }
}

TEST_F(ReplayBufferTest, ADamagedDumpIsRefusedOrCanBeSampled) {
  const auto buffer = Filled(3, 5);
  int refused = 0;
  for (const auto& pages : AlterEachNumber(Pages(*buffer, 1000))) {
    const auto copy = Rebuild(*buffer, pages);
    refused += copy.ok() ? 0 : 1;
    if (!copy.ok()) continue;
    EXPECT_EQ(Contents(**copy).size(), 12);
    const auto check = [](const ReplayBuffer::Items& items, WritePlan&) {
      EXPECT_THAT(items.batch[0].values<int64_t>(), testing::Each(testing::AnyOf(2, 3, 4)));
      return absl::OkStatus();
    };
    EXPECT_OK(Commit(static_cast<ReplayBuffer&>(**copy).Sample({.count = 20, .on_drawn = check})));
  }
  EXPECT_GT(refused, 20);
}

}  // namespace
}  // namespace tensoryard
