#include "client/cpp/internal/files.h"

#include <fcntl.h>
#include <unistd.h>

#include <cerrno>
#include <filesystem>
#include <mutex>
#include <set>
#include <utility>

#include "absl/random/random.h"
#include "absl/strings/str_cat.h"
#include "tensor/status.h"

namespace tensoryard::client {
namespace {

std::mutex uncommitted_mu;

// The temporary names of the OutputFiles that exist. Guarded by uncommitted_mu.
std::set<std::string>& Uncommitted() {
  static auto* names = new std::set<std::string>();
  return *names;
}

}  // namespace

absl::StatusOr<File> OpenForReading(const std::string& path) {
  File file(path == "-" ? stdin : std::fopen(path.c_str(), "rb"), std::fclose);
  if (file == nullptr) return absl::ErrnoToStatus(errno, "cannot open it");
  return file;
}

absl::StatusOr<std::unique_ptr<OutputFile>> OutputFile::Create(const std::string& path,
                                                               bool is_private) {
  std::error_code error;
  const std::filesystem::path target = std::filesystem::weakly_canonical(path, error);
  if (error) return absl::ErrnoToStatus(error.value(), "cannot write it");
  const std::filesystem::file_status old = std::filesystem::status(target, error);
  if (exists(old) && !is_regular_file(old)) return Invalid("it exists, and is not a regular file");
  absl::BitGen random;
  std::string temporary =
      absl::StrCat(target.string(), ".", absl::Hex(absl::Uniform<uint32_t>(random)), ".partial");
  const std::lock_guard lock(uncommitted_mu);
  const int descriptor =
      open(temporary.c_str(), O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, is_private ? 0600 : 0666);
  File file(descriptor >= 0 ? fdopen(descriptor, "w+b") : nullptr, std::fclose);
  if (file == nullptr) return absl::ErrnoToStatus(errno, "cannot write it");
  Uncommitted().insert(temporary);
  if (exists(old) && !is_private) std::filesystem::permissions(temporary, old.permissions(), error);
  return std::unique_ptr<OutputFile>(new OutputFile(target, std::move(temporary), std::move(file)));
}

OutputFile::~OutputFile() {
  const std::lock_guard lock(uncommitted_mu);
  std::remove(temporary_.c_str());  // After a commit, there is nothing by that name.
  Uncommitted().erase(temporary_);
}

void OutputFile::RemoveAllUncommitted() {
  const std::lock_guard lock(uncommitted_mu);
  for (const std::string& name : Uncommitted()) std::remove(name.c_str());
}

absl::Status OutputFile::Check(bool ok) const {
  return ok ? absl::OkStatus() : absl::ErrnoToStatus(errno, "cannot write it");
}

absl::Status OutputFile::Append(absl::string_view bytes) {
  return Check(std::fwrite(bytes.data(), 1, bytes.size(), file_.get()) == bytes.size());
}

absl::Status OutputFile::Append(OutputFile& other) {
  FILE* source = other.file_.get();
  TY_RETURN_IF_ERROR(Check(std::fseek(source, 0, SEEK_SET) == 0));
  std::string block(1 << 20, '\0');
  while (const size_t count = std::fread(block.data(), 1, block.size(), source)) {
    TY_RETURN_IF_ERROR(Append({block.data(), count}));
  }
  return Check(std::ferror(source) == 0);
}

absl::Status OutputFile::OverwriteStart(absl::string_view bytes) {
  TY_RETURN_IF_ERROR(Check(std::fseek(file_.get(), 0, SEEK_SET) == 0));
  return Append(bytes);
}

absl::Status OutputFile::Commit() {
  TY_RETURN_IF_ERROR(Check(std::fflush(file_.get()) == 0 && fsync(fileno(file_.get())) == 0 &&
                           std::rename(temporary_.c_str(), path_.c_str()) == 0));
  // Sync the folder to make the rename durable. Errors are ignored: some folders cannot be read or
  // synced, and the file is in place anyway.
  const int folder =
      open(std::filesystem::absolute(path_).parent_path().c_str(), O_RDONLY | O_CLOEXEC);
  if (folder >= 0) {
    fsync(folder);
    close(folder);
  }
  return absl::OkStatus();
}

}  // namespace tensoryard::client
