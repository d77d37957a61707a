// Reading lines.
#pragma once

#include <cstdint>
#include <cstdio>
#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "client/cpp/internal/files.h"

namespace tensoryard::cli {

using client::File;
using client::OpenForReading;
using client::OutputFile;

// Splits a file at LF, CRLF or CR, after any byte-order mark. Refuses, by name, files that
// are commonly taken for text.
class LineReader {
 public:
  static constexpr size_t kMaxLineBytes = 64 << 20;

  struct Line {
    absl::string_view text;
    absl::string_view ending;
  };

  explicit LineReader(File file) : file_(std::move(file)) {}

  // False at the end. `line` is valid until the next call.
  absl::StatusOr<bool> Next(Line& line);
  // Of the last line returned, from 1.
  int64_t line_number() const { return line_number_; }
  int64_t bytes_read() const { return dropped_ + static_cast<int64_t>(position_); }

  // Goes back to the start, which stays in memory until a call with `keep` false.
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
