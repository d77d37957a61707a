// A tiered table under many threads, for the sanitizers. tests/resources has its behaviour.
#include <numeric>
#include <random>
#include <thread>

#include "resources/table/table.h"
#include "resources/testing.h"
#include "storage/disk_tier.h"

namespace tensoryard {
namespace {

class TieredTableTest : public ResourceTest {
 protected:
  TieredTableTest() {
    tier_->OnSyncJournal([] { return absl::OkStatus(); });
  }
  void TearDown() override {
    manager_.reset();
    tier_.reset();
    EXPECT_EQ(budget_.used(), 0);
  }

  // The rows of `keys` stay in memory while the result lives.
  std::shared_ptr<void> Load(const Table& table, const Tensor& keys) {
    return Await<absl::StatusOr<std::shared_ptr<void>>>(
               [&](const auto& done) { table.StartLoad(keys, {.allocator = allocator_}, done); })
        .value();
  }

  const std::unique_ptr<storage::DataFolder> folder_ =
      storage::DataFolder::Open(testing::TempDir() + "/tiered", /*create=*/true).value();
  const storage::DiskRoom room_{*folder_, 1 << 30};
  std::optional<storage::DiskTier> tier_{std::in_place, *folder_, room_, budget_};
};

TEST_F(TieredTableTest, EachThreadReadsItsLastWriteWhileRowsMoveToDiskAndBack) {
  static constexpr int64_t kWidth = 64;
  static constexpr int64_t kBatch = 100;
  static constexpr int64_t kBatchCount = 20;
  static constexpr int64_t kThreadCount = 3;
  TableSpec spec = {.value_dtype = DType::kInt64, .value_shape = {kWidth}};
  spec.settings.memory_bytes = 256 << 10;
  const auto table = Table::Create({"c", "t", "table"}, spec, budget_).value();
  const auto keys_of = [](int64_t batch) {
    std::vector<int64_t> keys(kBatch);
    std::iota(keys.begin(), keys.end(), batch * kBatch);
    return Ints(keys);
  };
  const auto rows_of = [](int64_t value) {
    return *Ints(std::vector<int64_t>(kBatch * kWidth, value)).Reshape({kBatch, kWidth});
  };

  std::vector<std::jthread> threads;
  threads.reserve(kThreadCount);
  for (int64_t thread = 0; thread < kThreadCount; ++thread) {
    threads.emplace_back([&, thread] {
      std::mt19937 random(thread);
      std::vector<int64_t> written(kBatchCount, -1);
      for (int64_t step = 0; step < 3 * kBatchCount; ++step) {
        const int64_t batch = step < kBatchCount ? step : random() % kBatchCount;
        const Tensor keys = keys_of(thread * kBatchCount + batch);
        EXPECT_OK(table->TryPrefetch(keys_of(random() % (kThreadCount * kBatchCount)), allocator_));
        const std::shared_ptr<void> pin = Load(*table, keys);
        EXPECT_EQ(table->Find(keys, Tensor::Scalar<int64_t>(-1), allocator_).value(),
                  rows_of(written[batch]));
        EXPECT_OK(Commit(table->Insert(keys, rows_of(step))));
        written[batch] = step;
        if (step % 25 != 0) continue;
        EXPECT_OK(table->StartSave().finish([](int64_t) { return absl::OkStatus(); }));
      }
    });
  }
  threads.clear();

  int64_t scanned = 0;
  for (Table::Page page; !page.last; scanned += page.rows.keys.size()) {
    page = table->Scan(page.next, 64 << 10, allocator_).value();
  }
  EXPECT_EQ(scanned, kThreadCount * kBatchCount * kBatch);
  EXPECT_EQ(table->size(), scanned);
}

}  // namespace
}  // namespace tensoryard
