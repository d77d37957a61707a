#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "storage/byte_stream.h"

namespace tensoryard::storage {

// A snapshot on its way to the disk. It becomes part of the database through Database::Publish,
// after Close. Destroying it before that removes it.
class SnapshotFile : public ByteSink {
 public:
  virtual uint64_t id() const = 0;
};

// All that tensoryard asks of RocksDB: two sets of numbered byte strings of any size, the
// journal's records and the checkpoints' snapshots. Thread-safe.
//
// Numbers only rise, so no two files overlap and RocksDB never rewrites one. Space comes back by
// deleting whole files. A full disk is RESOURCE_EXHAUSTED, and damage DATA_LOSS.
class Database {
 public:
  enum class Set { kJournal, kSnapshots };

  struct Record {
    uint64_t position = 0;
    absl::Span<const absl::string_view> pieces;
  };

  // The file that takes new records.
  struct Log {
    uint64_t number = 0;
    int64_t bytes = 0;
  };

  static absl::Status Create(const std::string& path);

  // It is closed at first. RocksDB holds up to kBufferCount buffers of `buffer_bytes` in memory.
  Database(std::string path, int64_t buffer_bytes);
  ~Database();
  static constexpr int kBufferCount = 8;  // Two are in use; the rest ride out a busy disk.
  int64_t buffer_bytes() const;

  // Both close it first, and end at the first record in a log that they cannot read: the caller
  // must judge whether what is missing matters. OpenToRead changes no file.
  absl::Status OpenToRead();
  absl::Status OpenToWrite();

  // Reading it gives NOT_FOUND if the string, or its end, is not there.
  std::unique_ptr<ByteSource> Read(Set set, uint64_t number) const;
  // Reads every file, whether or not it is still needed.
  absl::Status VerifyChecksums() const;
  // For messages: the file that holds this number, or else the logs.
  std::string FileOf(Set set, uint64_t number) const;

  // Hands the records to the kernel. For one thread at a time. Readers see each at once.
  absl::Status Append(absl::Span<const Record> records);
  absl::Status Sync();
  // Removes the records from `first` through `last`.
  absl::Status Erase(uint64_t first, uint64_t last);
  // Frees the files that hold only records up to `position`.
  absl::Status Trim(uint64_t position);
  // Empties the logs into files that have no torn tail to allow for.
  absl::Status Flush(bool wait = true);
  // An error of RocksDB's own threads. It takes no more writes until it is opened again.
  absl::Status BackgroundError() const;

  absl::StatusOr<Log> CurrentLog() const;
  std::string LogPath(uint64_t number) const;

  // The size of each snapshot, by id.
  absl::StatusOr<std::map<uint64_t, int64_t>> Snapshots() const;
  absl::StatusOr<std::unique_ptr<SnapshotFile>> CreateSnapshot(uint64_t id) const;
  // All or none, and durably.
  absl::Status Publish(absl::Span<const std::unique_ptr<SnapshotFile>> files);
  absl::Status DeleteSnapshots(absl::Span<const uint64_t> ids);

 private:
  struct State;

  const std::unique_ptr<State> state_;
};

}  // namespace tensoryard::storage
