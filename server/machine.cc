#include "server/machine.h"

#include <malloc.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <ctime>
#include <filesystem>
#include <fstream>
#include <vector>

#include "absl/strings/match.h"
#include "absl/strings/str_split.h"

namespace tensoryard {
namespace {

namespace fs = std::filesystem;

// Returns the lowest limit of `group` and its ancestors, since a cgroup's limit also binds its
// descendants. In a container, the root of the mount is the container's own cgroup.
int64_t LowestLimit(const std::string& mount, fs::path group, const std::string& file) {
  int64_t lowest = INT64_MAX;
  for (;; group = group.parent_path()) {
    // Without a limit the file says "max", or is absent.
    if (int64_t limit = 0; std::ifstream(mount + (group / file).string()) >> limit) {
      lowest = std::min(lowest, limit);
    }
    if (!group.has_relative_path()) return lowest;
  }
}

int64_t ResidentBytes() {
  int64_t size = 0;
  int64_t resident = 0;
  std::ifstream("/proc/self/statm") >> size >> resident;
  return resident * sysconf(_SC_PAGESIZE);
}

int64_t CountEntries(const char* folder) {
  std::error_code error;
  int64_t count = 0;
  for (fs::directory_iterator next(folder, error); next != end(next); next.increment(error))
    ++count;
  return count;
}

}  // namespace

int64_t AvailableMemory(const std::string& root) {
  int64_t bytes = sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE);
  std::ifstream groups(root + "/proc/self/cgroup");
  for (std::string line; std::getline(groups, line);) {
    const std::vector<std::string> fields = absl::StrSplit(line, absl::MaxSplits(':', 2));
    if (fields.size() != 3) continue;
    if (fields[1].empty()) {
      bytes = std::min(bytes, LowestLimit(root + "/sys/fs/cgroup", fields[2], "memory.max"));
    } else if (absl::StrContains(fields[1], "memory")) {
      bytes = std::min(
          bytes, LowestLimit(root + "/sys/fs/cgroup/memory", fields[2], "memory.limit_in_bytes"));
    }
  }
  return bytes;
}

ProcessUse MeasureProcess() {
  return {ResidentBytes(), CountEntries("/proc/self/task"), CountEntries("/proc/self/fd"),
          static_cast<double>(std::clock()) / CLOCKS_PER_SEC};
}

void RaiseDescriptorLimit() {
  rlimit limit = {};
  getrlimit(RLIMIT_NOFILE, &limit);
  limit.rlim_cur = limit.rlim_max;
  setrlimit(RLIMIT_NOFILE, &limit);
}

void TuneMalloc(int64_t memory_limit) {
  // Each arena keeps up to twice this many free bytes at its top, which malloc_trim cannot release.
  const int kept = std::clamp<int64_t>(memory_limit / 64, 1 << 20, 16 << 20);
  mallopt(M_MMAP_THRESHOLD, kept);
  mallopt(M_TRIM_THRESHOLD, 2 * kept);
  mallopt(M_ARENA_MAX,
          std::clamp<int64_t>(memory_limit / 32 / kept, 1, 8 * sysconf(_SC_NPROCESSORS_ONLN)));
}

void MemoryReturner::Poll(int64_t used) {
  const int64_t beyond = std::max<int64_t>(ResidentBytes() - used, 0);
  needed_ = std::min(needed_, beyond);
  using Clock = std::chrono::steady_clock;
  const Clock::time_point start = Clock::now();
  if (beyond <= needed_ + slack_ && !(has_compacted_ && start >= next_return_)) return;
  malloc_trim(0);
  has_compacted_ = false;
  // malloc_trim holds malloc's locks, so keep trims after compactions to a small share of the time.
  next_return_ = start + std::chrono::seconds(1) + 50 * (Clock::now() - start);
  needed_ = std::max<int64_t>(ResidentBytes() - used, 0);
}

}  // namespace tensoryard
