// Buffered, decompressing input for the stages that read files.
#pragma once

#include <sys/stat.h>

#include <cstdint>
#include <memory>
#include <string>

#include "kernels/dataset/dataset_root.h"
#include "tensor/status.h"
#include "tensor/tensor.h"

struct z_stream_s;

namespace tensoryard {

enum class Compression { kNone, kGzip, kZlib };

// "", "GZIP" or "ZLIB", in any letter case.
absl::StatusOr<Compression> CompressionFromName(absl::string_view name);

// Reads a file through a sliding window of its decompressed bytes. The caller extends the window
// with ExtendTo or Widen, parses it, and drops the parsed bytes with Consume. Extending the window
// blocks on the disk, invalidates earlier views of it, and fails if the file has changed since it
// was opened. Errors name the file and the window's offset. Not thread-safe.
class FileReader {
 public:
  // The limit on one record, line or row.
  static constexpr int64_t kMaxRecordBytes = 256 << 20;
  // A file may decompress to kMaxInflation times its size, or to kAlwaysInflatableBytes if that is
  // more.
  static constexpr int64_t kMaxInflation = 200;
  static constexpr int64_t kAlwaysInflatableBytes = 1 << 30;

  static absl::StatusOr<std::unique_ptr<FileReader>> Create(DatasetRoot::File file,
                                                            Compression compression,
                                                            const Allocator& allocator);
  ~FileReader();

  const std::string& path() const { return file_.path; }
  // The file's inode, size and modification time when it was opened.
  std::string Version() const;
  // A hash of the file's size and contents. For a file over 64 MiB, the modification time and the
  // first MiB stand in for the contents.
  absl::StatusOr<uint64_t> Fingerprint() const;

  absl::string_view window() const { return window_; }
  // Extends the window to at least `bytes`. False if the file ends before that.
  absl::StatusOr<bool> ExtendTo(int64_t bytes);
  // About doubles the window, for a record whose end is not yet in it. False at the end of the
  // file.
  absl::StatusOr<bool> Widen();
  void Consume(size_t bytes);

  template <typename... Args>
  absl::Status Fail(absl::StatusCode code, const absl::FormatSpec<Args...>& format,
                    const Args&... args) const {
    return Annotate(Error(code, format, args...), Place());
  }
  absl::Status TooLong() const;
  // A hint for an error message if the file looks compressed but was opened as plain; otherwise "".
  std::string CompressionHint() const;

 private:
  FileReader(DatasetRoot::File file, Compression compression, const Allocator& allocator);

  std::string Place() const;
  // Both return the number of bytes written to `out`, which is 0 at the end of the file.
  absl::StatusOr<size_t> ReadRaw(char* out, size_t room);
  absl::StatusOr<size_t> Inflate(char* out, size_t room);

  const DatasetRoot::File file_;
  const Compression compression_;
  const Allocator allocator_;
  struct stat facts_ = {};
  Tensor buffer_;
  absl::string_view window_;
  int64_t offset_ = 0;

  std::unique_ptr<z_stream_s> inflater_;
  Tensor packed_;
  bool is_within_member_ = false;
  int64_t inflated_bytes_ = 0;
};

}  // namespace tensoryard
