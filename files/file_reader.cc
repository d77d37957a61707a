#include "files/file_reader.h"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstring>
#include <filesystem>

#include "absl/strings/match.h"
#include "arrow/io/compressed.h"
#include "arrow/util/compression.h"
#include "base/text.h"
#include "files/arrow_io.h"

namespace tensoryard {
namespace {

constexpr int64_t kChunkBytes = 128 << 10;

arrow::Compression::type CodecOf(Compression compression) {
  if (compression == Compression::kZstd) return arrow::Compression::ZSTD;
  if (compression == Compression::kBzip2) return arrow::Compression::BZ2;
  if (compression == Compression::kLz4) return arrow::Compression::LZ4_FRAME;
  return arrow::Compression::GZIP;  // It reads ZLIB too.
}

// The memory that a decompressor takes outside our pool. For zstd it is the window that the first
// frame declares (RFC 8878, 3.1.1.1), up to the most that the library accepts.
int64_t DecompressorBytes(Compression compression, const std::array<uint8_t, 16>& start) {
  if (compression == Compression::kBzip2 || compression == Compression::kLz4) return 8 << 20;
  if (compression != Compression::kZstd) return 64 << 10;
  uint32_t content_bytes = 1 << 17;
  if (start[4] >> 6 >= 2) std::memcpy(&content_bytes, &start[5], sizeof(content_bytes));
  const bool is_one_segment = (start[4] & 0x20) != 0;
  const int64_t window =
      is_one_segment ? content_bytes : (int64_t{128} << (start[5] >> 3)) * (8 + (start[5] & 7));
  return std::min<int64_t>(window, 128 << 20) + (512 << 10);
}

}  // namespace

struct FileReader::Source {
  Source(const std::shared_ptr<InputFile>& file, const Allocator& allocator)
      : io(file, allocator), stream(io.file()) {}

  ArrowIo io;
  Reservation memory;
  std::unique_ptr<arrow::util::Codec> codec;
  std::shared_ptr<arrow::io::InputStream> stream;
};

absl::StatusOr<Compression> CompressionFromName(absl::string_view name) {
  using enum Compression;
  for (const Compression compression : {kNone, kGzip, kZlib, kZstd, kBzip2, kLz4}) {
    if (absl::EqualsIgnoreCase(name, CompressionName(compression))) return compression;
  }
  return Invalid("the compression must be GZIP, ZLIB, ZSTD, BZIP2, LZ4 or none, got %s",
                 Quote(name));
}

FileReader::FileReader(std::shared_ptr<InputFile> file, Compression compression,
                       const Allocator& allocator)
    : file_(std::move(file)),
      compression_(compression),
      allocator_(allocator),
      source_(std::make_unique<Source>(file_, allocator)) {}

FileReader::~FileReader() = default;

absl::StatusOr<std::unique_ptr<FileReader>> FileReader::Create(
    std::shared_ptr<InputFile> file, std::optional<Compression> compression,
    const Allocator& allocator) {
  std::array<uint8_t, 16> start = {};
  TY_ASSIGN_OR_RETURN(const size_t count, file->ReadAt(0, start.size(), start.data()));
  if (!compression) {
    const absl::string_view text(reinterpret_cast<const char*>(start.data()), count);
    // A safetensors file starts with a length, which may be any two bytes.
    compression = tensoryard::Identify(text).kind == FileKind::kSafetensors ? Compression::kNone
                                                                            : CompressionOf(text);
  }
  std::unique_ptr<FileReader> reader(new FileReader(std::move(file), *compression, allocator));
  if (compression == Compression::kNone) return reader;
  Source& source = *reader->source_;
  TY_ASSIGN_OR_RETURN(source.memory, allocator.Reserve(DecompressorBytes(*compression, start)));
  TY_ASSIGN_OR_RETURN(source.codec, source.io.Call([&] {
    return arrow::util::Codec::Create(CodecOf(*compression));
  }));
  TY_ASSIGN_OR_RETURN(source.stream, source.io.Call([&] {
    return arrow::io::CompressedInputStream::Make(source.codec.get(), source.stream,
                                                  source.io.pool());
  }));
  return reader;
}

int64_t FileReader::bytes_read() const { return source_->io.bytes_read(); }

std::string FileReader::Place() const {
  return absl::StrFormat("file %s, %soffset %d", Quote(path()),
                         compression_ != Compression::kNone ? "decompressed " : "", offset_);
}

absl::Status FileReader::TooLong() const {
  return Fail(absl::StatusCode::kResourceExhausted, "a record may have at most %s",
              FormatBytes(kMaxRecordBytes));
}

void FileReader::Consume(size_t bytes) {
  window_.remove_prefix(bytes);
  offset_ += static_cast<int64_t>(bytes);
}

absl::StatusOr<bool> FileReader::Widen() {
  const int64_t before = std::ssize(window_);
  if (before > kMaxRecordBytes) return TooLong();
  // Doubling keeps the searches for one record's end linear.
  TY_RETURN_IF_ERROR(ExtendTo(std::min(2 * before, kMaxRecordBytes) + 1).status());
  return std::ssize(window_) > before;
}

absl::StatusOr<bool> FileReader::ExtendTo(int64_t bytes) {
  if (std::ssize(window_) >= bytes) return true;
  const Tensor old = buffer_;  // Keeps the window's bytes alive until they have been moved.
  if (buffer_.size() < bytes) {
    TY_ASSIGN_OR_RETURN(buffer_,
                        Tensor::Allocate(DType::kUint8, {bytes + kChunkBytes}, allocator_));
  }
  char* const start = reinterpret_cast<char*>(buffer_.mutable_data());
  if (!window_.empty()) std::memmove(start, window_.data(), window_.size());
  window_ = {start, window_.size()};
  while (std::ssize(window_) < bytes) {
    TY_ASSIGN_OR_RETURN(const int64_t count,
                        Read(start + window_.size(), buffer_.size() - std::ssize(window_)));
    if (count == 0) return false;
    window_ = {start, window_.size() + count};
  }
  return true;
}

absl::StatusOr<int64_t> FileReader::Read(char* out, int64_t room) {
  const auto count = source_->io.Call([&] { return source_->stream->Read(room, out); });
  if (absl::IsDataLoss(count.status()) && compression_ != Compression::kNone) {
    return Fail(absl::StatusCode::kDataLoss,
                "the %s data are cut short, corrupt or in another format: %s",
                CompressionName(compression_), count.status().message());
  }
  if (!count.ok()) return Annotate(count.status(), Place());
  const int64_t limit =
      std::max(kAlwaysInflatableBytes, SaturatingProduct(file_->size(), kMaxInflation));
  if (allocator_.budget == nullptr || offset_ + std::ssize(window_) + *count <= limit) return count;
  return Fail(absl::StatusCode::kResourceExhausted, "a file of %s may decompress to at most %s",
              FormatBytes(file_->size()), FormatBytes(limit));
}

absl::StatusOr<FileIdentity> FileReader::Identify() {
  TY_RETURN_IF_ERROR(ExtendTo(kIdentifyingBytes).status());
  return tensoryard::Identify(window_.substr(0, kIdentifyingBytes));
}

absl::Status FileReader::StartText() {
  TY_ASSIGN_OR_RETURN(const FileIdentity identity, Identify());
  if (identity.kind != FileKind::kText && identity.kind != FileKind::kJsonLines)
    return Invalid("file %s is not text: it is %s", Quote(path()), identity.description);
  if (absl::StartsWith(window_, "\xef\xbb\xbf")) Consume(3);
  const absl::string_view start = window_.substr(0, kIdentifyingBytes - 3);
  int64_t lone_crs = 0;
  for (size_t at = start.find('\r'); at != start.npos; at = start.find('\r', at + 1)) {
    const size_t next = start.find_first_not_of('\r', at);
    lone_crs += next == start.npos || start[next] != '\n' ? 1 : 0;
    at = std::min(next, start.size()) - 1;
  }
  lines_end_at_cr_ = lone_crs > std::ranges::count(start, '\n');
  return absl::OkStatus();
}

absl::StatusOr<std::optional<absl::string_view>> FileReader::NextLine() {
  size_t end = 0;
  for (bool has_more = true;;) {
    end = lines_end_at_cr_ ? window_.find_first_of("\r\n") : window_.find('\n');
    // The byte after a CR tells it from a CRLF.
    if (!has_more || (end != window_.npos && end + 1 < window_.size())) break;
    TY_ASSIGN_OR_RETURN(has_more, Widen());
  }
  const absl::string_view line = window_.substr(0, end);
  const size_t ending = window_.substr(line.size(), 2) == "\r\n" ? 2 : 1;
  Consume(std::min(line.size() + ending, window_.size()));
  // The window has passed these bytes, so they can be changed in place.
  char* const first = const_cast<char*>(line.data());
  const size_t length = std::remove(first, first + line.size(), '\r') - first;
  if (length == 0 && end == window_.npos) return std::nullopt;
  return line.substr(0, length);
}

absl::StatusOr<std::shared_ptr<InputFile>> FileReader::Unpack() {
  if (compression_ == Compression::kNone && !file_->is_pipe()) return file_;
  return CopyToTemporaryFile(path(), [this]() -> absl::StatusOr<absl::string_view> {
    TY_RETURN_IF_ERROR(ExtendTo(1).status());
    const absl::string_view bytes = window_;
    Consume(bytes.size());
    return bytes;
  });
}

absl::StatusOr<std::shared_ptr<InputFile>> CopyToTemporaryFile(
    const std::string& label, const std::function<absl::StatusOr<absl::string_view>()>& read) {
  const auto failure = [] { return absl::ErrnoToStatus(errno, "cannot unpack it under TMPDIR"); };
  std::error_code unset;
  std::string path = std::filesystem::temp_directory_path(unset) / "tensoryard-XXXXXX";
  InputFile::Stream copy(fdopen(mkstemp(path.data()), "w+b"), std::fclose);
  if (copy == nullptr) return failure();
  unlink(path.c_str());
  while (true) {
    TY_ASSIGN_OR_RETURN(const absl::string_view bytes, read());
    if (bytes.empty()) break;
    if (std::fwrite(bytes.data(), 1, bytes.size(), copy.get()) != bytes.size()) return failure();
  }
  if (std::fflush(copy.get()) != 0) return failure();
  return std::make_shared<InputFile>(std::move(copy), label);
}

}  // namespace tensoryard
