#include "kernels/dataset/dataset_root.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>

#include "absl/strings/match.h"
#include "absl/strings/str_join.h"
#include "base/text.h"
#include "tensor/status.h"

namespace tensoryard {

namespace fs = std::filesystem;

absl::StatusOr<DatasetRoot> DatasetRoot::Create(const std::string& folder) {
  DatasetRoot root;
  if (folder.empty()) return root;
  std::error_code error;
  root.folder_ = fs::canonical(folder, error);
  if (error || !fs::is_directory(root.folder_, error))
    return Invalid("--dataset-root %s is not a folder", Quote(folder));
  return root;
}

DatasetRoot DatasetRoot::ConfinedTo(Folders folders) const {
  DatasetRoot confined = *this;
  confined.granted_ = std::move(folders);
  return confined;
}

absl::Status DatasetRoot::CheckIsSet() const {
  if (folder_.empty()) {
    return absl::FailedPreconditionError(
        "the daemon reads no files unless it is started with --dataset-root");
  }
  if (!granted_.paths().empty()) return absl::OkStatus();
  return absl::PermissionDeniedError(
      "whoever registers or restores a dataset that reads files needs a right such as "
      "files:FOLDER");
}

absl::StatusOr<fs::path> DatasetRoot::Resolve(const std::string& path) const {
  TY_RETURN_IF_ERROR(CheckIsSet());
  if (path.size() > PATH_MAX || absl::StrContains(path, '\0') || absl::StrContains(path, "://")) {
    return Invalid("%s is no path of a local file", Quote(path));
  }
  std::error_code error;
  const fs::path relative = fs::weakly_canonical(folder_ / path, error).lexically_relative(folder_);
  if (relative.empty() || *relative.begin() == "..") {
    return Error(absl::StatusCode::kPermissionDenied,
                 "the file %s is not under the daemon's --dataset-root", Quote(path));
  }
  if (!granted_.Contain(relative.string())) {
    return Error(absl::StatusCode::kPermissionDenied,
                 "the file %s is outside the folders that were granted to whoever registered this "
                 "dataset (files:%s); with the right, delete it and register it again",
                 Quote(path), Printable(absl::StrJoin(granted_.paths(), " files:")));
  }
  return relative;
}

absl::StatusOr<std::vector<std::string>> DatasetRoot::Find(
    const std::string& pattern, const ExtensionGroups& extensions) const {
  // A way out of the root and back in would tell which folders exist outside.
  const std::string normal = fs::path(pattern).lexically_normal();
  TY_RETURN_IF_ERROR(Resolve(pattern).status());
  TY_RETURN_IF_ERROR(Resolve(normal).status());
  TY_RETURN_IF_ERROR(Resolve(FixedPartOf(normal)).status());
  return FindFiles(folder_, normal, extensions);
}

absl::StatusOr<std::shared_ptr<InputFile>> DatasetRoot::Open(const std::string& path) const {
  TY_ASSIGN_OR_RETURN(const fs::path relative, Resolve(path));
  // Pipelines may use half of the descriptors. The rest are for the journal and the connections.
  std::shared_ptr<void> share = *shares_;
  if (const int64_t limit = sysconf(_SC_OPEN_MAX) / 2; shares_->use_count() > limit) {
    return Error(absl::StatusCode::kResourceExhausted,
                 "pipelines have %d files open, which is half of the daemon's `ulimit -n`", limit);
  }
  // Open one component at a time without following links, so that a link created since the check
  // above cannot lead out of the root. O_NONBLOCK keeps a named pipe from blocking.
  int descriptor = open(folder_.c_str(), O_PATH | O_CLOEXEC);
  int cause = errno;
  for (auto part = relative.begin(); descriptor >= 0 && part != relative.end(); ++part) {
    const int mode =
        std::next(part) == relative.end() ? O_RDONLY | O_NONBLOCK | O_NOCTTY : O_PATH | O_DIRECTORY;
    const int next = openat(descriptor, part->c_str(), mode | O_NOFOLLOW | O_CLOEXEC);
    cause = errno;
    close(std::exchange(descriptor, next));
  }
  if (descriptor < 0) {
    const auto code = cause == ENOENT || cause == ENOTDIR ? absl::StatusCode::kNotFound
                      : cause == EMFILE                   ? absl::StatusCode::kResourceExhausted
                                                          : absl::StatusCode::kPermissionDenied;
    return Error(code, "cannot open the file %s: %s", Quote(path), std::strerror(cause));
  }
  InputFile::Stream stream(fdopen(descriptor, "rb"), std::fclose);
  struct stat facts = {};
  if (stream == nullptr) close(descriptor);
  if (stream == nullptr || fstat(descriptor, &facts) != 0 || !S_ISREG(facts.st_mode)) {
    return Invalid("%s is not a regular file", Quote(path));
  }
  return std::make_shared<InputFile>(std::move(stream), relative, std::move(share));
}

}  // namespace tensoryard
