// What the daemon asks of the system that it runs on.
#pragma once

#include <chrono>
#include <cstdint>
#include <string>

namespace tensoryard {

// The machine's memory, or the lowest limit among the process's cgroups. `root` is where /proc and
// /sys are.
int64_t AvailableMemory(const std::string& root = "");

struct ProcessUse {
  int64_t resident_bytes = 0;
  int64_t threads = 0;
  int64_t descriptors = 0;
  double cpu_seconds = 0;
};
ProcessUse MeasureProcess();

// Each connection takes a descriptor, and the usual soft limit is 1,024.
void RaiseDescriptorLimit();

// Has malloc keep freed message buffers warm, but no more of them than suits this limit. For before
// any thread starts.
void TuneMalloc(int64_t memory_limit);

// Hands the memory that malloc holds idle back to the system. For one thread.
class MemoryReturner {
 public:
  // It leaves up to `slack` bytes alone, so that a busy daemon's buffers stay warm.
  explicit MemoryReturner(int64_t slack) : slack_(slack) {}

  // `used` is what the daemon accounts for.
  void Poll(int64_t used);
  // For when whole pages may have become free though `used` is the same.
  void NoteCompaction() { has_compacted_ = true; }

 private:
  const int64_t slack_;
  int64_t needed_ = 0;  // The least that has been resident beyond `used` since the last return.
  bool has_compacted_ = false;
  std::chrono::steady_clock::time_point next_return_;  // For a compaction's sake.
};

}  // namespace tensoryard
