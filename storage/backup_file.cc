#include "storage/backup_file.h"

#include "absl/strings/str_cat.h"
#include "tensor/status.h"
#include "xxhash.h"

namespace tensoryard::storage {
namespace {

constexpr absl::string_view kMagic = "tensoryard backup\n";
// A frame starts with its length, in which this bit marks the last frame.
constexpr uint32_t kLastFrame = 1U << 31;
constexpr uint32_t kMaxFrameBytes = 16 << 20;

template <typename Number>
absl::string_view BytesOf(const Number& number) {
  return {reinterpret_cast<const char*>(&number), sizeof(number)};
}

// Each checksum seeds the next, so it covers the whole file so far.
uint64_t Chain(uint64_t checksum, absl::string_view bytes) {
  return XXH3_64bits_withSeed(bytes.data(), bytes.size(), checksum);
}

}  // namespace

absl::Status BackupWriter::WriteChunk(absl::string_view chunk, bool last) {
  const std::string header =
      file_bytes_ == 0 ? absl::StrCat(kMagic, BytesOf(kBackupFormatVersion)) : "";
  if (file_bytes_ == 0) checksum_ = Chain(0, header);
  const uint32_t length = chunk.size() | (last ? kLastFrame : 0);
  checksum_ = Chain(Chain(checksum_, BytesOf(length)), chunk);
  std::string bytes = absl::StrCat(header, BytesOf(length), chunk, BytesOf(checksum_));
  file_bytes_ += bytes.size();
  return emit_(std::move(bytes));
}

absl::Status BackupReader::ReadFile(void* destination, size_t count) {
  absl::Status status = file_.Read(destination, count);
  if (status.ok()) file_bytes_ += count;
  if (!absl::IsDataLoss(status)) return status;
  return Error(absl::StatusCode::kDataLoss,
               "the backup is cut short: it ends within the part that starts at byte %d",
               file_bytes_);
}

absl::Status BackupReader::ReadHeader() {
  TY_ASSIGN_OR_RETURN(const bool is_empty, file_.AtEnd());
  if (is_empty) return absl::DataLossError("the backup is cut short: the file is empty");
  for (const char expected : kMagic) {
    char found = 0;
    TY_RETURN_IF_ERROR(ReadFile(&found, 1));
    if (found != expected) {
      return Invalid(
          "expected a file from `tensoryard backup`, which starts with the line \"tensoryard "
          "backup\"; unpack it first if it is compressed");
    }
  }
  uint32_t version = 0;
  TY_RETURN_IF_ERROR(ReadFile(&version, sizeof(version)));
  if (version > kBackupFormatVersion) {
    return Error(absl::StatusCode::kFailedPrecondition,
                 "the backup is in format %d, which is newer than format %d, the newest that this "
                 "daemon reads; restore it on a newer tensoryard-server",
                 version, kBackupFormatVersion);
  }
  checksum_ = Chain(0, absl::StrCat(kMagic, BytesOf(version)));
  return absl::OkStatus();
}

absl::StatusOr<absl::string_view> BackupReader::NextChunk() {
  if (ended_) return "";
  if (file_bytes_ == 0) TY_RETURN_IF_ERROR(ReadHeader());
  const int64_t start = file_bytes_;
  const auto altered = [&](absl::string_view how) {
    return Error(absl::StatusCode::kDataLoss, "the backup is altered: the frame at byte %d %s",
                 start, how);
  };
  uint32_t length = 0;
  TY_RETURN_IF_ERROR(ReadFile(&length, sizeof(length)));
  if (length == 0 || (length & ~kLastFrame) > kMaxFrameBytes) return altered("has a bad length");
  frame_.resize(length & ~kLastFrame);
  uint64_t stated = 0;
  TY_RETURN_IF_ERROR(ReadFile(frame_.data(), frame_.size()));
  TY_RETURN_IF_ERROR(ReadFile(&stated, sizeof(stated)));
  checksum_ = Chain(Chain(checksum_, BytesOf(length)), frame_);
  if (stated != checksum_) return altered("fails its checksum");
  ended_ = (length & kLastFrame) != 0;
  if (ended_) {
    TY_ASSIGN_OR_RETURN(const bool at_end, file_.AtEnd());
    if (!at_end) return altered("is the last, but more bytes follow");
  }
  return frame_;
}

}  // namespace tensoryard::storage
