#include "kernels/file_root.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "base/text.h"
#include "resources/resource.h"
#include "tensor/status.h"

namespace tensoryard {

namespace fs = std::filesystem;

// An open folder, and a name in it.
struct FileRoot::Place {
  ~Place() {
    if (folder >= 0) close(folder);
  }

  // The error of the system call that has just failed.
  absl::Status Cannot(absl::string_view verb) const {
    using enum absl::StatusCode;
    const int cause = errno;
    const bool is_full = cause == EMFILE || cause == ENOSPC || cause == EDQUOT || cause == EFBIG;
    const auto code = cause == ENOENT || cause == ENOTDIR ? kNotFound
                      : is_full                           ? kResourceExhausted
                      : cause == EIO                      ? kDataLoss
                                                          : kPermissionDenied;
    return Error(code, "cannot %s the file %s: %s", verb, Quote(given), std::strerror(cause));
  }

  absl::Status SyncFolder() const {
    const int readable = openat(folder, ".", O_RDONLY | O_CLOEXEC);
    absl::Status status = readable >= 0 && fsync(readable) == 0 ? absl::OkStatus() : Cannot("sync");
    if (readable >= 0) close(readable);
    return status;
  }

  int folder = -1;
  std::string name;
  std::string given;  // The path as the client wrote it.
  fs::path relative;
};

absl::StatusOr<FileRoot> FileRoot::Create(const std::string& folder, Use use) {
  FileRoot root;
  root.use_ = use;
  if (folder.empty()) return root;
  std::error_code error;
  root.folder_ = fs::canonical(folder, error);
  const fs::file_status facts = fs::status(root.folder_, error);
  if (!fs::is_directory(facts)) return Invalid("%s %s is not a folder", root.flag(), Quote(folder));
  root.mode_ = (static_cast<mode_t>(facts.permissions()) & (ACCESSPERMS | S_ISGID)) | S_IRWXU;
  return root;
}

FileRoot FileRoot::ConfinedTo(Folders folders) const {
  FileRoot confined = *this;
  confined.granted_ = std::move(folders);
  return confined;
}

absl::Status FileRoot::CheckIsSet() const {
  if (folder_.empty()) {
    return absl::FailedPreconditionError(
        use_ == Use::kDatasets
            ? "the daemon reads no files unless it is started with --dataset-root"
            : "the daemon keeps no checkpoints for TensorFlow unless it is started with "
              "--checkpoint-root DIR; or pass experimental_io_device=\"/job:localhost\" in the "
              "options, to have this program read and write the files");
  }
  if (!granted_.paths().empty()) return absl::OkStatus();
  return absl::PermissionDeniedError(
      use_ == Use::kDatasets
          ? "whoever registers or restores a dataset that reads files, or fills a table from a "
            "file, needs a right such as files:FOLDER"
          : "saving or restoring a checkpoint needs a right such as files:FOLDER");
}

absl::StatusOr<fs::path> FileRoot::Resolve(const std::string& path) const {
  TY_RETURN_IF_ERROR(CheckIsSet());
  if (path.size() > PATH_MAX || absl::StrContains(path, '\0') || absl::StrContains(path, "://")) {
    return Invalid("%s is no path of a local file", Quote(path));
  }
  std::error_code error;
  const fs::path relative = fs::weakly_canonical(folder_ / path, error).lexically_relative(folder_);
  if (relative.empty() || *relative.begin() == "..") {
    return Error(absl::StatusCode::kPermissionDenied, "the file %s is not under the daemon's %s",
                 Quote(path), flag());
  }
  if (!granted_.Contain(relative.string())) {
    return Error(absl::StatusCode::kPermissionDenied,
                 "the file %s is outside the folders that were granted (files:%s)%s", Quote(path),
                 Printable(absl::StrJoin(granted_.paths(), " files:")),
                 use_ == Use::kDatasets ? "; a dataset keeps those of whoever registered it, so "
                                          "with the right, delete it and register it again"
                                        : "");
  }
  return relative;
}

absl::StatusOr<std::vector<std::string>> FileRoot::Find(const std::string& pattern,
                                                        const ExtensionGroups& extensions) const {
  // A way out of the root and back in would tell which folders exist outside.
  const std::string normal = fs::path(pattern).lexically_normal();
  TY_RETURN_IF_ERROR(Resolve(pattern).status());
  TY_RETURN_IF_ERROR(Resolve(normal).status());
  TY_RETURN_IF_ERROR(Resolve(FixedPartOf(normal)).status());
  return FindFiles(folder_, normal, extensions);
}

absl::StatusOr<std::unique_ptr<FileRoot::Place>> FileRoot::Locate(const std::string& path,
                                                                  bool creates_folders) const {
  auto place = std::make_unique<Place>();
  TY_ASSIGN_OR_RETURN(place->relative, Resolve(path));
  place->given = path;
  place->name = place->relative.filename();
  const char* const verb = creates_folders ? "create" : "open";
  // Open one component at a time without following links, so that a link created since Resolve
  // cannot lead out of the root.
  place->folder = open(folder_.c_str(), O_PATH | O_CLOEXEC);
  if (place->folder < 0) return place->Cannot(verb);
  for (const fs::path& part : place->relative.parent_path()) {
    const bool is_new = creates_folders && mkdirat(place->folder, part.c_str(), mode_) == 0;
    if (is_new) TY_RETURN_IF_ERROR(place->SyncFolder());
    if (!is_new && creates_folders && errno != EEXIST) return place->Cannot(verb);
    const int next = openat(place->folder, part.c_str(),
                            (is_new ? O_RDONLY : O_PATH) | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC);
    if (next < 0) return place->Cannot(verb);
    close(std::exchange(place->folder, next));
    if (is_new) fchmod(next, mode_);  // The daemon's umask has left only the owner's rights.
  }
  return place;
}

absl::StatusOr<std::shared_ptr<InputFile>> FileRoot::Open(const std::string& path) const {
  TY_ASSIGN_OR_RETURN(const auto place, Locate(path, /*creates_folders=*/false));
  // Pipelines may use half of the descriptors. The rest are for the journal and the connections.
  std::shared_ptr<void> share = *shares_;
  if (const int64_t limit = sysconf(_SC_OPEN_MAX) / 2; shares_->use_count() > limit) {
    return Error(absl::StatusCode::kResourceExhausted,
                 "pipelines have %d files open, which is half of the daemon's `ulimit -n`", limit);
  }
  // O_NONBLOCK keeps a named pipe from blocking.
  const int descriptor = openat(place->folder, place->name.c_str(),
                                O_RDONLY | O_NONBLOCK | O_NOCTTY | O_NOFOLLOW | O_CLOEXEC);
  if (descriptor < 0) return place->Cannot("open");
  InputFile::Stream stream(fdopen(descriptor, "rb"), std::fclose);
  struct stat facts = {};
  if (stream == nullptr) close(descriptor);
  if (stream == nullptr || fstat(descriptor, &facts) != 0 || !S_ISREG(facts.st_mode)) {
    return Invalid("%s is not a regular file", Quote(path));
  }
  return std::make_shared<InputFile>(std::move(stream), place->relative, std::move(share));
}

absl::StatusOr<std::unique_ptr<FileRoot::NewFile>> FileRoot::StartFile(
    const std::string& path) const {
  TY_ASSIGN_OR_RETURN(auto place, Locate(path, /*creates_folders=*/true));
  std::string name = absl::StrCat(".unfinished-", absl::Hex(NewId()));
  const int descriptor =
      openat(place->folder, name.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, S_IRUSR);
  if (descriptor < 0) return place->Cannot("create");
  fchmod(descriptor, mode_ & DEFFILEMODE);
  InputFile::Stream stream(fdopen(descriptor, "wb"), std::fclose);
  if (stream != nullptr)
    return std::make_unique<NewFile>(std::move(place), std::move(name), std::move(stream));
  close(descriptor);
  return place->Cannot("create");
}

absl::Status FileRoot::Rename(const std::string& from, const std::string& to) const {
  TY_ASSIGN_OR_RETURN(const auto source, Locate(from, /*creates_folders=*/false));
  TY_ASSIGN_OR_RETURN(const auto target, Locate(to, /*creates_folders=*/true));
  if (renameat(source->folder, source->name.c_str(), target->folder, target->name.c_str()) != 0)
    return source->Cannot("move");
  return target->SyncFolder();
}

void FileRoot::TryToRemove(const std::string& path) const {
  const auto place = Locate(path, /*creates_folders=*/false);
  if (place.ok() && unlinkat((*place)->folder, (*place)->name.c_str(), 0) != 0)
    unlinkat((*place)->folder, (*place)->name.c_str(), AT_REMOVEDIR);
}

FileRoot::NewFile::NewFile(std::unique_ptr<Place> place, std::string temporary_name,
                           InputFile::Stream stream)
    : place_(std::move(place)),
      temporary_name_(std::move(temporary_name)),
      stream_(std::move(stream)) {}

FileRoot::NewFile::~NewFile() { unlinkat(place_->folder, temporary_name_.c_str(), 0); }

absl::Status FileRoot::NewFile::Append(absl::string_view bytes) {
  const bool is_written =
      bytes.empty() || std::fwrite(bytes.data(), bytes.size(), 1, stream_.get()) == 1;
  return is_written ? absl::OkStatus() : place_->Cannot("write");
}

absl::Status FileRoot::NewFile::Publish() {
  const bool is_published =
      std::fflush(stream_.get()) == 0 && fsync(fileno(stream_.get())) == 0 &&
      renameat(place_->folder, temporary_name_.c_str(), place_->folder, place_->name.c_str()) == 0;
  return is_published ? place_->SyncFolder() : place_->Cannot("write");
}

}  // namespace tensoryard
