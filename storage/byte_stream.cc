#include "storage/byte_stream.h"

#include "tensor/status.h"

namespace tensoryard::storage {

absl::StatusOr<bool> ByteSource::AtEnd() {
  if (unread_.empty()) {
    TY_ASSIGN_OR_RETURN(unread_, NextChunk());
  }
  return unread_.empty();
}

absl::Status ByteSource::Read(void* destination, size_t count) {
  for (auto* next = static_cast<char*>(destination); count > 0;) {
    TY_ASSIGN_OR_RETURN(const bool at_end, AtEnd());
    if (at_end) return Error(absl::StatusCode::kDataLoss, "it ends %d bytes early", count);
    const size_t copied = unread_.copy(next, count);
    unread_.remove_prefix(copied);
    next += copied;
    count -= copied;
  }
  return absl::OkStatus();
}

absl::StatusOr<absl::string_view> ByteSource::ReadSome() {
  TY_RETURN_IF_ERROR(AtEnd().status());
  return std::exchange(unread_, {});
}

absl::Status ByteSource::Skip() {
  do {
    TY_ASSIGN_OR_RETURN(unread_, NextChunk());
  } while (!unread_.empty());
  return absl::OkStatus();
}

absl::Status ByteSource::CopyTo(ByteSink& sink) {
  do {
    TY_RETURN_IF_ERROR(sink.Write(unread_));
    TY_ASSIGN_OR_RETURN(unread_, NextChunk());
  } while (!unread_.empty());
  return absl::OkStatus();
}

absl::Status ByteSink::Write(absl::string_view bytes) {
  while (!bytes.empty()) {
    if (buffer_.size() == kChunkBytes) {
      TY_RETURN_IF_ERROR(WriteChunk(buffer_, /*last=*/false));
      buffer_.clear();
    }
    const absl::string_view part = bytes.substr(0, kChunkBytes - buffer_.size());
    buffer_.append(part.data(), part.size());
    bytes.remove_prefix(part.size());
  }
  return absl::OkStatus();
}

}  // namespace tensoryard::storage
