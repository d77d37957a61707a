#include "server/tf_data/job_book.h"

#include "gmock/gmock.h"
#include "gtest/gtest.h"

namespace tensoryard::tf_data {
namespace {

using std::chrono::hours;
using std::chrono::minutes;

class JobBookTest : public testing::Test {
 protected:
  // Runs `edit` on a new book, and stores its changes.
  void Commit(const std::function<void(JobBook&)>& edit) {
    JobBook book(records_, "d", /*tag=*/7, [this] { return ++serial_; });
    edit(book);
    const dispatch::Change change = book.change();
    for (const dispatch::Record& record : change.records()) {
      records_[record.id()] = record;
      if (record.kind_case() == dispatch::Record::KIND_NOT_SET) records_.erase(record.id());
    }
  }

  static dispatch::Worker WorkerAt(const std::string& address) {
    dispatch::Worker worker;
    worker.set_address(address);
    return worker;
  }

  // Returns the new client. The first call stores `job_`, with one worker.
  int64_t Join() {
    job_.set_runs_on_workers(true);
    job_.set_name("job");
    if (job_id_ == 0) Commit([&](JobBook& book) { job_id_ = book.AddJob(job_).value(); });
    int64_t client = 0;
    Commit([&](JobBook& book) {
      client = book.Join(
                       job_id_, 1, [] { return JobBook::Workers{WorkerAt("a")}; }, tasks_)
                   .value();
    });
    return client;
  }

  tf::Heartbeat Report(int64_t client, int64_t round, std::optional<int64_t> blocked = {}) {
    tf::ClientReport report;
    report.set_id(client);
    report.set_round(round);
    if (blocked) report.set_blocked_round(*blocked);
    tf::Heartbeat reply;
    Commit([&](JobBook& book) { EXPECT_TRUE(book.Report(report, reply).ok()); });
    return reply;
  }

  void Sweep(bool are_clients_gone, Instant::duration idle) {
    Commit([&](JobBook& book) {
      book.Sweep([&](int64_t, bool) { return are_clients_gone; },
                 [&](int64_t, bool has_clients) { return has_clients ? idle.zero() : idle; });
    });
  }

  DispatchRecords records_;
  dispatch::Job job_;
  int64_t job_id_ = 0;
  int64_t serial_ = (int64_t{1} << 21) - 3;
  std::vector<tf::Assignment> tasks_;
};

TEST_F(JobBookTest, ALateTaskStartsOnlyInARoundThatEveryConsumerWaitsFor) {
  job_.set_consumer_count(2);
  const int64_t first = Join();
  const int64_t second = Join();
  Commit([](JobBook& book) { EXPECT_EQ(book.Assign(WorkerAt("b"), {}).size(), 1); });
  EXPECT_EQ(Report(first, 10).round_to_block(), 12);
  EXPECT_EQ(Report(first, 12, 12).tasks_size(), 1);
  // The second has passed that round, so the first must agree anew.
  EXPECT_EQ(Report(second, 13).round_to_block(), 17);
  EXPECT_EQ(Report(second, 13, 17).tasks_size(), 1);
  const tf::Heartbeat agreed = Report(first, 12, 12);
  ASSERT_EQ(agreed.tasks_size(), 2);
  EXPECT_FALSE(agreed.has_round_to_block());
  EXPECT_EQ(agreed.tasks(1).first_round(), 17);
  // The serial numbers have wrapped around.
  for (const auto& task : agreed.tasks()) {
    EXPECT_THAT(task.id(), testing::AllOf(testing::Ge(kHashSlotCount), testing::Lt(kTaskIdCount)));
  }
}

TEST_F(JobBookTest, SplitsFollowTheRepetitionThatWorkersAskFor) {
  job_.set_sharding(kShardingDynamic);
  dispatch::Source& source = *job_.add_sources();
  source.set_start(9);
  source.set_step(-4);
  source.set_count(2);
  Join();
  std::vector<int64_t> splits;
  for (const int repetition : {0, 0, 0, 0, 1, 2, 1, 2}) {
    tf::SplitRequest request;
    request.set_iteration_id(tasks_.front().iteration_id());
    request.set_repetition(repetition);
    Commit([&](JobBook& book) { splits.push_back(book.TakeSplit(request)->value_or(-1)); });
  }
  EXPECT_THAT(splits, testing::ElementsAre(9, 5, -1, -1, 9, 9, -1, 5));
}

TEST_F(JobBookTest, AFinishedEpochIsRememberedAsLongAsItsJob) {
  Join();
  Commit([&](JobBook& book) { book.FinishTask(tasks_.front().task_id(), "a"); });
  Sweep(/*are_clients_gone=*/true, minutes(30));
  EXPECT_TRUE(Report(Join(), 0).is_finished());
  Sweep(/*are_clients_gone=*/false, hours(2));
  EXPECT_TRUE(records_.contains(job_id_));
  Sweep(/*are_clients_gone=*/true, hours(2));
  EXPECT_THAT(records_, testing::ElementsAre(testing::Key(kRosterId)));
}

TEST_F(JobBookTest, WorkersDropAnEpochThatItsClientsHaveLeft) {
  Join();
  const auto count_tasks = [&] {
    size_t count = 0;
    Commit([&](JobBook& book) { count = book.Assign(WorkerAt("a"), {}).size(); });
    return count;
  };
  Sweep(/*are_clients_gone=*/true, minutes(4));
  EXPECT_EQ(count_tasks(), 1);
  Sweep(/*are_clients_gone=*/true, minutes(6));
  EXPECT_EQ(count_tasks(), 0);
  EXPECT_EQ(Report(Join(), 0).tasks_size(), 1);
}

}  // namespace
}  // namespace tensoryard::tf_data
