#include "resources/commit/request_ledger.h"

#include <array>
#include <random>

#include "resources/testing.h"

namespace tensoryard {
namespace {

using std::chrono::minutes;
using std::chrono::seconds;

class LedgerTest : public testing::Test {
 protected:
  // How many ops an attempt at this request would skip.
  absl::StatusOr<uint32_t> Attempt(const RequestId& id) {
    TY_ASSIGN_OR_RETURN(
        const Receipt earlier,
        Await<absl::StatusOr<Receipt>>([&](const auto& start) { ledger_.Begin(id, start); }));
    ledger_.End(id);
    return earlier.ops_done;
  }

  MemoryBudget budget_{1 << 20};
  ThreadPool pool_{1};
  RequestLedger::Clock::time_point now_;
  // As with a real clock, no two readings are equal. The ledger orders its clients by them.
  std::atomic<int64_t> readings_ = 0;
  RequestLedger ledger_{budget_, pool_,
                        [this] { return now_ + std::chrono::nanoseconds(++readings_); }};
};

TEST_F(LedgerTest, ReceiptsOfOneRequestMergeAndRepeatsChangeNothing) {
  const Receipt first = {{"a", 1}, 2, {{0, {Ints({7})}}}};
  for (const Receipt& receipt : {first, Receipt{{"a", 1}, 4, {{2, {Ints({8})}}}}, first}) {
    ledger_.Add(receipt);
  }
  const Receipt merged = ledger_.contents().receipts.at(0);
  EXPECT_EQ(merged.ops_done, 4);
  ASSERT_EQ(merged.results.size(), 2);
  EXPECT_EQ(std::get<Tensor>(merged.results[1].outputs.at(0)), Ints({8}));
  EXPECT_EQ(*Attempt({"a", 2}), 0);
  EXPECT_EQ(*Attempt({"b", 1}), 0);
}

TEST_F(LedgerTest, EachSlotKeepsHowFarItHasGotWhateverTheOrderOfItsReceipts) {
  std::mt19937 random(1);
  std::array<uint32_t, 16> furthest = {};
  for (int i = 0; i < 100; ++i) {
    const uint32_t ops_done = 1 + random() % (1 + i / 4);
    const HashSlotSet hash_slots = random() & random() & 0xffff;
    ledger_.Add({.id = {"a", 1}, .progress = {{ops_done, hash_slots}}});
    const Receipt kept = ledger_.contents().receipts.at(0);
    for (size_t hash_slot = 0; hash_slot < furthest.size(); ++hash_slot) {
      if (hash_slots[hash_slot]) furthest[hash_slot] = std::max(furthest[hash_slot], ops_done);
      for (uint32_t op = 0; op < 26; ++op)
        ASSERT_EQ(kept.HashSlotsDoneWith(op)[hash_slot], op < furthest[hash_slot]);
    }
  }
}

TEST_F(LedgerTest, AnAcknowledgedRequestIsFreedAndNeverRunsAgain) {
  ledger_.Add({{"a", 1}, 1});
  const int64_t one_receipt = budget_.used();
  for (uint64_t sequence = 2; sequence < 1000; ++sequence) {
    ledger_.Add({{"a", sequence, sequence - 1}, 1});
  }
  EXPECT_EQ(budget_.used(), one_receipt);
  EXPECT_FAILS(Attempt({"a", 5}), kUnknown, "acknowledged");
}

TEST_F(LedgerTest, ARetryPastTheWindowIsRecognisedOrRefused) {
  ledger_.Add({{"a", 1}, 1});
  now_ += minutes(11);
  EXPECT_EQ(*Attempt({"a", 1, 0, minutes(11)}), 1);
  now_ += minutes(10);
  ledger_.Add({{"b", 1}, 1});
  EXPECT_EQ(ledger_.contents().receipts.size(), 1);
  EXPECT_FAILS(Attempt({"a", 1, 0, minutes(21)}), kUnknown, "more than 10 minutes ago");
  EXPECT_EQ(*Attempt({"c", 1, 0, minutes(9)}), 0);
}

TEST_F(LedgerTest, AFullLedgerRefusesOnlyTheRetriesThatItMayHaveForgotten) {
  for (int client = 0; client < 300; ++client, now_ += seconds(1)) {
    ledger_.Add({{std::to_string(client), 1}, 1});
  }
  EXPECT_LE(budget_.used(), budget_.limit() / 32);
  for (int client = 0; client < 300; ++client) {
    const auto skipped = Attempt({std::to_string(client), 1, 0, seconds(300 - client)});
    EXPECT_TRUE(skipped.ok() ? *skipped == 1 : absl::IsUnknown(skipped.status())) << client;
  }
  EXPECT_FAILS(Attempt({"0", 1, 0, seconds(300)}), kUnknown, "out of room");
  EXPECT_EQ(*Attempt({"new", 1, 0, seconds(5)}), 0);
}

TEST_F(LedgerTest, AClientThatNeverAcknowledgesLosesOnlyItsOwnReceipts) {
  ledger_.Add({{"polite", 1}, 1});
  for (uint64_t sequence = 1; sequence < 10'000; ++sequence) ledger_.Add({{"rude", sequence}, 1});
  EXPECT_EQ(*Attempt({"polite", 1, 0, seconds(1)}), 1);
  EXPECT_EQ(*Attempt({"rude", 9'999}), 1);
  EXPECT_FAILS(Attempt({"rude", 1}), kUnknown, "too many open");
}

TEST_F(LedgerTest, BulkyResultsGoOldestFirstAndCostNoReceipt) {
  const Outputs bulky = {Tensor::Zeros(DType::kUint8, {30'000}, {.budget = &budget_}).value()};
  ledger_.Add({{"small", 1}, 1, {{0, {Ints({7})}}}});
  for (const char* client : {"a", "b", "c"}) ledger_.Add({{client, 1}, 1, {{0, bulky}}});
  const auto kept = [&] {
    std::vector<size_t> counts;
    for (const Receipt& receipt : ledger_.contents().receipts)
      counts.push_back(receipt.results.at(0).outputs.size());
    return counts;
  };
  EXPECT_THAT(kept(), testing::ElementsAre(1, 0, 1, 1));
  EXPECT_LT(budget_.used(), 35'000);
  EXPECT_EQ(*Attempt({"b", 2, 1}), 0);
  EXPECT_THAT(kept(), testing::ElementsAre(1, 0, 1));
}

}  // namespace
}  // namespace tensoryard
