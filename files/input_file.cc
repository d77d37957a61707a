#include "files/input_file.h"

#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <utility>

#include "absl/strings/str_cat.h"
#include "tensor/status.h"
#include "xxhash.h"

namespace tensoryard {
namespace {

std::string VersionOf(const struct stat& facts) {
  return absl::StrCat(facts.st_ino, " ", facts.st_size, " ", facts.st_mtim.tv_sec, " ",
                      facts.st_mtim.tv_nsec);
}

absl::Status Unreadable() {
  return Error(absl::StatusCode::kDataLoss, "cannot read it: %s", std::strerror(errno));
}

}  // namespace

absl::StatusOr<std::shared_ptr<InputFile>> InputFile::Open(const std::string& path) {
  Stream stream(path == "-" ? fdopen(dup(STDIN_FILENO), "rb") : std::fopen(path.c_str(), "rb"),
                std::fclose);
  if (stream == nullptr) return absl::ErrnoToStatus(errno, "cannot open it");
  return std::make_shared<InputFile>(std::move(stream), path);
}

InputFile::InputFile(Stream stream, std::string path, std::shared_ptr<void> share)
    : stream_(std::move(stream)), path_(std::move(path)), share_(std::move(share)) {
  fstat(fileno(stream_.get()), &facts_);
  if (!is_pipe()) return;
  pipe_start_.resize(64);
  pipe_start_.resize(std::fread(pipe_start_.data(), 1, pipe_start_.size(), stream_.get()));
}

absl::StatusOr<int64_t> InputFile::ReadAt(int64_t offset, int64_t count, void* out) {
  char* const bytes = static_cast<char*>(out);
  int64_t done = 0;
  if (is_pipe()) {
    if (offset < std::ssize(pipe_start_)) done = int64_t(pipe_start_.copy(bytes, count, offset));
    done += static_cast<int64_t>(std::fread(bytes + done, 1, count - done, stream_.get()));
    if (std::ferror(stream_.get()) != 0) return Unreadable();
    return done;
  }
  const int descriptor = fileno(stream_.get());
  for (ssize_t got = 1; got > 0 && done < count; done += got) {
    got = pread(descriptor, bytes + done, count - done, offset + done);
    if (got < 0) return Unreadable();
  }
  struct stat now = {};
  if (fstat(descriptor, &now) == 0 && VersionOf(now) == Version()) return done;
  return absl::FailedPreconditionError("it changed while it was being read");
}

absl::Status InputFile::ReadAllAt(int64_t offset, int64_t count, void* out) {
  TY_ASSIGN_OR_RETURN(const int64_t done, ReadAt(offset, count, out));
  if (done == count) return absl::OkStatus();
  return Error(absl::StatusCode::kDataLoss, "it is cut short: %d bytes are missing at offset %d",
               count - done, offset + done);
}

std::string InputFile::Version() const { return VersionOf(facts_); }

absl::Status InputFile::Hash(int64_t offset, int64_t count, uint64_t& hash) {
  std::string bytes(std::min(count, size()), 0);
  TY_ASSIGN_OR_RETURN(const int64_t done, ReadAt(offset, std::ssize(bytes), bytes.data()));
  hash = XXH3_64bits_withSeed(bytes.data(), done, hash);
  return absl::OkStatus();
}

absl::StatusOr<uint64_t> InputFile::Fingerprint() {
  constexpr int64_t kHashedAtOnce = 128 << 10;
  const bool is_large = size() > 64 << 20;
  uint64_t hash =
      size() ^
      (is_large ? uint64_t(facts_.st_mtim.tv_sec) * 1'000'000'000 + facts_.st_mtim.tv_nsec : 0);
  for (int64_t at = 0; at < (is_large ? 1 << 20 : size()); at += kHashedAtOnce)
    TY_RETURN_IF_ERROR(Hash(at, kHashedAtOnce, hash));
  return hash;
}

absl::StatusOr<uint64_t> InputFile::SampledFingerprint() {
  constexpr int64_t kEndBytes = 64 << 10;
  constexpr int64_t kSampleBytes = 2 << 10;
  const int64_t end = std::max<int64_t>(0, size() - kEndBytes);
  uint64_t hash = size();
  for (int64_t at = 0; at < end; at += std::max(kSampleBytes, end / 32 + 1))
    TY_RETURN_IF_ERROR(Hash(at, kSampleBytes, hash));
  TY_RETURN_IF_ERROR(Hash(end, kEndBytes, hash));
  return hash;
}

}  // namespace tensoryard
