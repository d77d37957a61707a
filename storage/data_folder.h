// Creates, locks and checks the daemon's data folder.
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
  static constexpr int kFormatVersion = 3;

  struct Space {
    int64_t capacity = 0;  // The size of the file system, in bytes.
    int64_t free = 0;
  };

  // Opens and locks the folder. With `create`, sets up a folder that is missing or was never used.
  // UNAVAILABLE if another process still holds the lock after two seconds, FAILED_PRECONDITION for
  // a newer format, and DATA_LOSS if a required file is missing.
  static absl::StatusOr<std::unique_ptr<DataFolder>> Open(const std::string& path, bool create);

  // The folder's absolute path.
  const std::string& path() const { return path_; }
  std::string database_path() const { return path_ + "/rocksdb"; }
  std::string journal_path() const { return path_ + "/journal"; }
  std::string tier_path() const { return path_ + "/tier"; }
  std::string mark_path() const { return path_ + "/MARK"; }

  // Sets the folder's FORMAT file to kFormatVersion. No other file changes, because the current
  // format can read the files of all earlier ones.
  absl::Status Upgrade() const;

  absl::StatusOr<Space> space() const;
  int64_t UsedBytes() const;

  // Returns a DATA_LOSS status that states `cause` and tells the operator how to recover.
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
