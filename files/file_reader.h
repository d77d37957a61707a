// Buffered, decompressing input.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "files/file_kind.h"
#include "files/input_file.h"
#include "tensor/status.h"
#include "tensor/tensor.h"

namespace tensoryard {

// A name from CompressionName, in any letter case.
absl::StatusOr<Compression> CompressionFromName(absl::string_view name);

// Reads a file through a sliding window of its decompressed bytes. The caller extends the window
// with ExtendTo or Widen, parses it, and drops the parsed bytes with Consume. Extending the window
// blocks on the disk, invalidates earlier views of it, and fails if the file has changed since it
// was opened. Errors name the file and the window's offset. Not thread-safe.
class FileReader {
 public:
  // The limit on one record, line or row.
  static constexpr int64_t kMaxRecordBytes = 256 << 20;
  // If the allocator has a budget, a file may decompress to kMaxInflation times its size, or to
  // kAlwaysInflatableBytes if that is more.
  static constexpr int64_t kMaxInflation = 200;
  static constexpr int64_t kAlwaysInflatableBytes = 1 << 30;

  // Without a `compression`, the file's first bytes decide.
  static absl::StatusOr<std::unique_ptr<FileReader>> Create(
      std::shared_ptr<InputFile> file, std::optional<Compression> compression = {},
      const Allocator& allocator = {});
  ~FileReader();

  const std::string& path() const { return file_->path(); }
  Compression compression() const { return compression_; }
  // How far the file has been read, before decompression.
  int64_t bytes_read() const;

  absl::string_view window() const { return window_; }
  // Extends the window to at least `bytes`. False if the file ends before that.
  absl::StatusOr<bool> ExtendTo(int64_t bytes);
  // About doubles the window, for a record whose end is not yet in it. False at the end of the
  // file.
  absl::StatusOr<bool> Widen();
  void Consume(size_t bytes);

  // The next three are for a reader that has consumed nothing.
  absl::StatusOr<FileIdentity> Identify();
  // Fails unless the file is text, and says what it is instead. Skips a byte-order mark.
  absl::Status StartText();
  // Returns a file with the decompressed bytes that can be read at any offset. For a pipe or a
  // compressed file that is a temporary copy, and the reader is then at its end.
  absl::StatusOr<std::shared_ptr<InputFile>> Unpack();

  // After StartText: consumes a line, and returns it without any CR or LF, valid until the next
  // call. Returns nullopt at the end. Lines end at LF, and also at CR if most of the first ones do.
  absl::StatusOr<std::optional<absl::string_view>> NextLine();

  template <typename... Args>
  absl::Status Fail(absl::StatusCode code, const absl::FormatSpec<Args...>& format,
                    const Args&... args) const {
    return Annotate(Error(code, format, args...), Place());
  }
  absl::Status TooLong() const;

 private:
  struct Source;

  FileReader(std::shared_ptr<InputFile> file, Compression compression, const Allocator& allocator);

  std::string Place() const;
  // Returns the number of bytes written to `out`, which is 0 at the end of the file.
  absl::StatusOr<int64_t> Read(char* out, int64_t room);

  const std::shared_ptr<InputFile> file_;
  const Compression compression_;
  const Allocator allocator_;
  const std::unique_ptr<Source> source_;
  Tensor buffer_;
  absl::string_view window_;
  int64_t offset_ = 0;
  bool lines_end_at_cr_ = false;
};

// Returns a nameless file under TMPDIR that holds all that `read` gives, until that gives "".
absl::StatusOr<std::shared_ptr<InputFile>> CopyToTemporaryFile(
    const std::string& label, const std::function<absl::StatusOr<absl::string_view>()>& read);

}  // namespace tensoryard
