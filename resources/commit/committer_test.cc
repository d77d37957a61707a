#include "resources/commit/committer.h"

#include <condition_variable>
#include <deque>

#include "resources/table/table.h"
#include "resources/testing.h"
#include "resources/variable/variable.h"

namespace tensoryard {
namespace {

// Holds each append until the test answers it, as a disk would.
class HeldLog final : public EffectLog {
 public:
  void Append(absl::Span<const Change>, absl::Span<const Receipt> receipts,
              Callback<absl::StatusOr<uint64_t>> done) override {
    const std::lock_guard lock(mu_);
    appends_.push_back({receipts, std::move(done)});
    appended_.notify_one();
  }

  // Waits for the next append, answers it, and gives the ids of the ops in it.
  std::vector<uint64_t> Answer(const absl::StatusOr<uint64_t>& position = 1) {
    std::unique_lock lock(mu_);
    appended_.wait(lock, [&] { return !appends_.empty(); });
    const auto append = std::move(appends_.front());
    appends_.pop_front();
    lock.unlock();
    std::vector<uint64_t> sequences;
    for (const Receipt& receipt : append.first) sequences.push_back(receipt.id.sequence);
    append.second(position);
    return sequences;
  }

 private:
  std::mutex mu_;
  std::condition_variable appended_;
  std::deque<std::pair<absl::Span<const Receipt>, Callback<absl::StatusOr<uint64_t>>>> appends_;
};

using testing::ElementsAre;

class CommitterTest : public testing::Test {
 protected:
  CommitterTest() {
    auto create = [this](WritePlan& plan) {
      variable_ = Variable::Create({"c", "v"}, Ints({0, 0}), plan);
      return absl::OkStatus();
    };
    Submit(0, Write{.targets = {table_}, .plan = create});
    log_.Answer();
  }

  std::future<absl::Status> Submit(uint64_t sequence, absl::StatusOr<Write> write,
                                   std::shared_ptr<Cancellation> cancellation = nullptr) {
    auto promise = std::make_shared<std::promise<absl::Status>>();
    committer_.Submit(std::move(write).value(),
                      {{{"client", sequence}, 1}, std::move(cancellation)},
                      [promise](const absl::Status& status) { promise->set_value(status); });
    return promise->get_future();
  }

  absl::StatusOr<Write> Insert(int64_t key) { return table_->Insert(Ints({key}), Floats({1})); }

  MemoryBudget budget_{1 << 20};
  HeldLog log_;
  std::shared_ptr<Table> table_ = Table::Create({"c", "t"}, {}, budget_).value();
  std::shared_ptr<Variable> variable_;
  RequestLedger ledger_{budget_, pool_};
  Timer timer_{pool_};
  Committer committer_{budget_, pool_, timer_, ledger_, &log_};
  ThreadPool pool_{2};
};

TEST_F(CommitterTest, ReadersSeeNothingAndWaitForNothingUntilTheLogAnswers) {
  Submit(1, Insert(1));
  EXPECT_EQ(table_->size(), 0);
  log_.Answer();
  EXPECT_EQ(table_->size(), 1);
}

TEST_F(CommitterTest, DrainWaitsForWhatHasReachedTheLog) {
  Submit(1, Insert(1));
  auto drained = std::async(std::launch::async, [&] { committer_.Drain(); });
  EXPECT_EQ(drained.wait_for(std::chrono::milliseconds(20)), std::future_status::timeout);
  log_.Answer(7);
  drained.get();
  EXPECT_EQ(table_->CurrentVersion().position, 7);
  EXPECT_EQ(ledger_.OpsDone({"client", 1}), 1);
}

TEST_F(CommitterTest, WaitingWritersShareOneAppendInOrder) {
  for (const int i : {1, 2, 3, 4}) Submit(i, Insert(i));
  EXPECT_THAT(log_.Answer(), ElementsAre(1));
  EXPECT_THAT(log_.Answer(), ElementsAre(2, 3, 4));
  EXPECT_EQ(table_->size(), 4);
}

TEST_F(CommitterTest, APlannerSeesOnlyThePendingEffectsOfItsOwnTarget) {
  const Write insert = Insert(1).value();
  const Write add = variable_->Update(BinaryOp::kAdd, Ints({1, 2})).value();
  const auto plan_both = [&](WritePlan& plan) {
    for (const Write* write : {&add, &insert, &add}) TY_RETURN_IF_ERROR(write->plan(plan));
    EXPECT_EQ(plan.pending(*table_).size(), 1);
    EXPECT_EQ(plan.pending(*variable_).size(), 2);
    return absl::OkStatus();
  };
  auto outcome = Submit(1, Write{.targets = {table_, variable_}, .plan = plan_both});
  log_.Answer();
  EXPECT_OK(outcome.get());
  EXPECT_EQ(table_->size(), 1);
  EXPECT_EQ(*variable_->Read({}), Ints({2, 4}));
}

TEST_F(CommitterTest, EachWriteOfAGroupSeesTheOnesBeforeIt) {
  for (const int i : {1, 2, 3}) Submit(i, variable_->Update(BinaryOp::kAdd, Ints({i, 0})));
  for (const int i : {4, 5})
    Submit(i, variable_->Scatter(BinaryOp::kMultiply, {Ints({0})}, Ints({i})));
  EXPECT_THAT(log_.Answer(), ElementsAre(1));
  EXPECT_THAT(log_.Answer(), ElementsAre(2, 3, 4));
  EXPECT_THAT(log_.Answer(), ElementsAre(5));  // It has to read rows that write 4 patches.
  EXPECT_EQ(*variable_->Read({}), Ints({(1 + 2 + 3) * 4 * 5, 0}));
}

TEST_F(CommitterTest, AFailedAppendChangesNothingAndLaterWritesGoOn) {
  const int64_t used = budget_.used();
  auto lost = Submit(1, Insert(1));
  log_.Answer(absl::UnavailableError("disk"));
  EXPECT_FAILS(lost.get(), kUnavailable, "disk");
  EXPECT_EQ(table_->size(), 0);
  EXPECT_EQ(budget_.used(), used);
  Submit(2, Insert(2));
  log_.Answer();
  EXPECT_EQ(table_->size(), 1);
}

TEST_F(CommitterTest, ARefusedOrCancelledWriteLeavesItsGroupAlone) {
  auto cancellation = std::make_shared<Cancellation>();
  Submit(1, variable_->Assign(Ints({1, 1}), true));
  auto refused = Submit(2, variable_->Assign(Ints({2}), true));
  auto cancelled = Submit(3, variable_->Assign(Ints({3, 3}), true), cancellation);
  auto kept = Submit(4, variable_->Update(BinaryOp::kAdd, Ints({4, 4})));
  cancellation->Cancel();
  log_.Answer();
  EXPECT_THAT(log_.Answer(), ElementsAre(4));
  EXPECT_FAILS(refused.get(), kInvalidArgument, "int64[2], got int64[1]");
  EXPECT_FAILS(cancelled.get(), kCancelled, "cancelled");
  EXPECT_OK(kept.get());
  EXPECT_EQ(*variable_->Read({}), Ints({5, 5}));
}

TEST_F(CommitterTest, AWriteToTwoTargetsWaitsForBothAndHoldsUpBoth) {
  Submit(1, Insert(1));
  Write both = variable_->Assign(Ints({2, 2}), true).value();
  both.targets.push_back(table_);
  Submit(2, both);
  Submit(3, variable_->Update(BinaryOp::kAdd, Ints({1, 1})));
  for (const uint64_t sequence : {1, 2, 3}) EXPECT_THAT(log_.Answer(), ElementsAre(sequence));
  EXPECT_EQ(*variable_->Read({}), Ints({3, 3}));
}

}  // namespace
}  // namespace tensoryard
