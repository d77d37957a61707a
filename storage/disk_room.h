#pragma once

#include <atomic>
#include <cstdint>

#include "absl/status/status.h"
#include "storage/data_folder.h"
#include "storage/database.h"

namespace tensoryard::storage {

// Refuses writes while the disk still has a reserve, so that RocksDB never meets a full one and
// there is room to delete things and to reclaim their space. Thread-safe.
class DiskRoom {
 public:
  DiskRoom(const DataFolder& folder, const Database& database)
      : folder_(folder), reserve_((Database::kBufferCount + 1) * database.buffer_bytes()) {}

  // What the disk has beyond the reserve, which may be less than nothing.
  absl::StatusOr<int64_t> Spare() const;

  // RESOURCE_EXHAUSTED unless `bytes` more fit. What `frees_space` may use the reserve.
  absl::Status Check(int64_t bytes, bool frees_space) const;

  // Keeps writes from taking what the next checkpoint, or the running one, has to write.
  void Claim(int64_t bytes) { claimed_ = bytes; }

 private:
  const DataFolder& folder_;
  const int64_t reserve_;
  std::atomic<int64_t> claimed_ = 0;
};

}  // namespace tensoryard::storage
