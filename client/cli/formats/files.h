// Reading lines, and writing a file all or nothing.
#pragma once

#include <cstdint>
#include <cstdio>
#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"

namespace tensoryard::cli {

using File = std::unique_ptr<FILE, int (*)(FILE*)>;

// "-" is standard input.
absl::StatusOr<File> OpenForReading(const std::string& path);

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

// Writes beside `path`, and takes that name on Commit.
class OutputFile {
 public:
  static absl::StatusOr<std::unique_ptr<OutputFile>> Create(const std::string& path);
  // Removes what was written, unless it was committed.
  ~OutputFile();

  absl::Status Append(absl::string_view bytes);
  // Appends all that `other` holds.
  absl::Status Append(OutputFile& other);
  // For a header whose room was reserved. Nothing may be appended afterwards.
  absl::Status OverwriteStart(absl::string_view bytes);
  absl::Status Commit();

 private:
  OutputFile(std::string path, std::string temporary, File file)
      : path_(std::move(path)), temporary_(std::move(temporary)), file_(std::move(file)) {}

  absl::Status Check(bool ok) const;

  const std::string path_;
  std::string temporary_;
  File file_;
};

}  // namespace tensoryard::cli
