#include "storage/file.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <climits>
#include <cstdio>
#include <filesystem>

#include "absl/strings/str_cat.h"
#include "base/text.h"
#include "tensor/status.h"

namespace tensoryard::storage {
namespace {

absl::Status Cannot(absl::string_view verb, const std::string& path, int error = errno) {
  return absl::ErrnoToStatus(error, absl::StrCat("cannot ", verb, " ", Printable(path)));
}

}  // namespace

absl::StatusOr<File> File::Open(const std::string& path, int flags) {
  File file;
  file.path_ = path;
  file.descriptor_ = open(path.c_str(), flags | O_CLOEXEC, 0666);
  if (file.descriptor_ < 0) return Cannot("open", path);
  return file;
}

File::~File() {
  if (descriptor_ >= 0) close(descriptor_);
}

absl::Status File::Write(absl::string_view bytes, int64_t offset) const {
  const ssize_t written = pwrite(descriptor_, bytes.data(), bytes.size(), offset);
  if (written == static_cast<ssize_t>(bytes.size())) return absl::OkStatus();
  return Cannot("write", path_, written < 0 ? errno : ENOSPC);
}

absl::Status File::Write(absl::Span<iovec> parts, int64_t offset) const {
  while (!parts.empty()) {
    const int count = static_cast<int>(std::min<size_t>(parts.size(), IOV_MAX));
    const ssize_t written = pwritev(descriptor_, parts.data(), count, offset);
    if (written <= 0) return Cannot("write", path_, written < 0 ? errno : ENOSPC);
    offset += written;
    auto left = static_cast<size_t>(written);
    for (; !parts.empty() && parts.front().iov_len <= left; parts.remove_prefix(1))
      left -= parts.front().iov_len;
    if (left == 0) continue;
    parts.front() = {static_cast<char*>(parts.front().iov_base) + left,
                     parts.front().iov_len - left};
  }
  return absl::OkStatus();
}

absl::StatusOr<absl::string_view> File::Read(std::string& buffer, int64_t offset) const {
  const ssize_t count = pread(descriptor_, buffer.data(), buffer.size(), offset);
  if (count < 0) return Cannot("read", path_);
  return absl::string_view(buffer.data(), count);
}

absl::Status File::Sync() const {
  return fsync(descriptor_) == 0 ? absl::OkStatus() : Cannot("sync", path_);
}

absl::Status File::SyncData() const {
  return fdatasync(descriptor_) == 0 ? absl::OkStatus() : Cannot("sync", path_);
}

int64_t BytesUnder(const std::string& folder) {
  int64_t total = 0;
  std::error_code error;
  for (std::filesystem::recursive_directory_iterator file(folder, error);
       !error && file != end(file); file.increment(error)) {
    std::error_code vanished;
    const auto bytes = static_cast<int64_t>(file->file_size(vanished));
    if (!vanished) total += bytes;
  }
  return total;
}

absl::Status CreateFolderDurably(const std::string& path) {
  namespace fs = std::filesystem;
  std::error_code error;
  if (fs::symlink_status(path, error).type() != fs::file_type::not_found) return absl::OkStatus();
  const std::string parent_path = fs::path(path).parent_path();
  TY_RETURN_IF_ERROR(CreateFolderDurably(parent_path));
  if (!fs::create_directory(path, error) && error) return Cannot("create", path, error.value());
  TY_ASSIGN_OR_RETURN(const File parent, File::Open(parent_path, O_RDONLY));
  return parent.Sync();
}

absl::Status RenameDurably(const std::string& from, const std::string& to) {
  if (std::rename(from.c_str(), to.c_str()) != 0) return Cannot("rename", from);
  TY_ASSIGN_OR_RETURN(const File folder,
                      File::Open(std::filesystem::path(to).parent_path(), O_RDONLY));
  return folder.Sync();
}

absl::Status ReplaceFile(const std::string& path, absl::string_view bytes) {
  const std::string temporary = path + ".new";
  TY_ASSIGN_OR_RETURN(const File file, File::Open(temporary, O_WRONLY | O_CREAT | O_TRUNC));
  TY_RETURN_IF_ERROR(file.Write(bytes));
  TY_RETURN_IF_ERROR(file.Sync());
  return RenameDurably(temporary, path);
}

}  // namespace tensoryard::storage
