// The frames of a backup file, which show whether any byte of it was changed, moved or cut off.
// docs/formats.md describes them.
#pragma once

#include <cstdint>
#include <functional>
#include <string>

#include "storage/byte_stream.h"

namespace tensoryard::storage {

inline constexpr uint32_t kBackupFormatVersion = 3;

// Wraps the bytes written to it in the checksummed frames of a backup file. Close ends the file.
class BackupWriter final : public ByteSink {
 public:
  // `emit` gets the bytes of the file, in order.
  explicit BackupWriter(std::function<absl::Status(std::string)> emit) : emit_(std::move(emit)) {}

  int64_t file_bytes() const { return file_bytes_; }

 private:
  absl::Status WriteChunk(absl::string_view chunk, bool last) override;

  const std::function<absl::Status(std::string)> emit_;
  uint64_t checksum_ = 0;
  int64_t file_bytes_ = 0;
};

// Unwraps a backup file, and returns only bytes that have passed their checksum. DATA_LOSS for a
// truncated or altered file, INVALID_ARGUMENT for another kind of file, and FAILED_PRECONDITION for
// a newer format.
class BackupReader final : public ByteSource {
 public:
  explicit BackupReader(ByteSource& file) : file_(file) {}

  int64_t file_bytes() const { return file_bytes_; }

 private:
  absl::StatusOr<absl::string_view> NextChunk() override;
  absl::Status ReadHeader();
  absl::Status ReadFile(void* destination, size_t count);

  ByteSource& file_;
  std::string frame_;
  uint64_t checksum_ = 0;
  int64_t file_bytes_ = 0;
  bool ended_ = false;
};

}  // namespace tensoryard::storage
