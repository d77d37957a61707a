// Measures the machine and the process, and tunes descriptor limits and malloc.
#pragma once

#include <chrono>
#include <cstdint>
#include <string>

namespace tensoryard {

// Returns the bytes of physical memory, or the lowest limit among the process's cgroups if that is
// less. `root` is prepended to the paths /proc and /sys.
int64_t AvailableMemory(const std::string& root = "");

struct ProcessUse {
  int64_t resident_bytes = 0;
  int64_t threads = 0;
  int64_t descriptors = 0;
  double cpu_seconds = 0;
};
ProcessUse MeasureProcess();

// Raises the soft limit on file descriptors to the hard limit. Each connection takes a descriptor,
// and the usual soft limit is only 1,024.
void RaiseDescriptorLimit();

// Makes malloc keep freed message buffers for reuse, up to an amount that scales with
// `memory_limit`. Call before any thread starts.
void TuneMalloc(int64_t memory_limit);

// Returns malloc's idle memory to the operating system. Not thread-safe.
class MemoryReturner {
 public:
  // Tolerates up to `slack` idle bytes, so that a busy daemon can reuse its buffers.
  explicit MemoryReturner(int64_t slack) : slack_(slack) {}

  // Trims the heap if resident memory has outgrown `used`, the bytes that the memory budget counts,
  // by more than the usual overhead plus the slack. Call periodically.
  void Poll(int64_t used);
  // Makes a later Poll trim regardless of the slack: a compaction may have freed whole pages
  // without changing `used`.
  void NoteCompaction() { has_compacted_ = true; }

 private:
  const int64_t slack_;
  // The usual overhead: the lowest value of resident bytes minus `used` since the last trim.
  int64_t needed_ = 0;
  bool has_compacted_ = false;
  // The earliest time at which a compaction may cause another trim.
  std::chrono::steady_clock::time_point next_return_;
};

}  // namespace tensoryard
