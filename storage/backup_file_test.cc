#include "storage/backup_file.h"

#include "storage/byte_stream.h"
#include "tensor/testing.h"

namespace tensoryard::storage {
namespace {

std::vector<std::string> Frames(const std::string& contents) {
  std::vector<std::string> frames;
  BackupWriter writer([&](std::string bytes) {
    frames.push_back(std::move(bytes));
    return absl::OkStatus();
  });
  EXPECT_OK(writer.Write(contents));
  EXPECT_OK(writer.Close());
  return frames;
}

absl::Status Check(const std::string& file) {
  FunctionSource source(file);
  return BackupReader(source).Skip();
}

TEST(BackupFileTest, EveryChangedBitAndEveryCutIsRefused) {
  const std::string file = Frames("a few bytes").at(0);
  ASSERT_OK(Check(file));
  for (size_t at = 0; at < file.size(); ++at) {
    EXPECT_FAILS(Check(file.substr(0, at)), kDataLoss, "cut short");
    for (int bit = 0; bit < 8; ++bit) {
      std::string changed = file;
      changed[at] = static_cast<char>(changed[at] ^ (1 << bit));
      EXPECT_FALSE(Check(changed).ok()) << at << ":" << bit;
    }
  }
  EXPECT_FAILS(Check(file + "x"), kDataLoss, "more bytes follow");
}

TEST(BackupFileTest, FramesCannotBeDroppedRepeatedOrMoved) {
  const std::vector<std::string> f = Frames(std::string(4 * ByteSink::kChunkBytes, 'x'));
  ASSERT_EQ(f.size(), 4);
  ASSERT_OK(Check(f[0] + f[1] + f[2] + f[3]));
  EXPECT_FAILS(Check(f[0] + f[1] + f[2]), kDataLoss, "cut short");
  EXPECT_FAILS(Check(f[0] + f[2] + f[3]), kDataLoss, "checksum");
  EXPECT_FAILS(Check(f[0] + f[2] + f[1] + f[3]), kDataLoss, "checksum");
  EXPECT_FAILS(Check(f[0] + f[1] + f[1] + f[2] + f[3]), kDataLoss, "checksum");
}

}  // namespace
}  // namespace tensoryard::storage
