#include "storage/journal.h"

#include <filesystem>
#include <future>
#include <random>

#include "tensor/status.h"
#include "tensor/testing.h"

namespace tensoryard::storage {
namespace {

class JournalTest : public testing::Test {
 protected:
  void Start(uint64_t last) {
    journal_.reset();
    journal_ = Journal::Start(*folder_, database_, files_, room_, last, 0).value();
  }

  uint64_t Append(const std::string& record, bool sync = false) {
    const auto done = std::make_shared<std::promise<absl::StatusOr<uint64_t>>>();
    const absl::string_view bytes = record;
    journal_->Append({.pieces = {bytes.substr(0, bytes.size() / 3), bytes.substr(bytes.size() / 3)},
                      .sync = sync,
                      .done = [done](auto position) { done->set_value(std::move(position)); }});
    return done->get_future().get().value();
  }

  absl::StatusOr<std::string> Read(uint64_t position, size_t size) {
    JournalFiles::Reader reader(files_, position);
    const auto source = reader.Next();
    std::string record(size, '\0');
    TY_RETURN_IF_ERROR(source->Read(record.data(), size));
    EXPECT_TRUE(source->AtEnd().value());
    return record;
  }

  const std::unique_ptr<DataFolder> folder_ =
      DataFolder::Open(
          testing::TempDir() + "/" + testing::UnitTest::GetInstance()->current_test_info()->name(),
          /*create=*/true)
          .value();
  Database database_{folder_->database_path()};
  JournalFiles files_{*folder_, database_};
  DiskRoom room_{*folder_, /*capacity=*/0};
  std::unique_ptr<Journal> journal_;
};

TEST_F(JournalTest, RecordsOfAnySizeFromManyThreadsComeBackAfterARestart) {
  Start(0);
  const auto write = [&](int seed) {
    std::mt19937 random(seed);
    std::map<uint64_t, std::string> written;
    for (const size_t size : {1, 100, (1 << 18) - 1, 1 << 18, (1 << 18) + 1, 3 << 20, 5000}) {
      std::string record(size, static_cast<char>(random()));
      for (size_t at = 0; at < size; at += 997) record[at] = static_cast<char>(random());
      written[Append(record, /*sync=*/random() % 2 == 0)] = record;
    }
    return written;
  };
  std::vector<std::future<std::map<uint64_t, std::string>>> writers;
  for (const int seed : {1, 2, 3, 4})
    writers.push_back(std::async(std::launch::async, write, seed));
  std::map<uint64_t, std::string> all;
  for (auto& writer : writers) all.merge(writer.get());
  ASSERT_EQ(all.size(), 28);
  ASSERT_EQ(all.rbegin()->first, 28);
  Start(28);
  for (const auto& [position, record] : all) EXPECT_TRUE(*Read(position, record.size()) == record);
}

TEST_F(JournalTest, AReaderGetsRecordsThatHaveReplacedThePaddingSinceItsLastRead) {
  Start(0);
  JournalFiles::Reader reader(files_, 1);
  for (int i = 0; i < 100; ++i) {
    const std::string record(1000, static_cast<char>('a' + i % 26));
    Append(record, /*sync=*/true);
    EXPECT_EQ(reader.Next()->ReadSome().value(), record);
  }
  EXPECT_GT(std::filesystem::file_size(files_.PathOf(1)), files_.end().bytes);
}

TEST_F(JournalTest, StartingEarlierDropsTheRecordsBeyond) {
  Start(0);
  for (const char letter : {'a', 'b', 'c'}) Append(std::string(2 << 20, letter));
  Start(1);
  EXPECT_EQ(Append("new"), 2);
  EXPECT_EQ(*Read(2, 3), "new");
  EXPECT_FAILS(Read(3, 1), kNotFound, "missing");
}

TEST_F(JournalTest, ARestartEmptiesFailedRecordsAndKeepsThoseAfterThem) {
  Start(0);
  for (const char* record : {"one", "two", "six"}) {
    Append(record);
    ASSERT_OK(journal_->EndSegment());
  }
  journal_.reset();
  EXPECT_TRUE(files_.Restart(2, 3, {2}).value());
  EXPECT_EQ(*Read(1, 3) + *Read(2, 0) + *Read(3, 3), "onesix");
  EXPECT_FALSE(files_.Restart(2, 4, {}).value());
}

TEST_F(JournalTest, TrimmingFreesTheFilesAndKeepsLaterRecords) {
  Start(0);
  for (int i = 0; i < 40; ++i) Append(std::string(500'000, 'x'));
  ASSERT_OK(journal_->EndSegment());
  Append("kept");
  ASSERT_OK(files_.Trim(40));
  EXPECT_LT(folder_->UsedBytes(), 1'500'000);
  EXPECT_EQ(*Read(41, 4), "kept");
}

}  // namespace
}  // namespace tensoryard::storage
