#include "resources/durability/store.h"

#include <map>
#include <numeric>
#include <random>
#include <thread>

#include "resources/durability/backup.h"
#include "resources/table/table.h"
#include "resources/testing.h"
#include "resources/variable/variable.h"
#include "storage/backup_file.h"
#include "storage/byte_stream.h"

namespace tensoryard {
namespace {

using Opened = absl::StatusOr<ResourceManager::Opened>;
// Of a container, by name: a table's rows by key, or a variable's elements by index.
using Contents = std::map<std::string, std::map<int64_t, int64_t>>;

constexpr int64_t kWidth = 512;  // So that a few hundred rows take several pages.
constexpr int64_t kRows = 400;

Tensor RowsOf(int64_t count, int64_t value) {
  return Broadcast(Tensor::Scalar(value), {count, kWidth}, {}).value();
}

class StoreTest : public testing::Test {
 protected:
  void TearDown() override {
    store_.reset();
    EXPECT_EQ(budget_.used(), 0);
  }

  void Start(Durability durability = Durability::kJournal) {
    store_.reset();
    const std::string name = testing::UnitTest::GetInstance()->current_test_info()->name();
    store_ = Store::Open({testing::TempDir() + "/" + name, durability, 1 << 20}, budget_).value();
    ASSERT_OK(store_->Recover());
  }

  template <typename Kind>
  std::shared_ptr<Kind> Open(const std::string& name) {
    const auto make = [](const Handle& handle,
                         WritePlan& plan) -> absl::StatusOr<std::shared_ptr<Resource>> {
      if (handle.kind == Variable::kKind) {
        return Variable::CreateZeros(handle, DType::kInt64, {kRows, kWidth}, plan);
      }
      return Table::Create(handle, {.value_dtype = DType::kInt64, .value_shape = {kWidth}},
                           *plan.allocator().budget);
    };
    const Handle handle = {"c", name, std::string(Kind::kKind)};
    return std::static_pointer_cast<Kind>(Await<Opened>([&](const auto& done) {
                                            store_->manager().FindOrCreate(handle, make, {}, done);
                                          })
                                              .value()
                                              .entry->resource);
  }

  void Commit(absl::StatusOr<Write> write) {
    EXPECT_OK(Await<absl::Status>([&](const auto& done) {
      store_->manager().committer().Submit(std::move(write).value(), {}, done);
    }));
  }

  // Makes one atomic change at random, in the store and in the model.
  void Step() {
    const std::string name = std::to_string(random_() % 4);
    const int64_t stamp = ++stamp_;
    const bool is_table = name < "2";
    const uint32_t choice = random_() % 20;
    if (!model_.contains(name)) {
      model_[name];
      if (is_table) return void(Open<Table>(name));
      for (int64_t row = 0; row < kRows; ++row) model_[name][row] = 0;
      return void(Open<Variable>(name));
    }
    if (choice == 0) {
      model_.erase(name);
      EXPECT_OK(Await<absl::StatusOr<int64_t>>([&](const auto& done) {
        store_->manager().Delete({"c", name}, {}, done);
      }));
      return;
    }
    std::map<int64_t, int64_t>& rows = model_[name];
    std::vector<int64_t> keys(choice == 1 ? 300 + random_() % 100 : 1 + random_() % 20);
    for (int64_t& key : keys) key = random_() % (is_table ? kRows : rows.size());
    const Tensor values = RowsOf(std::ssize(keys), stamp);
    if (choice == 1) {
      rows.clear();
      if (!is_table) std::iota(keys.begin(), keys.end(), 0);  // This changes its shape.
    }
    const bool removes = is_table && choice > 15;
    for (const int64_t key : keys) removes ? void(rows.erase(key)) : void(rows[key] = stamp);
    if (is_table) {
      const auto table = Open<Table>(name);
      return Commit(choice == 1 ? table->Import(Ints(keys), values)
                    : removes   ? table->Remove(Ints(keys))
                                : table->Insert(Ints(keys), values));
    }
    const auto variable = Open<Variable>(name);
    Commit(choice == 1 ? variable->Assign(values, false)
                       : variable->Scatter(std::nullopt, {Ints(keys)}, values));
  }

  void Steps(int count) {
    while (count-- > 0) Step();
  }

  Contents Read(const std::string& container = "c") {
    Contents contents;
    for (const EntryPtr& entry : store_->manager().catalog().SharedEntries(container)) {
      if (entry->destination) continue;
      const auto* table = dynamic_cast<const Table*>(entry->resource.get());
      const Table::Rows rows =
          table != nullptr ? table->Scan({}, INT64_MAX, {})->rows
                           : Table::Rows{{}, *static_cast<Variable&>(*entry->resource).Read({})};
      auto& found = contents[entry->handle.name];
      for (int64_t i = 0; i < rows.values.shape()[0]; ++i) {
        const Dims row = rows.values.values<int64_t>().subspan(i * kWidth, kWidth);
        found[table != nullptr ? rows.keys.values<int64_t>()[i] : i] =
            row.front() == row.back() ? row.front() : -1;
      }
    }
    return contents;
  }

  absl::Status Restore(const std::string& container, const std::string& file) {
    storage::FunctionSource source(file);
    return store_->Restore({*Access::Unrestricted(), container}, source).status();
  }

  // Takes a few steps after each part of the file, and gives every state that there was.
  std::vector<Contents> BackUpWhileWriting(std::string& file) {
    std::vector<Contents> states = {model_};
    EXPECT_OK(store_->Backup("c", [&](const std::string& bytes) {
      file += bytes;
      for (int i = 0; i < 3; ++i) {
        Step();
        states.push_back(model_);
      }
      return states.size() % 10 == 0 ? store_->Checkpoint() : absl::OkStatus();
    }));
    return states;
  }

  MemoryBudget budget_{256 << 20};
  std::unique_ptr<Store> store_;
  std::mt19937 random_{1};
  Contents model_;
  int64_t stamp_ = 0;
};

TEST_F(StoreTest, CheckpointsThatRaceWithWritesRecoverToTheModel) {
  for (int round = 0; round < 8; ++round) {
    Start();
    ASSERT_EQ(Read(), model_) << round;
    const std::jthread checkpoints([&](const std::stop_token& stop) {
      while (!stop.stop_requested()) EXPECT_OK(store_->Checkpoint());
    });
    Steps(60);
  }
}

TEST_F(StoreTest, ABackupHoldsOneInstantAtEveryDurability) {
  Start();
  for (const auto level : {Durability::kMemory, Durability::kJournal, Durability::kSync}) {
    ASSERT_OK(store_->SetDurability("c", level));
    for (int round = 0; round < 3; ++round) {
      Steps(20);
      std::string file;
      const std::vector<Contents> states = BackUpWhileWriting(file);
      ASSERT_OK(Restore("copy", file));
      EXPECT_NE(std::find(states.begin(), states.end(), Read("copy")), states.end());
    }
  }
  const Contents copy = Read("copy");
  ASSERT_OK(store_->SetDurability("copy", Durability::kJournal));
  Start();
  EXPECT_EQ(Read("copy"), copy);
}

TEST_F(StoreTest, RaisingKeepsWritesThatRaceWithItAndLoweringLeavesNothing) {
  Start(Durability::kMemory);
  for (int round = 0; round < 4; ++round) {
    Steps(20);
    std::string file;
    BackUpWhileWriting(file);  // Leaves a spool in the journal, which must not come back.
    Steps(5);
    if (round % 2 == 0) {
      const std::jthread raise([&] { EXPECT_OK(store_->SetDurability("c", Durability::kSync)); });
      Steps(60);
    } else {
      ASSERT_OK(store_->SetDurability("c", std::nullopt));
      model_.clear();
    }
    Start(Durability::kMemory);
    ASSERT_EQ(Read(), model_) << round;
  }
}

TEST_F(StoreTest, AVariableThatGoesRightAfterItsBindingStillFitsItsJournal) {
  Start(Durability::kMemory);
  // Tries the end of the first frame at every place around the second variable's binding.
  int deletions = 0;
  for (int64_t size = 32'720; size < 32'768; ++size) {
    Commit(Open<Variable>("a")->Assign(*Tensor::Zeros(DType::kInt64, {size}), false));
    Commit(Open<Variable>("b")->Assign(Ints({1, 2}), false));
    std::string file;
    ASSERT_OK(store_->Backup("c", [&](const std::string& bytes) {
      if (file.empty()) {
        Commit(Open<Variable>("b")->Scatter(std::nullopt, {Ints({1})}, Ints({3})));
        deletions += Await<absl::StatusOr<int64_t>>([&](const auto& done) {
                       store_->manager().Delete({"c", "b"}, {}, done);
                     }).value();
      }
      file += bytes;
      return absl::OkStatus();
    }));
    ASSERT_OK(Restore("copy", file)) << size;
  }
  EXPECT_EQ(deletions, 48);
}

TEST_F(StoreTest, AWriteThatRecoveryWouldRefuseIsRefused) {
  Start();
  const auto variable = Open<Variable>("v");
  Commit(variable->Assign(*Tensor::Zeros(DType::kInt64, Shape(kMaxRank, 1)), false));
  const SliceSpec one_more_axis = {{0}, {0}, {1}, 0, 0, 0, /*new_axis_mask=*/1};
  EXPECT_FAILS(Await<absl::Status>([&](const auto& done) {
                 store_->manager().committer().Submit(
                     *variable->AssignSlice(one_more_axis, Tensor::Scalar<int64_t>(1)), {}, done);
               }),
               kInvalidArgument, "254");
}

TEST_F(StoreTest, AnyRecordsInSoundFramesAreRestoredOrRefused) {
  Start(Durability::kMemory);
  Open<Table>("t");
  const auto variable = Open<Variable>("v");
  Commit(variable->Assign(*Ints({1, 2, 3, 4, 5, 6}).Reshape({3, 2}), false));
  std::string file;
  ASSERT_OK(store_->Backup("c", [&](const std::string& bytes) {
    file += bytes;
    return absl::OkStatus();
  }));
  constexpr size_t kBefore = 18 + 4 + 4;  // The file's header, and the one frame's length.
  const std::string records = file.substr(kBefore, file.size() - kBefore - 8);
  int refused = 0;
  for (size_t at = 0; at < records.size(); ++at) {
    for (const int change : {1, 0x7f, 0xff}) {
      std::string changed = records;
      changed[at] = static_cast<char>(changed[at] ^ change);
      storage::BackupWriter writer([&](std::string bytes) {
        file = std::move(bytes);
        return absl::OkStatus();
      });
      ASSERT_OK(writer.Write(changed));
      ASSERT_OK(writer.Close());
      refused += Restore("copy", file).ok() ? 0 : 1;
    }
  }
  EXPECT_GT(refused, records.size());
}

}  // namespace
}  // namespace tensoryard
