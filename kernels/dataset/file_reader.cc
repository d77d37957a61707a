#include "kernels/dataset/file_reader.h"

#include <unistd.h>
#include <zlib.h>

#include <algorithm>
#include <cerrno>
#include <cstring>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "base/text.h"
#include "xxhash.h"

namespace tensoryard {
namespace {

constexpr int64_t kChunkBytes = 128 << 10;
constexpr int64_t kMaxHashedFileBytes = 64 << 20;

std::string VersionOf(const struct stat& facts) {
  return absl::StrCat(facts.st_ino, " ", facts.st_size, " ", facts.st_mtim.tv_sec, " ",
                      facts.st_mtim.tv_nsec);
}

}  // namespace

absl::StatusOr<Compression> CompressionFromName(absl::string_view name) {
  if (name.empty()) return Compression::kNone;
  if (absl::EqualsIgnoreCase(name, "GZIP")) return Compression::kGzip;
  if (absl::EqualsIgnoreCase(name, "ZLIB")) return Compression::kZlib;
  return Invalid("the compression must be GZIP, ZLIB or none, got %s", Quote(name));
}

FileReader::FileReader(DatasetRoot::File file, Compression compression, const Allocator& allocator)
    : file_(std::move(file)), compression_(compression), allocator_(allocator) {
  fstat(fileno(file_.stream.get()), &facts_);
}

absl::StatusOr<std::unique_ptr<FileReader>> FileReader::Create(DatasetRoot::File file,
                                                               Compression compression,
                                                               const Allocator& allocator) {
  std::unique_ptr<FileReader> reader(new FileReader(std::move(file), compression, allocator));
  if (compression == Compression::kNone) return reader;
  TY_ASSIGN_OR_RETURN(reader->packed_, Tensor::Allocate(DType::kUint8, {kChunkBytes}, allocator));
  reader->inflater_ = std::make_unique<z_stream>();
  if (inflateInit2(reader->inflater_.get(),
                   MAX_WBITS + (compression == Compression::kGzip ? 16 : 0)) != Z_OK) {
    return absl::ResourceExhaustedError("there is no memory to decompress with");
  }
  return reader;
}

FileReader::~FileReader() {
  if (inflater_ != nullptr) inflateEnd(inflater_.get());
}

std::string FileReader::Version() const { return VersionOf(facts_); }

absl::StatusOr<uint64_t> FileReader::Fingerprint() const {
  const bool is_large = facts_.st_size > kMaxHashedFileBytes;
  uint64_t hash =
      facts_.st_size ^
      (is_large ? uint64_t(facts_.st_mtim.tv_sec) * 1'000'000'000 + facts_.st_mtim.tv_nsec : 0);
  std::string chunk(std::min<int64_t>(kChunkBytes, facts_.st_size), 0);
  for (int64_t at = 0; at < (is_large ? 1 << 20 : facts_.st_size); at += kChunkBytes) {
    const ssize_t count = pread(fileno(file_.stream.get()), chunk.data(), chunk.size(), at);
    if (count < 0) return Fail(absl::StatusCode::kDataLoss, "%s", std::strerror(errno));
    hash = XXH3_64bits_withSeed(chunk.data(), count, hash);
  }
  return hash;
}

std::string FileReader::Place() const {
  return absl::StrFormat("file %s, %soffset %d", Quote(file_.path),
                         inflater_ != nullptr ? "decompressed " : "", offset_);
}

absl::Status FileReader::TooLong() const {
  return Fail(absl::StatusCode::kResourceExhausted, "a record may have at most %s",
              FormatBytes(kMaxRecordBytes));
}

std::string FileReader::CompressionHint() const {
  if (compression_ != Compression::kNone || offset_ != 0) return "";
  if (absl::StartsWith(window_, "\x1f\x8b")) return "; the file looks compressed with GZIP";
  return absl::StartsWith(window_, "\x78\x9c") ? "; the file looks compressed with ZLIB" : "";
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
    char* const end = start + window_.size();
    const size_t room = buffer_.size() - window_.size();
    TY_ASSIGN_OR_RETURN(const size_t count,
                        inflater_ != nullptr ? Inflate(end, room) : ReadRaw(end, room));
    if (count == 0) return false;
    window_ = {start, window_.size() + count};
  }
  return true;
}

absl::StatusOr<size_t> FileReader::ReadRaw(char* out, size_t room) {
  const int descriptor = fileno(file_.stream.get());
  const ssize_t count = read(descriptor, out, room);
  if (count < 0) return Fail(absl::StatusCode::kDataLoss, "%s", std::strerror(errno));
  struct stat now = {};
  if (fstat(descriptor, &now) == 0 && VersionOf(now) == Version()) return count;
  return Fail(absl::StatusCode::kFailedPrecondition, "it changed while it was being read");
}

absl::StatusOr<size_t> FileReader::Inflate(char* out, size_t room) {
  z_stream& stream = *inflater_;
  stream.next_out = reinterpret_cast<Bytef*>(out);
  stream.avail_out = room;
  while (stream.avail_out == room) {
    bool is_at_end = false;
    if (stream.avail_in == 0) {
      stream.next_in = packed_.mutable_values<uint8_t>().data();
      TY_ASSIGN_OR_RETURN(stream.avail_in,
                          ReadRaw(reinterpret_cast<char*>(stream.next_in), kChunkBytes));
      is_at_end = stream.avail_in == 0;
    }
    if (is_at_end && !is_within_member_) return 0;
    const int outcome = inflate(&stream, Z_NO_FLUSH);
    is_within_member_ = outcome != Z_STREAM_END;
    if (outcome == Z_STREAM_END) {
      inflateReset(&stream);
    } else if (outcome != Z_OK && stream.avail_out == room) {
      return Fail(absl::StatusCode::kDataLoss, "the %s data %s",
                  compression_ == Compression::kGzip ? "GZIP" : "ZLIB",
                  stream.msg != nullptr
                      ? absl::StrCat("are corrupt or in another format: ", stream.msg)
                      : "are cut short");
    }
  }
  inflated_bytes_ += static_cast<int64_t>(room - stream.avail_out);
  const int64_t limit =
      std::max(kAlwaysInflatableBytes, SaturatingProduct(facts_.st_size, kMaxInflation));
  if (inflated_bytes_ <= limit) return room - stream.avail_out;
  return Fail(absl::StatusCode::kResourceExhausted, "a file of %s may decompress to at most %s",
              FormatBytes(facts_.st_size), FormatBytes(limit));
}

}  // namespace tensoryard
