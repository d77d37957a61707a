// When a checkpoint is worth its cost.
#pragma once

#include <algorithm>
#include <chrono>
#include <cstdint>

namespace tensoryard {

struct CheckpointFacts {
  int64_t garbage_bytes = 0;  // Stored bytes beyond what the live data would take.
  int64_t cost_bytes = 0;     // The bytes that a checkpoint would write.
  int64_t spare_disk_bytes = 0;
  bool has_closed_folders = false;  // Whether the last checkpoint alone keeps a tiered table's.
  bool has_drops = false;           // Whether anything was deleted since the last checkpoint.
  bool is_idle = false;
  std::chrono::duration<double> since_last{0};
};

// `threshold_bytes` keeps a small, busy daemon from taking one checkpoint after another.
inline bool IsCheckpointDue(const CheckpointFacts& facts, int64_t threshold_bytes) {
  constexpr int64_t kNegligibleBytes = 256 << 10;
  constexpr double kRestBytesPerSecond = 20e6;  // A tenth of a modest disk's time.
  const int64_t garbage = facts.garbage_bytes;
  const int64_t cost = facts.cost_bytes;
  // This rule bounds the disk space in use, and keeps checkpoints to half of all bytes written.
  if (garbage >= std::max(threshold_bytes, cost)) return true;
  if (garbage < kNegligibleBytes && !facts.has_closed_folders) return false;
  // The disk is nearly full: waiting could leave no room for a checkpoint at all.
  if (facts.spare_disk_bytes < 2 * cost + threshold_bytes && garbage >= cost / 4) return true;
  const double rest =
      1 + static_cast<double>(std::max<int64_t>(cost - garbage, 0)) / kRestBytesPerSecond;
  return facts.since_last.count() >= rest &&
         (facts.has_drops || (facts.is_idle && garbage >= cost / 2));
}

}  // namespace tensoryard
