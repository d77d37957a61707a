// A file that users give us to read.
#pragma once

#include <sys/stat.h>

#include <cstdint>
#include <cstdio>
#include <memory>
#include <string>

#include "absl/status/statusor.h"

namespace tensoryard {

// An open file or pipe. Errors do not name it. Use it from one thread at a time.
class InputFile {
 public:
  using Stream = std::unique_ptr<FILE, int (*)(FILE*)>;

  // "-" is standard input.
  static absl::StatusOr<std::shared_ptr<InputFile>> Open(const std::string& path);
  // `path` is only a label. `share` is kept for as long as the file is open.
  InputFile(Stream stream, std::string path, std::shared_ptr<void> share = nullptr);

  const std::string& path() const { return path_; }
  int descriptor() const { return fileno(stream_.get()); }
  bool is_pipe() const { return !S_ISREG(facts_.st_mode); }
  int64_t size() const { return facts_.st_size; }

  // Reads `count` bytes, or fewer at the end of the file, and returns how many. Fails if the file
  // has changed since it was opened. A pipe must be read in order, except for its first bytes.
  absl::StatusOr<int64_t> ReadAt(int64_t offset, int64_t count, void* out);
  // Like ReadAt, but a short read is DATA_LOSS.
  absl::Status ReadAllAt(int64_t offset, int64_t count, void* out);

  // The file's inode, size and modification time when it was opened.
  std::string Version() const;
  // A hash of the file's size and contents. For a file over 64 MiB, the modification time and the
  // first MiB stand in for the contents.
  absl::StatusOr<uint64_t> Fingerprint();
  // A hash of the size, of the end, where Parquet and Arrow describe all their data, and of evenly
  // spread samples. It reads at most 128 KiB.
  absl::StatusOr<uint64_t> SampledFingerprint();

 private:
  absl::Status Hash(int64_t offset, int64_t count, uint64_t& hash);

  const Stream stream_;
  const std::string path_;
  const std::shared_ptr<void> share_;
  struct stat facts_ = {};
  std::string pipe_start_;
};

}  // namespace tensoryard
