// Opens input files and writes output files atomically, for the library and the command line.
#pragma once

#include <cstdio>
#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"

namespace tensoryard::client {

using File = std::unique_ptr<FILE, int (*)(FILE*)>;

// "-" is standard input.
absl::StatusOr<File> OpenForReading(const std::string& path);

// Writes a file atomically: the bytes go to a temporary file beside `path`, which Commit syncs and
// renames to `path`. Use each object from one thread at a time.
class OutputFile {
 public:
  // With `is_private`, only the file's owner may read it. Otherwise it gets the mode of the file
  // that it replaces, if any.
  static absl::StatusOr<std::unique_ptr<OutputFile>> Create(const std::string& path,
                                                            bool is_private = false);
  // Removes what was written, unless it was committed.
  ~OutputFile();

  // Removes every temporary file. For a process that is about to exit without running destructors.
  static void RemoveAllUncommitted();

  absl::Status Append(absl::string_view bytes);
  // Appends all that `other` holds.
  absl::Status Append(OutputFile& other);
  // Overwrites the first bytes, to fill in a header. Nothing may be appended afterwards.
  absl::Status OverwriteStart(absl::string_view bytes);
  absl::Status Commit();

 private:
  OutputFile(std::string path, std::string temporary, File file)
      : path_(std::move(path)), temporary_(std::move(temporary)), file_(std::move(file)) {}

  absl::Status Check(bool ok) const;

  const std::string path_;
  const std::string temporary_;
  File file_;
};

}  // namespace tensoryard::client
