// The files that hold the journal's records.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "base/mutex.h"
#include "storage/byte_stream.h"
#include "storage/data_folder.h"
#include "storage/database.h"
#include "storage/file.h"

namespace tensoryard::storage {

// Stores the journal's records one after another in files called *segments*. A record goes from the
// caller's memory to the kernel in one copy, and is never written again.
//
// A segment is named after the position of its first record. It holds the records from there up to
// the first of the next segment; whatever follows those in the file is void. So starting a segment
// also discards a torn tail. Records before the first segment are in the Database, where formats 1
// and 2 kept them. docs/formats.md describes the bytes.
//
// Thread-safe, except that only one thread at a time may call the methods that write: Append,
// Pad, StartSegment, Restart and end. Calls block on the disk.
class JournalFiles {
 public:
  struct Record {
    uint64_t position = 0;
    absl::Span<const absl::string_view> pieces;
  };

  // The end of what has been written: a segment's first position, and its size.
  struct End {
    uint64_t segment = 0;
    int64_t bytes = 0;
  };

  // Reads records in order. For one thread at a time.
  class Reader {
   public:
    // `files` must outlive the reader.
    Reader(const JournalFiles& files, uint64_t first) : files_(files), next_(first) {}

    // Returns a source for the next record, which is valid until the next call. Its reads give
    // NOT_FOUND if the record is missing, incomplete or fails its checksum.
    std::unique_ptr<ByteSource> Next();

   private:
    struct Chunk {
      uint64_t position = 0;
      bool is_last = false;
      absl::string_view bytes;
    };

    // Returns the next chunk of the record at `position`, passing over earlier records.
    absl::StatusOr<Chunk> ReadChunkOf(uint64_t position, uint64_t segment);
    absl::StatusOr<Chunk> ReadChunk();
    absl::StatusOr<Chunk> ParseChunk();
    // Returns the next `count` bytes of the segment, without consuming them.
    absl::StatusOr<absl::string_view> Peek(size_t count);

    const JournalFiles& files_;
    uint64_t next_;
    uint64_t segment_ = 0;  // The one that `file_` is, or 0.
    File file_;
    int64_t offset_ = 0;
    std::string buffer_;
    absl::string_view buffered_;  // The part of `buffer_` that has the bytes from `offset_` on.
  };

  // Lists the segments. Changes no file. The references must outlive the object.
  JournalFiles(const DataFolder& folder, Database& database);

  // Makes the journal end at position `last`, and starts a segment after it. The records from
  // `first` on are written anew and synced, since a failed sync may have left them only in the
  // kernel's cache. Those at the `failed` positions become empty. Returns false if one is missing.
  absl::StatusOr<bool> Restart(uint64_t first, uint64_t last, absl::Span<const uint64_t> failed);

  // Writes the records to the kernel without syncing. Readers see them at once.
  absl::Status Append(absl::Span<const Record> records);
  // Writes zeros ahead of the records, unless enough are there. A sync of small records that
  // overwrite them need not store the file's size, which saves one of its two writes to the disk.
  void Pad();
  // Makes the record at `position`, which must be the next, the first of a segment.
  absl::Status StartSegment(uint64_t position);
  End end() const { return {current_->first, current_->bytes}; }
  absl::Status Sync();
  // The same before Restart, for what an earlier daemon has written.
  absl::Status SyncEverySegment() const;

  // Deletes the files that hold only records up to `position`.
  absl::Status Trim(uint64_t position);

  std::string PathOf(uint64_t segment) const;
  // For error messages: the path of the file that should hold `position`.
  std::string FileOf(uint64_t position) const;

 private:
  struct Segment {
    uint64_t first = 0;
    File file;
    int64_t bytes = 0;
    int64_t padded_bytes = 0;  // Where the zeros of the last Pad end.
  };
  class Writer;

  // The first position of the segment that holds `position`, if one does.
  std::optional<uint64_t> SegmentOf(uint64_t position) const;
  absl::StatusOr<bool> Rewrite(uint64_t first, uint64_t last, absl::Span<const uint64_t> failed);
  absl::Status Remove(uint64_t segment);
  absl::Status SyncFolder() const;

  const DataFolder& folder_;
  Database& database_;
  mutable Mutex mu_;
  std::set<uint64_t> segments_ ABSL_GUARDED_BY(mu_);
  std::shared_ptr<Segment> current_;  // Changed only under mu_, and by the thread that writes.
  // The segments that have been ended since the last sync. Their successors' names are unsynced.
  std::vector<std::shared_ptr<Segment>> ended_ ABSL_GUARDED_BY(mu_);
};

}  // namespace tensoryard::storage
