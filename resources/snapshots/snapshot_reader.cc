#include "resources/snapshots/snapshot_reader.h"

namespace tensoryard {

absl::StatusOr<absl::string_view> SnapshotReader::NextChunk() {
  for (chunk_.clear(); chunk_.empty() && !has_ended_;) {
    const absl::Status status = Advance();
    if (absl::IsNotFound(status) || absl::IsInvalidArgument(status))
      return Error(absl::StatusCode::kDataLoss, "a file of the snapshot is lost: %s",
                   status.message());
    TY_RETURN_IF_ERROR(status);
  }
  return chunk_;
}

absl::Status SnapshotReader::Advance() {
  if (records_) {
    TY_ASSIGN_OR_RETURN(const absl::string_view bytes, records_->ReadSome());
    if (!bytes.empty()) return frames_.Write(bytes);
  } else {
    TY_RETURN_IF_ERROR(WriteBackupStart({snapshot_.info().container()}, budget_, frames_));
  }
  if (next_part_ == snapshot_.parts_size()) {
    has_ended_ = true;
    TY_RETURN_IF_ERROR(WriteBackupEnd(budget_, frames_));
    return frames_.Close();
  }
  TY_ASSIGN_OR_RETURN(file_, backend_.Open({snapshot_.id(), static_cast<uint32_t>(next_part_++)}));
  records_.emplace(*file_);
  return snapshot_.parts_size() > 1 ? WritePartStart(0, budget_, frames_) : absl::OkStatus();
}

}  // namespace tensoryard
