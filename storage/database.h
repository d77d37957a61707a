// The RocksDB database that stores the checkpoints' dumps.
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

// Stores two sets of numbered byte strings of any size in RocksDB: the checkpoints' dumps, numbered
// by id, and the journal's records of formats 1 and 2, numbered by position, which it only reads.
//
// Numbers only rise, so no two files overlap and RocksDB never rewrites one. Space is reclaimed by
// deleting whole files.
//
// Thread-safe. Calls block on the disk. A full disk is RESOURCE_EXHAUSTED, and damage is DATA_LOSS.
class Database {
 public:
  enum class Set { kJournal, kDumps };

  static absl::Status Create(const std::string& path);

  // The database starts out closed.
  explicit Database(std::string path);
  ~Database();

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

  // Frees the files of the journal's records.
  absl::Status DropJournal();
  // The first error from RocksDB's background threads, or OK. After an error, RocksDB refuses
  // writes until the database is opened again.
  absl::Status BackgroundError() const;

  // The path of one of RocksDB's write-ahead logs.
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
