// The files of snapshots, in the data folder's `snapshots`. docs/formats.md describes them.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "storage/byte_stream.h"
#include "storage/data_folder.h"
#include "storage/disk_room.h"

namespace tensoryard::storage {

// Stores the *parts* of snapshots, one file each, and a single daemon's *index* of its snapshots.
// It knows nothing of what the parts hold. A part appears under its name only once it is whole and
// synced, and never changes. Thread-safe, and every method blocks on the disk.
class SnapshotFiles {
 public:
  struct Part {
    uint64_t snapshot = 0;
    uint32_t number = 0;
  };

  // A file that is being written. It is removed unless Publish has succeeded.
  class Writer {
   public:
    Writer(const Writer&) = delete;
    ~Writer();

    // RESOURCE_EXHAUSTED if the bytes would take the disk's reserve.
    absl::Status Append(absl::string_view bytes);
    absl::Status Publish(Part part);
    // Reads what has been appended so far. The writer must outlive the result.
    std::unique_ptr<ByteSource> Read() const;
    int64_t size() const { return size_; }

   private:
    friend class SnapshotFiles;
    Writer(const SnapshotFiles& files, std::string path, File file)
        : files_(files), path_(std::move(path)), file_(std::make_shared<File>(std::move(file))) {}

    const SnapshotFiles& files_;
    const std::string path_;
    const std::shared_ptr<File> file_;
    int64_t size_ = 0;
  };

  // The arguments must outlive this object.
  SnapshotFiles(const DataFolder& folder, const DiskRoom& room)
      : folder_(folder), room_(room), path_(folder.path() + "/snapshots") {}

  absl::StatusOr<std::unique_ptr<Writer>> Create() const;
  // NOT_FOUND if this folder lacks the part.
  absl::StatusOr<std::unique_ptr<ByteSource>> Open(Part part) const;
  bool Has(Part part) const;
  std::vector<Part> List() const;
  void Remove(Part part) const;
  // Removes the unpublished files that a crash has left. No Writer may exist.
  void RemoveUnfinished() const;
  int64_t UsedBytes() const;
  // DATA_LOSS unless every part passes its checksums.
  absl::Status Verify() const;

  // Empty if no index has been written. DATA_LOSS if it is damaged, or is missing beside parts.
  absl::StatusOr<std::string> ReadIndex() const;
  absl::Status WriteIndex(absl::string_view bytes) const;

 private:
  std::string PathOf(Part part) const;
  std::vector<std::string> FileNames() const;
  absl::Status MakeFolder() const;

  const DataFolder& folder_;
  const DiskRoom& room_;
  const std::string path_;
};

}  // namespace tensoryard::storage
