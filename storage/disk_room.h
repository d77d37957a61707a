// Decides whether the disk has room for a write.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>

#include "absl/status/status.h"
#include "storage/data_folder.h"

namespace tensoryard::storage {

// Keeps a reserve of free disk space by refusing writes early. No write then meets a full
// disk, and there is still room to record deletions and reclaim their space. Thread-safe.
class DiskRoom {
 public:
  // `capacity` is the size of the folder's file system.
  DiskRoom(const DataFolder& folder, int64_t capacity)
      : folder_(folder), reserve_(std::clamp<int64_t>(capacity / 14, 1 << 20, 144 << 20)) {}

  int64_t reserve() const { return reserve_; }

  // The free bytes beyond the reserve. Negative if part of the reserve is used.
  absl::StatusOr<int64_t> Spare() const;

  // RESOURCE_EXHAUSTED unless `bytes` more fit. A write that `frees_space`, such as a deletion, may
  // use the reserve and the claimed bytes.
  absl::Status Check(int64_t bytes, bool frees_space) const;

  // Sets aside `bytes` for the next or the running checkpoint, replacing the previous claim.
  void Claim(int64_t bytes) { claimed_ = bytes; }

 private:
  const DataFolder& folder_;
  const int64_t reserve_;
  std::atomic<int64_t> claimed_ = 0;
};

}  // namespace tensoryard::storage
