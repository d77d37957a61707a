// File descriptors, and crash-safe renaming and replacing of files.
#pragma once

#include <sys/uio.h>

#include <cstdint>
#include <string>
#include <utility>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "absl/types/span.h"

namespace tensoryard::storage {

// An open file or folder. Errors name its path.
class File {
 public:
  // `flags` are those of open(2).
  static absl::StatusOr<File> Open(const std::string& path, int flags);

  File() = default;
  File(File&& other) noexcept { *this = std::move(other); }
  File& operator=(File&& other) noexcept {
    std::swap(descriptor_, other.descriptor_);
    std::swap(path_, other.path_);
    return *this;
  }
  ~File();

  int descriptor() const { return descriptor_; }

  absl::Status Write(absl::string_view bytes, int64_t offset = 0) const;
  // Writes all of `parts` back to back, and may change them meanwhile.
  absl::Status Write(absl::Span<iovec> parts, int64_t offset) const;
  // Fills `buffer` from `offset` on, and returns the part of it that the file had bytes for.
  absl::StatusOr<absl::string_view> Read(std::string& buffer, int64_t offset) const;
  absl::Status Sync() const;
  // Like Sync, without the times of the file.
  absl::Status SyncData() const;

 private:
  int descriptor_ = -1;
  std::string path_;
};

// The size of all files in `folder` and below. Those that vanish meanwhile do not count.
int64_t BytesUnder(const std::string& folder);

// Creates a folder and its missing parents, and syncs their names.
absl::Status CreateFolderDurably(const std::string& path);

// Renames a file within one folder, and syncs the folder.
absl::Status RenameDurably(const std::string& from, const std::string& to);

// Replaces a file atomically: after a crash, it has either its old contents or all of `bytes`.
absl::Status ReplaceFile(const std::string& path, absl::string_view bytes);

}  // namespace tensoryard::storage
