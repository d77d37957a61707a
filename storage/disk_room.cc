#include "storage/disk_room.h"

#include "tensor/status.h"
#include "tensor/text.h"

namespace tensoryard::storage {

absl::StatusOr<int64_t> DiskRoom::Spare() const {
  TY_ASSIGN_OR_RETURN(const DataFolder::Space space, folder_.space());
  return space.free - reserve_;
}

absl::Status DiskRoom::Check(int64_t bytes, bool frees_space) const {
  constexpr int64_t kBookkeepingBytes = 64 << 10;
  TY_ASSIGN_OR_RETURN(const DataFolder::Space space, folder_.space());
  const int64_t kept = frees_space ? kBookkeepingBytes : reserve_ + claimed_;
  if (bytes <= space.free - kept) return absl::OkStatus();
  return Error(absl::StatusCode::kResourceExhausted,
               "the disk of the data folder %s is full: this needs %s, and of the %s that are free "
               "%s are kept for checkpoints; make room there or delete a resource",
               Printable(folder_.path()), FormatBytes(bytes), FormatBytes(space.free),
               FormatBytes(kept));
}

}  // namespace tensoryard::storage
