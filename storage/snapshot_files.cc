#include "storage/snapshot_files.h"

#include <fcntl.h>
#include <sys/stat.h>

#include <atomic>
#include <cerrno>
#include <cstdio>
#include <filesystem>
#include <utility>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_split.h"
#include "base/text.h"
#include "storage/backup_file.h"
#include "tensor/status.h"

namespace tensoryard::storage {
namespace {

constexpr char kUnfinishedSuffix[] = ".new";

std::unique_ptr<ByteSource> SourceOf(std::shared_ptr<File> file) {
  return std::make_unique<FunctionSource>(
      [file = std::move(file), buffer = std::string(ByteSink::kChunkBytes, 0),
       offset = int64_t{0}]() mutable -> absl::StatusOr<absl::string_view> {
        TY_ASSIGN_OR_RETURN(const absl::string_view chunk, file->Read(buffer, offset));
        offset += std::ssize(chunk);
        return chunk;
      });
}

}  // namespace

SnapshotFiles::Writer::~Writer() { std::remove(path_.c_str()); }

absl::Status SnapshotFiles::Writer::Append(absl::string_view bytes) {
  TY_RETURN_IF_ERROR(files_.room_.Check(std::ssize(bytes), /*frees_space=*/false));
  TY_RETURN_IF_ERROR(file_->Write(bytes, size_));
  size_ += std::ssize(bytes);
  return absl::OkStatus();
}

absl::Status SnapshotFiles::Writer::Publish(Part part) {
  TY_RETURN_IF_ERROR(file_->Sync());
  return RenameDurably(path_, files_.PathOf(part));
}

std::unique_ptr<ByteSource> SnapshotFiles::Writer::Read() const { return SourceOf(file_); }

std::string SnapshotFiles::PathOf(Part part) const {
  return absl::StrFormat("%s/%016x-%d", path_, part.snapshot, part.number);
}

absl::Status SnapshotFiles::MakeFolder() const {
  if (mkdir(path_.c_str(), 0777) != 0 && errno != EEXIST)
    return absl::ErrnoToStatus(errno, "cannot create " + Printable(path_));
  TY_ASSIGN_OR_RETURN(const File parent, File::Open(folder_.path(), O_RDONLY));
  return parent.Sync();
}

absl::StatusOr<std::unique_ptr<SnapshotFiles::Writer>> SnapshotFiles::Create() const {
  static std::atomic<uint64_t> count = 0;
  TY_RETURN_IF_ERROR(MakeFolder());
  std::string path = absl::StrCat(path_, "/", ++count, kUnfinishedSuffix);
  TY_ASSIGN_OR_RETURN(File file, File::Open(path, O_RDWR | O_CREAT | O_TRUNC));
  return std::unique_ptr<Writer>(new Writer(*this, std::move(path), std::move(file)));
}

absl::StatusOr<std::unique_ptr<ByteSource>> SnapshotFiles::Open(Part part) const {
  TY_ASSIGN_OR_RETURN(File file, File::Open(PathOf(part), O_RDONLY));
  return SourceOf(std::make_shared<File>(std::move(file)));
}

bool SnapshotFiles::Has(Part part) const {
  std::error_code ignored;
  return std::filesystem::exists(PathOf(part), ignored);
}

std::vector<std::string> SnapshotFiles::FileNames() const {
  std::vector<std::string> names;
  std::error_code error;
  for (std::filesystem::directory_iterator file(path_, error); !error && file != end(file);
       file.increment(error)) {
    names.push_back(file->path().filename());
  }
  return names;
}

std::vector<SnapshotFiles::Part> SnapshotFiles::List() const {
  std::vector<Part> parts;
  for (const std::string& name : FileNames()) {
    const std::pair<std::string, std::string> halves = absl::StrSplit(name, '-');
    Part part;
    if (absl::SimpleHexAtoi(halves.first, &part.snapshot) &&
        absl::SimpleAtoi(halves.second, &part.number)) {
      parts.push_back(part);
    }
  }
  return parts;
}

void SnapshotFiles::Remove(Part part) const { std::remove(PathOf(part).c_str()); }

void SnapshotFiles::RemoveUnfinished() const {
  for (const std::string& name : FileNames()) {
    if (name.ends_with(kUnfinishedSuffix)) std::remove((path_ + "/" + name).c_str());
  }
}

int64_t SnapshotFiles::UsedBytes() const {
  int64_t total = 0;
  for (const std::string& name : FileNames()) {
    struct stat status = {};
    if (stat((path_ + "/" + name).c_str(), &status) == 0) total += status.st_size;
  }
  return total;
}

absl::Status SnapshotFiles::Verify() const {
  for (const Part part : List()) {
    TY_ASSIGN_OR_RETURN(const auto file, Open(part));
    if (const absl::Status status = BackupReader(*file).Skip(); !status.ok()) {
      return Error(absl::StatusCode::kDataLoss, "the snapshot file %s is damaged: %s",
                   Printable(PathOf(part)), status.message());
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<std::string> SnapshotFiles::ReadIndex() const {
  std::string index;
  absl::StatusOr<File> file = File::Open(path_ + "/INDEX", O_RDONLY);
  if (absl::IsNotFound(file.status()) && List().empty()) return index;
  const absl::Status status = [&] {
    TY_RETURN_IF_ERROR(file.status());
    FunctionSink sink([&](absl::string_view bytes) {
      absl::StrAppend(&index, bytes);
      return absl::OkStatus();
    });
    TY_RETURN_IF_ERROR(
        BackupReader(*SourceOf(std::make_shared<File>(*std::move(file)))).CopyTo(sink));
    return sink.Close();
  }();
  if (status.ok()) return index;
  return folder_.Damaged(absl::StrCat(Printable(path_), "/INDEX cannot be read (", status.message(),
                                      "); removing ", Printable(path_),
                                      " gives up only the snapshots"));
}

absl::Status SnapshotFiles::WriteIndex(absl::string_view bytes) const {
  std::string framed;
  BackupWriter frames([&](const std::string& frame) {
    framed += frame;
    return absl::OkStatus();
  });
  TY_RETURN_IF_ERROR(frames.Write(bytes));
  TY_RETURN_IF_ERROR(frames.Close());
  TY_RETURN_IF_ERROR(MakeFolder());
  return ReplaceFile(path_ + "/INDEX", framed);
}

}  // namespace tensoryard::storage
