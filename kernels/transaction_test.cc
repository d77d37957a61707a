#include "kernels/transaction.h"

#include <map>
#include <random>
#include <thread>

#include "kernels/executor.h"
#include "resources/testing.h"

namespace tensoryard {
namespace {

using Calls = std::vector<OpCall>;

class TransactionTest : public ResourceTest {
 protected:
  static void Append(Calls& calls, const std::string& op,
                     const std::map<std::string, OpCall::Input>& inputs, const Attrs& attrs = {}) {
    OpCall call(*FindOp(op).value(), op);
    for (const auto& [name, input] : inputs) EXPECT_OK(call.SetInput(name, input, calls));
    for (const auto& [name, value] : attrs) EXPECT_OK(call.SetAttr(name, value));
    EXPECT_OK(call.CheckComplete());
    calls.push_back(std::move(call));
  }

  OpListResult Run(Calls calls, Instant deadline = kNever) {
    OpList list = {.access = Access::Unrestricted(),
                   .calls = std::move(calls),
                   .cancellation = std::make_shared<Cancellation>(deadline)};
    return Await<OpListResult>(
        [&](const auto& done) { Execute(*manager_, std::move(list), done); });
  }

  OpListResult Transact(Calls calls, Instant deadline = kNever) {
    return Run({MakeTransaction(std::move(calls)).value()}, deadline);
  }

  void SetUp() override {
    Calls calls;
    Append(calls, "AssignVariableOp", {{"resource", count_}, {"value", Ints({0, 0})}});
    Append(calls, "OpenTable", {},
           {{"container", "c"},
            {"shared_name", table_.name},
            {"key_dtype", DType::kInt64},
            {"value_dtype", DType::kString},
            {"max_rows", int64_t{8}}});
    for (const Handle& map : maps_) {
      Append(calls, "OpenStagingMap", {},
             {{"container", "c"},
              {"shared_name", map.name},
              {"dtypes", DTypeList{DType::kInt64}},
              {"capacity", int64_t{2}}});
    }
    ASSERT_OK(Run(std::move(calls)).status);
  }

  // Adds `change` to the count of map `which`.
  void AppendCounting(Calls& calls, int64_t which, int64_t change) const {
    Append(calls, "ResourceScatterAdd",
           {{"resource", count_}, {"indices", Ints({which})}, {"updates", Ints({change})}});
  }

  const Handle count_ = {"c", "count"};
  const Handle table_ = {"c", "table"};
  const std::array<Handle, 2> maps_ = {Handle{"c", "a"}, Handle{"c", "b"}};
};

TEST_F(TransactionTest, ABlamedOpIsFoundOnlyInATransactionsError) {
  Calls calls;
  AppendCounting(calls, 0, 1);
  Append(calls, "ExpectVariableOp", {{"resource", count_}, {"value", Ints({0, 0})}});
  const absl::Status status = Transact(std::move(calls)).status;
  EXPECT_FAILS(status, kAborted, "is not the expected");
  EXPECT_EQ(BlamedOp(status), 1);
  EXPECT_EQ(BlamedOp(absl::NotFoundError("Transaction: table \"c/op 3 (\"")), std::nullopt);
}

// Threads put and take at random, wait for each other, and time out. The counts must match the maps
// at every instant, and TearDown finds any memory that a discarded attempt has kept.
TEST_F(TransactionTest, CountsStayExactThroughWaitsAndTimeouts) {
  std::atomic<int64_t> next_key = 0;
  std::atomic<int> applied = 0;
  const auto work = [&](int seed) {
    std::mt19937 random(seed);
    for (int round = 0; round < 150; ++round) {
      Calls calls;
      for (size_t left = 1 + random() % 2; left > 0; --left) {
        const int64_t which = random() % 2;
        const Tensor key = Ints({++next_key});
        const bool puts = random() % 2 == 0;
        AppendCounting(calls, which, puts ? 1 : -1);
        Append(calls, "LookupTableInsertV2",
               {{"table_handle", table_}, {"keys", key}, {"values", Strings({"a row"})}});
        Append(calls, "LookupTableFindV2", {{"table_handle", table_}, {"keys", key}});
        puts ? Append(calls, "StagingMapPut",
                      {{"map", maps_.at(which)}, {"key", key}, {"values", TensorList{key}}})
             : Append(calls, "StagingMapTake", {{"map", maps_.at(which)}});
      }
      for (const Handle& map : maps_)
        Append(calls, "StagingMapScan", {{"map", map}}, {{"state", "ready"}});
      Append(calls, "ReadVariableOp", {{"resource", count_}}, {{"dtype", DType::kInt64}});
      const OpListResult result = Transact(std::move(calls), Now() + std::chrono::milliseconds(20));
      if (absl::IsDeadlineExceeded(result.status)) continue;
      ASSERT_OK(result.status);
      ++applied;
      const Outputs& outputs = result.outputs.front();
      EXPECT_EQ(std::get<Tensor>(outputs.front()), Strings({"a row"}));
      // A scan has six outputs, of which the first holds the keys.
      const auto size_from_end = [&](size_t place) {
        return std::get<Tensor>(outputs[outputs.size() - place]).size();
      };
      EXPECT_EQ(std::get<Tensor>(outputs.back()), Ints({size_from_end(13), size_from_end(7)}));
    }
  };
  {
    std::vector<std::jthread> threads;
    threads.reserve(4);
    for (int seed = 0; seed < 4; ++seed) threads.emplace_back(work, seed);
  }
  EXPECT_GT(applied, 0);
  EXPECT_EQ(manager_->committer().backlog().waiters, 0);
}

}  // namespace
}  // namespace tensoryard
