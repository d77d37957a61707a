#include "resources/quantiles/quantile_stream.h"

#include <algorithm>
#include <cmath>
#include <random>

#include "resources/quantiles/boosted_trees.h"
#include "resources/quantiles/buckets.h"
#include "resources/testing.h"

namespace tensoryard {
namespace {

class QuantileTest : public ResourceTest {
 protected:
  std::shared_ptr<QuantileStream> Make(double epsilon) {
    return QuantileStream::Create({"c", "q", "quantile_stream"}, {epsilon, 1}, allocator_).value();
  }

  absl::Status Add(QuantileStream& stream, absl::Span<const double> values,
                   absl::Span<const double> weights, std::optional<std::string> part = {}) {
    TY_ASSIGN_OR_RETURN(auto batches,
                        sketch::Summarize(Shaped({std::ssize(values), 1}, values), weights,
                                          stream.spec().epsilon, allocator_));
    return Commit(stream.Add({std::move(batches)}, std::move(part), [](bool, WritePlan&) {}));
  }

  Tensor Summary(const Resource& stream) {
    return static_cast<const QuantileStream&>(stream)
        .features()
        .at(0)
        .WideSummary(allocator_)
        .value();
  }
};

// Each seed has its own epsilon, shape of values, shape of weights and sizes of batches.
class SketchTest : public QuantileTest, public testing::WithParamInterface<int> {};

TEST_P(SketchTest, RanksAreWithinTheBoundThatItReportsAndThatIsWithinEpsilon) {
  const int seed = GetParam();
  std::mt19937_64 random(seed);
  const auto uniform = [&] { return std::uniform_real_distribution(0.0, 1.0)(random); };
  const double epsilon = std::array{0.3, 0.05, 0.01}.at(seed % 3);
  const auto stream = Make(epsilon);
  std::vector<std::pair<double, double>> all;
  while (all.size() < 300 * (1 + size_t{4} * (seed % 13))) {
    std::vector<double> values(1 + random() % (uint64_t{1} << (seed % 13)));
    std::vector<double> weights;
    for (double& value : values) {
      const auto place = static_cast<double>(all.size());
      value = std::array{uniform(), place, -place, std::floor(8 * uniform()), std::tan(place)}.at(
          seed % 5);
      weights.push_back(
          std::array{1.0, 1 / uniform(), std::exp(place / 400), std::floor(2 * uniform())}.at(seed %
                                                                                              4));
      all.emplace_back(value, weights.back());
    }
    const auto part =
        seed % 7 > std::ssize(all) % 5 ? std::optional(std::to_string(all.size())) : std::nullopt;
    ASSERT_OK(Add(*stream, values, weights, part));
  }

  std::ranges::sort(all);
  std::vector<double> below = {0};
  for (const auto& [value, weight] : all) below.push_back(below.back() + weight);
  const Tensor summary = Summary(*stream);
  const double bound = sketch::ErrorBound(RowsOf<double>(summary));
  EXPECT_LE(bound, epsilon);
  for (int step = 0; step <= 1000; ++step) {
    const double wanted = step / 1000.0;
    const double found = sketch::Quantile(RowsOf<double>(summary), wanted);
    const auto value = &std::pair<double, double>::first;
    const auto first = std::ranges::lower_bound(all, found, {}, value) - all.begin();
    const auto end = std::ranges::upper_bound(all, found, {}, value) - all.begin();
    ASSERT_LT(first, end);
    ASSERT_LE(below[first] / below.back(), wanted + bound + 1e-9);
    ASSERT_GE(below[end] / below.back(), wanted - bound - 1e-9);
  }
  EXPECT_EQ(Summary(*Rebuild(*stream, Pages(*stream, 1)).value()), summary);
}

INSTANTIATE_TEST_SUITE_P(Seeds, SketchTest, testing::Range(0, 30));

TEST_F(QuantileTest, TheSketchGrowsPolylogarithmicallyInBatchesOfAnySize) {
  for (const int64_t batch : {1, 30, 1000}) {
    const auto stream = Make(0.05);
    std::mt19937_64 random(batch);
    std::vector<double> values(batch);
    for (int64_t count = batch; count <= batch * 1024 && count < 300'000; count += batch) {
      std::ranges::generate(values, [&] { return static_cast<double>(random()); });
      ASSERT_OK(Add(*stream, values, {1.0}));
      const double doublings = std::log2(static_cast<double>(count) + 1);
      ASSERT_LE(std::get<int64_t>(stream->Describe().state.at("summary_rows")),
                doublings * doublings / 0.05);
    }
  }
}

TEST_F(QuantileTest, PartsPastTheLimitAreMergedAndKeepTheErrorBound) {
  const auto stream = Make(0.1);
  constexpr int kParts = QuantileStream::kMaxUnmergedParts + 1;
  for (int part = 0; part < kParts; ++part) {
    if (part == kParts - 1) {
      ASSERT_EQ(stream->features().at(0).sketch.size(), kParts - 1);
      ASSERT_EQ(Summary(*Rebuild(*stream, Pages(*stream, 999)).value()), Summary(*stream));
    }
    ASSERT_OK(Add(*stream, {part * 1.0}, {1.0}, std::to_string(part)));
  }
  EXPECT_LT(stream->features().at(0).sketch.size(), 12);
  const Tensor summary = Summary(*stream);
  EXPECT_EQ(TotalWeight(RowsOf<double>(summary)), kParts);
  EXPECT_NEAR(sketch::Quantile(RowsOf<double>(summary), 0.3), 0.3 * kParts, 0.1 * kParts);
}

TEST_F(QuantileTest, WeightsThatWouldOverflowAreRefusedAndChangeNothing) {
  const auto stream = Make(0.1);
  const Tensor heavy = Shaped<float>({1, 4}, {1, 3e37, 0, 3e37});
  ASSERT_OK(Commit(stream->AddSummaries({heavy})));
  const Tensor before = Summary(*stream);
  EXPECT_FAILS(Commit(stream->AddSummaries({heavy})), kInvalidArgument, "weights may add up to");
  EXPECT_EQ(Summary(*stream), before);
}

TEST_F(QuantileTest, SummariesThatContradictThemselvesCannotBreakAFlush) {
  std::mt19937_64 random(1);
  int accepted = 0;
  for (int round = 0; round < 100; ++round) {
    const auto stream = Make(0.4);
    for (int push = 0; push < 6; ++push) {
      std::vector<float> cells(4 * (1 + random() % 30));
      for (size_t i = 0; i < cells.size(); ++i)
        cells[i] = static_cast<float>(i % 4 == 0 ? i : random() % 4);
      accepted +=
          Commit(stream->AddSummaries({Shaped<float>({std::ssize(cells) / 4, 4}, cells)})).ok() ? 1
                                                                                                : 0;
    }
    ASSERT_OK(Rebuild(*stream, Pages(*stream, 1)));
    const Tensor summary = stream->features().at(0).Summary(allocator_).value();
    EXPECT_LE(boosted_trees::Boundaries(summary, 5, allocator_)->size(), 5);
    EXPECT_EQ(boosted_trees::EvenQuantiles(summary, 5, allocator_)->size(),
              summary.size() > 0 ? 5 : 0);
    EXPECT_LE(BucketBoundaries(Summary(*stream), 5, allocator_)->size(), 5);
  }
  EXPECT_GT(accepted, 100);
}

TEST_F(QuantileTest, AnAlteredRecordIsRefusedOrLeavesAStreamThatWorks) {
  const auto stream = Make(0.1);
  ASSERT_OK(Add(*stream, {1, 2, NAN}, {1.0}, "part"));
  ASSERT_OK(Commit(stream->AddSummaries({Shaped<float>({1, 4}, {1, 1, 0, 1})})));
  int refused = 0;
  for (const std::vector<Encoded>& altered : AlterEachNumber(Pages(*stream, 1 << 20))) {
    const auto copy = Rebuild(*stream, altered);
    refused += copy.ok() ? 0 : 1;
    if (!copy.ok()) continue;
    EXPECT_OK(Add(static_cast<QuantileStream&>(**copy), {5}, {1.0}));
    EXPECT_EQ(sketch::Quantile(RowsOf<double>(Summary(**copy)), 1), 5);
    EXPECT_OK(Rebuild(**copy, Pages(**copy, 1)));
  }
  EXPECT_GT(refused, 20);
}

}  // namespace
}  // namespace tensoryard
