#include "server/machine.h"

#include <filesystem>
#include <fstream>
#include <map>

#include "gtest/gtest.h"

namespace tensoryard {
namespace {

int64_t AvailableWith(const std::map<std::string, std::string>& files) {
  const std::filesystem::path root = testing::TempDir() + "/root";
  std::filesystem::remove_all(root);
  for (const auto& [path, text] : files) {
    std::filesystem::create_directories((root / path).parent_path());
    std::ofstream(root / path) << text << "\n";
  }
  return AvailableMemory(root);
}

TEST(AvailableMemoryTest, IsTheLowestLimitOnTheWayUp) {
  EXPECT_EQ(AvailableWith({{"proc/self/cgroup", "0::/pods/a/b"},
                           {"sys/fs/cgroup/pods/a/b/memory.max", "max"},
                           {"sys/fs/cgroup/pods/a/memory.max", "5000"},
                           {"sys/fs/cgroup/pods/other/memory.max", "1"},
                           {"sys/fs/cgroup/pods/memory.max", "7000"}}),
            5000);
}

TEST(AvailableMemoryTest, FindsAContainersLimitAtTheTopOfTheMount) {
  EXPECT_EQ(AvailableWith({{"proc/self/cgroup", "0::/"}, {"sys/fs/cgroup/memory.max", "4096"}}),
            4096);
  EXPECT_EQ(AvailableWith({{"proc/self/cgroup", "5:cpu:/docker/1\n4:memory:/docker/1"},
                           {"sys/fs/cgroup/memory/memory.limit_in_bytes", "8192"}}),
            8192);
}

TEST(AvailableMemoryTest, IsTheMachinesWithoutALimit) {
  EXPECT_EQ(AvailableWith({{"proc/self/cgroup", "4:memory:/"},
                           {"sys/fs/cgroup/memory/memory.limit_in_bytes", "9223372036854771712"}}),
            sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE));
}

}  // namespace
}  // namespace tensoryard
