#include "storage/disk_room.h"

#include "base/text.h"
#include "tensor/status.h"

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
  // Deleting takes a record, and frees space only through a checkpoint.
  const bool deleting_helps = !frees_space && space.free > claimed_ + reserve_ / 4;
  return Error(absl::StatusCode::kResourceExhausted,
               "the disk of the data folder %s is full: it has %s free, but must keep %s for "
               "checkpoints and take %s for this; make room for %s more there%s",
               Printable(folder_.path()), FormatBytes(space.free), FormatBytes(kept),
               FormatBytes(bytes), FormatBytes(bytes + kept - space.free),
               deleting_helps ? ", or delete a resource" : "");
}

}  // namespace tensoryard::storage
