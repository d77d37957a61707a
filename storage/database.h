// The RocksDB database that stores the journal's records and the checkpoints' dumps.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "storage/byte_stream.h"

namespace tensoryard::storage {

// A dump that is being written. After Close, Database::Publish makes it part of the database.
// Destroying an unpublished dump removes its file.
class DumpFile : public ByteSink {};

// Stores two sets of numbered byte strings of any size in RocksDB: the journal's records, numbered
// by position, and the checkpoints' dumps, numbered by id. A *log* here is one of RocksDB's
// write-ahead log files, which holds new records until they are flushed to a table file.
//
// Numbers only rise, so no two files overlap and RocksDB never rewrites one. Space is reclaimed by
// deleting whole files.
//
// Thread-safe, except for Append. Calls block on the disk. A full disk is RESOURCE_EXHAUSTED, and
// damage is DATA_LOSS.
class Database {
 public:
  enum class Set { kJournal, kDumps };

  struct Record {
    uint64_t position = 0;
    absl::Span<const absl::string_view> pieces;
  };

  // Identifies a log file, and gives its size.
  struct Log {
    uint64_t number = 0;
    int64_t bytes = 0;
  };

  static absl::Status Create(const std::string& path);

  // The database starts out closed. RocksDB holds up to kBufferCount write buffers of
  // `buffer_bytes` in memory.
  Database(std::string path, int64_t buffer_bytes);
  ~Database();
  static constexpr int kBufferCount = 8;  // Two are in use; the rest ride out a busy disk.
  int64_t buffer_bytes() const;

  // Both close the database first if it is open. Both stop replaying the logs at the first
  // unreadable record, without an error, so the caller must check whether records are missing (see
  // CheckJournalEnd). OpenToRead changes no file.
  absl::Status OpenToRead();
  absl::Status OpenToWrite();

  // Returns a source for one string. Its reads give NOT_FOUND if the string is missing or
  // incomplete.
  std::unique_ptr<ByteSource> Read(Set set, uint64_t number) const;
  // Reads every file, whether or not it is still needed.
  absl::Status VerifyChecksums() const;
  // For error messages: the path of the table file that holds `number`, or else of the likely
  // files.
  std::string FileOf(Set set, uint64_t number) const;

  // Writes the records to the kernel without syncing. Readers see them at once. Call from one
  // thread at a time.
  absl::Status Append(absl::Span<const Record> records);
  absl::Status Sync();
  // Removes the records from `first` through `last`.
  absl::Status Erase(uint64_t first, uint64_t last);
  // Frees the files that hold only records up to `position`.
  absl::Status Trim(uint64_t position);
  // Moves the records in the logs into table files, which cannot have a torn tail.
  absl::Status Flush(bool wait = true);
  // The first error from RocksDB's background threads, or OK. After an error, RocksDB refuses
  // writes until the database is opened again.
  absl::Status BackgroundError() const;

  absl::StatusOr<Log> CurrentLog() const;
  std::string LogPath(uint64_t number) const;

  // The size of each dump, by id.
  absl::StatusOr<std::map<uint64_t, int64_t>> Dumps() const;
  absl::StatusOr<std::unique_ptr<DumpFile>> CreateDump(uint64_t id) const;
  // Durably adds closed dumps to the database: either all of them or none.
  absl::Status Publish(absl::Span<const std::unique_ptr<DumpFile>> files);
  absl::Status DeleteDumps(absl::Span<const uint64_t> ids);

 private:
  struct State;

  const std::unique_ptr<State> state_;
};

}  // namespace tensoryard::storage
