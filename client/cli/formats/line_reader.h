// Reads a text file line by line.
#pragma once

#include <cstdint>
#include <cstdio>
#include <string>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "client/cpp/internal/files.h"

namespace tensoryard::cli {

using client::File;
using client::OpenForReading;

// Splits a file into lines at LF, CRLF or CR, and skips a UTF-8 byte-order mark. It refuses files
// that are often mistaken for text (UTF-16, gzip, NumPy, zip) with an error that names the format.
class LineReader {
 public:
  static constexpr size_t kMaxLineBytes = 64 << 20;

  struct Line {
    absl::string_view text;
    absl::string_view ending;
  };

  explicit LineReader(File file) : file_(std::move(file)) {}

  // Reads the next line, or returns false at the end. `line` is valid until the next call.
  absl::StatusOr<bool> Next(Line& line);
  // The number of the last line returned, counting from 1.
  int64_t line_number() const { return line_number_; }
  int64_t bytes_read() const { return dropped_ + static_cast<int64_t>(position_); }

  // Goes back to the start of the file, which works on pipes too because all that was read stays in
  // memory. If `keep` is false, the reader from now on discards lines once they are read, so do not
  // call Rewind again.
  void Rewind(bool keep);

 private:
  absl::Status Fill();

  File file_;
  std::string buffer_;
  size_t position_ = 0;
  int64_t dropped_ = 0;
  int64_t line_number_ = 0;
  bool keep_ = true;
  bool at_end_ = false;
};

}  // namespace tensoryard::cli
