#include "storage/data_folder.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/statvfs.h>

#include <chrono>
#include <filesystem>
#include <thread>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "base/small_file.h"
#include "base/text.h"
#include "storage/database.h"
#include "tensor/status.h"

namespace tensoryard::storage {
namespace {

namespace fs = std::filesystem;

constexpr absl::string_view kFormatPrefix = "tensoryard data folder, format ";
// The suffix of the database's directory until the folder is fully set up.
constexpr char kUnfinished[] = ".new";

bool Exists(const std::string& path) {
  std::error_code error;
  return fs::symlink_status(path, error).type() != fs::file_type::not_found;
}

}  // namespace

absl::StatusOr<std::unique_ptr<DataFolder>> DataFolder::Open(const std::string& given,
                                                             bool create) {
  std::error_code error;
  fs::path path = fs::weakly_canonical(fs::absolute(given, error), error);
  if (!path.has_filename()) path = path.parent_path();  // It ends in a slash.
  if (error) return absl::ErrnoToStatus(error.value(), "cannot find " + Printable(given));
  if (create) TY_RETURN_IF_ERROR(CreateFolderDurably(path));
  TY_ASSIGN_OR_RETURN(File file, File::Open(path, O_RDONLY | O_DIRECTORY));
  std::unique_ptr<DataFolder> folder(new DataFolder(path, std::move(file)));
  TY_RETURN_IF_ERROR(folder->Lock());

  const bool has_format = Exists(folder->format_path());
  if (has_format || Exists(folder->database_path()) || Exists(folder->mark_path()) ||
      Exists(folder->journal_path())) {
    TY_RETURN_IF_ERROR(folder->ReadFormat().status());
  }
  if (Exists(folder->database_path())) return folder;
  if (has_format && !Exists(folder->database_path() + kUnfinished)) {
    return folder->Damaged(Printable(folder->database_path()) + " is missing");
  }
  if (!create) return absl::NotFoundError(Printable(folder->path()) + " holds no tensoryard data");
  TY_RETURN_IF_ERROR(folder->SetUp());
  return folder;
}

absl::Status DataFolder::Lock() const {
  // A daemon that was just killed keeps the lock until the kernel has freed its memory.
  for (int attempt = 0; attempt < 100; ++attempt) {
    // Where a folder cannot be locked at all, RocksDB's own lock still keeps out a second writer.
    if (flock(folder_.descriptor(), LOCK_EX | LOCK_NB) == 0 || errno != EWOULDBLOCK) {
      return absl::OkStatus();
    }
    std::this_thread::sleep_for(std::chrono::milliseconds(20));
  }
  return Error(absl::StatusCode::kUnavailable,
               "the data folder %s is in use by another daemon; stop that one, or choose another "
               "folder with --data-dir",
               Printable(path_));
}

absl::StatusOr<int> DataFolder::ReadFormat() const {
  const absl::StatusOr<std::string> text = ReadSmallFile(format_path());
  if (absl::IsNotFound(text.status())) return Damaged(Printable(format_path()) + " is missing");
  TY_RETURN_IF_ERROR(text.status());
  absl::string_view rest = *text;
  int version = 0;
  if (!absl::ConsumePrefix(&rest, kFormatPrefix) || !absl::SimpleAtoi(rest, &version) ||
      version < 1) {
    return Damaged(absl::StrCat(Printable(format_path()), " should name the format, but holds ",
                                Quote(*text)));
  }
  if (version <= kFormatVersion) return version;
  return Error(absl::StatusCode::kFailedPrecondition,
               "%s says format %d, which is newer than format %d, the newest that this daemon "
               "reads; run a newer tensoryard-server",
               Printable(format_path()), version, kFormatVersion);
}

absl::Status DataFolder::WriteFormat() const {
  return ReplaceFile(format_path(), absl::StrCat(kFormatPrefix, kFormatVersion, "\n"));
}

absl::Status DataFolder::Upgrade() const {
  TY_ASSIGN_OR_RETURN(const int version, ReadFormat());
  return version == kFormatVersion ? absl::OkStatus() : WriteFormat();
}

absl::Status DataFolder::SetUp() const {
  // The rename comes last, so that a set-up that was cut short is told apart from lost files.
  const std::string unfinished = database_path() + kUnfinished;
  std::error_code ignored;
  fs::remove(format_path(), ignored);
  fs::remove_all(unfinished, ignored);
  TY_RETURN_IF_ERROR(Database::Create(unfinished));
  TY_RETURN_IF_ERROR(WriteFormat());
  return RenameDurably(unfinished, database_path());
}

absl::StatusOr<DataFolder::Space> DataFolder::space() const {
  struct statvfs found = {};
  if (fstatvfs(folder_.descriptor(), &found) != 0) {
    return absl::ErrnoToStatus(errno, "cannot measure the disk of " + Printable(path_));
  }
  if (found.f_blocks == 0) return Space{INT64_MAX / 2, INT64_MAX / 2};  // Size not reported.
  return Space{static_cast<int64_t>(found.f_blocks * found.f_frsize),
               static_cast<int64_t>(found.f_bavail * found.f_frsize)};
}

int64_t DataFolder::UsedBytes() const {
  return BytesUnder(database_path()) + BytesUnder(journal_path()) + BytesUnder(tier_path());
}

absl::Status DataFolder::Damaged(absl::string_view cause) const {
  const bool is_in_cluster = Exists(path_ + "/MEMBER");
  return Error(absl::StatusCode::kDataLoss,
               "the data folder %s is damaged: %s. Nothing in it has been changed. %s a good "
               "copy of the folder, or move it aside, start again and load your backups with "
               "`tensoryard restore`",
               Printable(path_), cause,
               is_in_cluster ? "If another daemon has this shard, move the folder aside and start "
                               "again, to get a copy from there. If none has, put back"
                             : "Put back");
}

}  // namespace tensoryard::storage
