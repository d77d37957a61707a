#pragma once

#include <cstdint>
#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "storage/file.h"

namespace tensoryard::storage {

// The folder that a daemon stores its state in, locked against other processes until this is
// destroyed. Thread-safe. docs/formats.md describes its files.
class DataFolder {
 public:
  static constexpr int kFormatVersion = 2;

  struct Space {
    int64_t capacity = 0;  // Of the file system.
    int64_t free = 0;
  };

  // With `create`, sets up a folder that is missing or was never used. UNAVAILABLE if another
  // process has it, FAILED_PRECONDITION for a newer format, and DATA_LOSS if a part is missing.
  static absl::StatusOr<std::unique_ptr<DataFolder>> Open(const std::string& path, bool create);

  // Absolute.
  const std::string& path() const { return path_; }
  std::string database_path() const { return path_ + "/rocksdb"; }
  std::string mark_path() const { return path_ + "/MARK"; }

  // Marks a folder of an earlier format as one of today's, which reads all earlier files as they
  // are.
  absl::Status Upgrade() const;

  absl::StatusOr<Space> space() const;
  int64_t UsedBytes() const;

  // The DATA_LOSS status for `cause`, with the ways out.
  absl::Status Damaged(absl::string_view cause) const;

 private:
  DataFolder(std::string path, File folder) : path_(std::move(path)), folder_(std::move(folder)) {}

  std::string format_path() const { return path_ + "/FORMAT"; }
  absl::Status Lock() const;
  absl::StatusOr<int> ReadFormat() const;
  absl::Status WriteFormat() const;
  absl::Status SetUp() const;

  const std::string path_;
  const File folder_;
};

}  // namespace tensoryard::storage
