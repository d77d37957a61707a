#include "resources/table/table.h"

#include <algorithm>
#include <map>
#include <numeric>
#include <random>
#include <set>
#include <thread>

#include "resources/table/rows/key_index.h"
#include "resources/table/rows/row_numbers.h"
#include "resources/table/training/gradients.h"
#include "resources/table/training/lookup.h"
#include "resources/testing.h"

namespace tensoryard {
namespace {

std::vector<int64_t> Count(int64_t begin, int64_t end) {
  std::vector<int64_t> numbers(end - begin);
  std::iota(numbers.begin(), numbers.end(), begin);
  return numbers;
}

// `numbers` in any of the dtypes that keys can have.
Tensor As(DType dtype, const std::vector<int64_t>& numbers) {
  if (dtype == DType::kInt64) return Ints(numbers);
  if (dtype == DType::kInt32) {
    return Tensor::Vector<int32_t>(std::vector<int32_t>(numbers.begin(), numbers.end()));
  }
  std::vector<std::string> texts;
  texts.reserve(numbers.size());
  for (const int64_t number : numbers) texts.push_back(number == 0 ? "" : std::to_string(number));
  return Strings(std::vector<absl::string_view>(texts.begin(), texts.end()));
}

class TableTest : public ResourceTest {
 protected:
  std::shared_ptr<Table> Make(const TableSpec& spec, bool is_draft = false) {
    return Table::Create({"c", "t", "table"}, spec, budget_, is_draft).value();
  }
};

TEST(RowNumbersTest, FillsHolesFirstAndTrimsToTheLastRowInUse) {
  RowNumbers numbers;
  std::set<RowNumber> live;
  std::mt19937 random(1);
  for (int step = 0; step < 40'000; ++step) {
    const bool is_draining = step / 2500 % 2 == 1;
    if (live.empty() || random() % 10 < (is_draining ? 1U : 8U)) {
      const int64_t end = numbers.end() + (numbers.holes() > 0 ? 0 : 1);
      ASSERT_TRUE(live.insert(numbers.Take()).second);
      ASSERT_EQ(numbers.end(), end);
    } else {
      auto chosen = live.lower_bound(random() % numbers.end());
      if (chosen == live.end()) --chosen;
      numbers.Free(live.extract(chosen).value());
    }
    if (step % 50 == 0) {
      numbers.Trim();
      ASSERT_EQ(numbers.end(), live.empty() ? 0 : *live.rbegin() + 1);
    }
    ASSERT_EQ(numbers.size(), std::ssize(live));
    const RowNumber any = random() % (numbers.end() + 1);
    ASSERT_EQ(numbers.IsLive(any), live.contains(any));
  }
}

TEST(SmallHeapTest, KeepsContentsThroughPackingAndLeavesNoGaps) {
  SmallHeap heap;
  std::vector<std::pair<char*, std::string>> arrays;
  std::mt19937 random(1);
  const auto add = [&] {
    const size_t size = random() % 50 == 0 ? 40'000 : 1 + random() % 300;
    const std::string text(size, static_cast<char>(random() % 128));
    arrays.emplace_back(heap.Allocate(text.size()), text);
    std::ranges::copy(text, arrays.back().first);
  };
  const auto free_one = [&] {
    std::swap(arrays[random() % arrays.size()], arrays.back());
    const auto& [array, text] = arrays.back();
    EXPECT_EQ(absl::string_view(array, text.size()), text);
    heap.Free(array, text.size());
    arrays.pop_back();
  };
  for (int round = 0; round < 12; ++round) {
    while (arrays.size() < 4000) add();
    // Odd rounds replace the arrays that even ones have packed.
    for (int i = 0; i < 2000; ++i) {
      free_one();
      if (round % 2 == 1) add();
    }
    ASSERT_TRUE(heap.needs_packing());
    heap.BeginPacking();
    for (auto& [array, text] : arrays) array = heap.Move(array, text.size());
    ASSERT_FALSE(heap.needs_packing());
    ASSERT_LT(heap.gap_bytes(), 64 << 10);
  }
  while (!arrays.empty()) free_one();
  EXPECT_EQ(heap.gap_bytes(), 0);
}

TEST_F(TableTest, AgreesWithAMapUnderRandomOps) {
  for (const DType dtype : {DType::kInt32, DType::kInt64, DType::kString}) {
    const auto table = Make({.key_dtype = dtype, .value_dtype = dtype});
    std::map<int64_t, int64_t> model;
    std::mt19937 random(static_cast<int>(dtype));
    for (int step = 0; step < 200; ++step) {
      // Narrow ranges repeat keys within a batch; wide ones make the index grow.
      const int64_t range = step % 3 == 0 ? 50 : 30'000;
      std::vector<int64_t> keys(random() % 700);
      std::vector<int64_t> values(keys.size());
      for (int64_t& key : keys) key = random() % range;
      for (int64_t& value : values) value = random() % 1000;
      if (step % 4 == 3) {
        ASSERT_OK(Commit(table->Remove(As(dtype, keys))));
        for (const int64_t key : keys) model.erase(key);
      } else {
        const bool import = step == 20;
        ASSERT_OK(Commit((*table.*(import ? &Table::Import : &Table::Insert))(As(dtype, keys),
                                                                              As(dtype, values))));
        if (import) model.clear();
        for (size_t i = 0; i < keys.size(); ++i) model[keys[i]] = values[i];
      }
      ASSERT_EQ(table->size(), model.size());
    }
    std::vector<int64_t> expected(30'000, -1);
    for (const auto& [key, value] : model) expected[key] = value;
    EXPECT_EQ(*table->Find(As(dtype, Count(0, 30'000)), *As(dtype, {-1}).Reshape({}), allocator_),
              As(dtype, expected));
  }
}

TEST(KeyIndexTest, SurvivesRunsThatCollideAndWrapAround) {
  KeyIndex index;
  std::map<RowNumber, KeyHash> model;
  std::mt19937 random(1);
  for (int step = 0; step < 5000; ++step) {
    const RowNumber row = random() % 40;
    if (const auto present = model.find(row); present != model.end()) {
      index.Erase(present->second, row, /*shrinks_early=*/true);
      model.erase(present);
    } else {
      model[row] = {
          7, static_cast<uint32_t>(UINT32_MAX - (random() % 6 << 28) + (random() % 2 << 29))};
      index.Insert(model[row], row);
    }
    for (const auto& entry : model) {
      ASSERT_EQ(index.Find(entry.second, [&](RowNumber r) { return r == entry.first; }),
                entry.first);
    }
  }
}

TEST(KeyIndexTest, NoInsertRehashesMoreThanASliver) {
  KeyIndex index;
  std::mt19937 random(1);
  int64_t largest_step = 0;
  for (RowNumber batch = 0; batch < 300; ++batch) {
    const int64_t before = index.bytes();
    for (RowNumber row = 0; row < 1000; ++row) {
      index.Insert({static_cast<uint32_t>(random() % KeyIndex::kSubMapCount),
                    static_cast<uint32_t>(random())},
                   batch * 1000 + row);
    }
    if (batch >= 100)
      largest_step = std::max(largest_step, (index.bytes() - before) * 100 / before);
  }
  EXPECT_LE(largest_step, 3);  // Percent of the index, in a thousand inserts.
  EXPECT_LE(index.bytes(), 300'000 * KeyIndex::kBytesPerKey);
}

TEST_F(TableTest, AScanGivesEachLastingRowOnceWhileOthersComeAndGo) {
  const auto table = Make({.value_dtype = DType::kInt64});
  ASSERT_OK(Commit(table->Insert(Ints(Count(0, 2000)), Ints(Count(0, 2000)))));
  std::vector<int64_t> seen;
  Table::Page page;
  for (int64_t step = 0; !page.last; ++step) {
    page = table->Scan(page.next, 1600, allocator_).value();
    EXPECT_LE(page.rows.keys.size(), 100);
    EXPECT_EQ(page.rows.keys, page.rows.values);
    for (const int64_t key : page.rows.keys.values<int64_t>()) {
      if (key >= 1000 && key < 2000) seen.push_back(key);
    }
    const Tensor fresh = Ints(Count(2000 + step * 50, 2050 + step * 50));
    ASSERT_OK(Commit(table->Remove(Ints(Count(step * 20, step * 20 + 20)))));
    ASSERT_OK(Commit(table->Insert(fresh, fresh)));
  }
  std::sort(seen.begin(), seen.end());
  EXPECT_EQ(seen, Count(1000, 2000));

  ASSERT_OK(Commit(table->Import(Ints({1}), Ints({1}))));
  EXPECT_FAILS(table->Scan(page.next, 1600, allocator_), kAborted, "import");
}

TEST_F(TableTest, ReadersNeverSeeHalfAnInsert) {
  const auto table = Make({.value_dtype = DType::kInt64});
  const Tensor keys = Ints(Count(0, 600));
  std::vector<std::jthread> threads;
  for (int64_t writer = 0; writer < 4; ++writer) {
    threads.emplace_back([&, writer] {
      for (int64_t round = 0; round < 50; ++round) {
        EXPECT_OK(
            Commit(table->Insert(keys, Ints(std::vector<int64_t>(600, writer * 100 + round)))));
      }
    });
    threads.emplace_back([&] {
      for (int round = 0; round < 50; ++round) {
        const Tensor rows = table->Find(keys, Tensor::Scalar<int64_t>(-1), allocator_).value();
        EXPECT_EQ(rows, Ints(std::vector<int64_t>(600, rows.values<int64_t>()[0])));
      }
    });
  }
}

TEST_F(TableTest, AnInsertPastTheMemoryLimitChangesNothing) {
  const auto table = Make({.value_shape = {1024}});
  const Reservation others = budget_.Reserve(kMemoryLimit - budget_.used() - 10'000).value();
  const Tensor rows = Tensor::Zeros(DType::kFloat32, {3, 1024}).value();
  EXPECT_FAILS(Commit(table->Insert(Ints({1, 2, 3}), rows)), kResourceExhausted, "table \"c/t\"");
  EXPECT_EQ(table->size(), 0);
  EXPECT_OK(Commit(table->Insert(Ints({1}), rows.Rows(0, 1))));
}

TEST_F(TableTest, RemovedRowsAndTheirTextAreReused) {
  const auto table = Make({.key_dtype = DType::kString, .value_dtype = DType::kString});
  std::vector<int64_t> bytes;
  for (int round = 0; round < 3; ++round) {
    const Tensor keys = As(DType::kString, Count(1000, 2000));
    ASSERT_OK(Commit(table->Insert(keys, keys)));
    ASSERT_OK(Commit(table->Remove(keys)));
    bytes.push_back(table->Describe().bytes);
  }
  EXPECT_THAT(bytes, testing::Each(bytes[0]));
}

TEST_F(TableTest, TrainersLoseNoStepAndKeepWithinTheCap) {
  for (const int64_t max_rows : {0, 150}) {
    const auto table = Make({.key_dtype = DType::kString,
                             .settings = {.initializer = Initializer::kConstant,
                                          .optimizer = RowOptimizer::kSgd,
                                          .learning_rate = 1,
                                          .max_rows = max_rows}});
    std::vector<std::jthread> threads;
    for (int64_t trainer = 0; trainer < 4; ++trainer) {
      threads.emplace_back([&, trainer] {
        for (int64_t round = 0; round < 40; ++round) {
          const int64_t first = (trainer + round) % 4 * 50;
          const Tensor keys = As(DType::kString, Count(first, first + 50));
          Tensor rows;
          std::optional<Write> creation =
              LookUpRows(*table, keys, {}, /*stores=*/true, allocator_, rows).value();
          if (creation) {
            EXPECT_OK(Commit(*std::move(creation)));
          }
          EXPECT_EQ(rows.size(), 50);
          EXPECT_OK(Commit(
              TrainRows(*table, keys, Floats(std::vector<float>(50, -1)), {}, {}, allocator_)));
          EXPECT_EQ(table->Peek(keys, 1 << 20, allocator_)->second, 50);
        }
      });
    }
    threads.clear();
    const Tensor rows = table->Scan({}, INT64_MAX, allocator_)->rows.values;
    EXPECT_EQ(rows.size(), max_rows > 0 ? max_rows : 200);
    if (max_rows == 0) {
      EXPECT_THAT(rows.values<float>(), testing::Each(40));
    }
  }
}

TEST_F(TableTest, AShardedTableOfFormat1KeepsItsCapForEachShard) {
  Encoded spec = Make({.settings = {.max_rows = 10}, .edition = 1})->EncodeSpec();
  const auto scope = [&] {
    const auto table = Table::Decode({"c", "t", "table"}, spec, allocator_).value();
    return static_cast<const Table&>(*table).CurrentSpec().settings.cap_scope;
  };
  EXPECT_EQ(scope(), CapScope::kTable);
  spec.tensors.resize(3);
  spec.tensors.insert(spec.tensors.end(), {Strings({"max_rows"}), Tensor::Scalar<int64_t>(10)});
  EXPECT_EQ(scope(), CapScope::kShard);
}

TEST_F(TableTest, ReadersAndWritersGoOnWhileItIsAltered) {
  const auto table = Make({.value_dtype = DType::kInt64});
  const Tensor keys = Ints(Count(0, 100));
  ASSERT_OK(Commit(table->Insert(keys, keys)));
  const std::jthread user([&](const std::stop_token& stop) {
    while (!stop.stop_requested()) {
      EXPECT_OK(Commit(table->Insert(keys, keys)));
      EXPECT_EQ(*table->Find(keys, Tensor::Scalar<int64_t>(-1), allocator_), keys);
    }
  });
  for (int64_t round = 0; round < 100; ++round) {
    EXPECT_OK(
        Commit(table->Alter({{"max_rows", round % 3 * 100}, {"time_to_live", round % 2 * 60.0}})));
    table->SetName(std::to_string(round));
  }
}

TEST(SightingsTest, RemembersRecentKeysInTheMemoryThatThereIs) {
  MemoryBudget budget(100'000);
  Sightings sightings(budget);
  for (int64_t key = 0; key < 20'000; ++key) {
    sightings.Add(key + 100, 1);
    if (key % 100 == 0) {
      ASSERT_EQ(sightings.Add(7, 1), key / 100 + 1);
    }
  }
  EXPECT_LE(budget.used(), 150'000);
  EXPECT_EQ(sightings.Add(100, 1), 1);
}

TEST_F(TableTest, AStaticDraftFindsConflictsAcrossPages) {
  const auto draft = Make({.type = TableSpec::Type::kStatic}, /*is_draft=*/true);
  ASSERT_OK(Commit(draft->ImportPage(Ints({1, 2}), Floats({1, 2}))));
  EXPECT_OK(Commit(draft->ImportPage(Ints({2, 3}), Floats({2, 3}))));
  EXPECT_FAILS(Commit(draft->ImportPage(Ints({4, 1}), Floats({4, 9}))), kFailedPrecondition,
               "key 1");
  EXPECT_EQ(draft->size(), 3);
}

}  // namespace
}  // namespace tensoryard
