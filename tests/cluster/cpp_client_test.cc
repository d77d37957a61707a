// The C++ client against the cluster at TENSORYARD_ADDRESS. test_shards.py runs it.
#include <cmath>
#include <map>
#include <random>

#include "client/cpp/client.h"
#include "tensor/testing.h"

namespace tensoryard::client {
namespace {

class ClusterTest : public testing::Test {
 protected:
  ~ClusterTest() override { EXPECT_OK(box_.Reset()); }

  std::vector<int64_t> Draw(size_t count) {
    std::vector<int64_t> numbers(count);
    for (int64_t& number : numbers) number = static_cast<int64_t>(random_() % 300) - 150;
    return numbers;
  }

  const Client yard_ = Client::Connect(std::getenv("TENSORYARD_ADDRESS")).value();
  const Container box_ = yard_.container("cpp");
  std::mt19937 random_{1};
};

TEST_F(ClusterTest, AShardedTableBehavesAsAMap) {
  const TableLayout layout = {.value_dtype = DType::kInt64, .settings = {{"sharded", true}}};
  const Table table = box_.OpenOrCreateTable("t", layout).value();
  std::map<int64_t, int64_t> model;
  for (int step = 0; step < 300; ++step) {
    const std::vector<int64_t> keys = Draw(random_() % 40);
    std::vector<int64_t> values = Draw(keys.size());
    if (step % 3 == 0) {
      ASSERT_OK(table.Insert(Ints(keys), Ints(values)));
      for (size_t i = 0; i < keys.size(); ++i) model[keys[i]] = values[i];
    } else if (step % 6 == 1) {
      ASSERT_OK(table.Remove(Ints(keys)));
      for (const int64_t key : keys) model.erase(key);
    } else {
      const Tensor found = table.FindOr(Ints(keys), Ints(values)).value();
      for (size_t i = 0; i < keys.size(); ++i) {
        if (model.contains(keys[i])) values[i] = model[keys[i]];
      }
      ASSERT_EQ(found, Ints(values));
    }
  }
  EXPECT_EQ(table.Size().value(), model.size());
  EXPECT_EQ(table.Export().value().keys.size(), model.size());
  EXPECT_FAILS(table.Insert(Ints(Draw(9)), Ints(Draw(8))), kInvalidArgument, "[9]");
}

TEST_F(ClusterTest, ABatchTrainsAShardedTableAsItDoesAWholeOne) {
  Attrs settings = {{"initializer", "constant"}, {"value", 2}, {"optimizer", "sgd"}};
  settings["learning_rate"] = 0.5;
  const Table whole = box_.OpenOrCreateTable("whole", {.settings = settings}).value();
  settings["sharded"] = true;
  const Table spread = box_.OpenOrCreateTable("spread", {.settings = settings}).value();
  for (int step = 0; step < 20; ++step) {
    const Tensor keys = Ints(Draw(32));
    const Pooling bags = {Pooling::Combiner::kMean, Ints({0, 16})};
    const auto train = [&](const Table& table) {
      return yard_
          .Execute({table.ApplyGradientsOp(keys, Floats({16, 32}), {.pooling = bags}),
                    table.LookupOp(keys, bags), table.FindOp(keys.Reshape({4, 8}).value())})
          .value();
    };
    std::vector<float> bad(31, 1);
    bad.push_back(INFINITY);
    ASSERT_FALSE(spread.ApplyGradients(keys, Floats(bad)).ok());
    const std::vector<Outputs> got = train(spread);
    const std::vector<Outputs> expected = train(whole);
    for (const int op : {1, 2})
      ASSERT_EQ(std::get<Tensor>(got[op][0]), std::get<Tensor>(expected[op][0]));
  }
}

}  // namespace
}  // namespace tensoryard::client
