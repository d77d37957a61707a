// The journal's mark: a note of how far the journal has got, kept beside it. It lets recovery tell
// unsynced records that a power cut took (a torn tail, which is allowed) from damage.
#pragma once

#include <cstdint>
#include <string>

#include "absl/status/statusor.h"
#include "storage/data_folder.h"
#include "storage/journal_files.h"

namespace tensoryard::storage {

// The mark is written after the records that it describes. A stale mark therefore claims fewer
// records than exist, which is safe.
struct JournalMark {
  // One line of a fixed length within one sector, so that it can be overwritten in place.
  std::string Encode() const;

  uint64_t written = 0;   // The last record that reached the kernel.
  uint64_t synced = 0;    // The last record that reached the disk.
  JournalFiles::End end;  // Just after record `written`.
};

// Compares the mark with a journal that can be read through position `last` and no further. If the
// journal is whole or has only a torn tail, returns the last position known to be synced. Otherwise
// DATA_LOSS. Returns 0 for a folder that has no mark.
absl::StatusOr<uint64_t> CheckJournalEnd(const DataFolder& folder, const Database& database,
                                         const JournalFiles& files, uint64_t last);

}  // namespace tensoryard::storage
