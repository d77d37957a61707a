// The RocksDB database in which one tiered table keeps its rows.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/strings/string_view.h"
#include "absl/types/span.h"
#include "storage/disk_tier.h"

namespace tensoryard::storage {

// An ordered map of byte strings on disk. Each Write becomes one table file, so the database has
// neither a log nor a memtable. In memory it keeps only each file's index and Bloom filter.
//
// Thread-safe, but Writes must come one at a time. Calls block on the disk. A full disk is
// RESOURCE_EXHAUSTED, and damage is DATA_LOSS.
class ColdRows {
 public:
  struct Entry {
    absl::string_view key;
    std::optional<absl::string_view> value;  // Nullopt removes the key.
  };

  struct Sizes {
    int64_t entry = 0;  // The usual bytes of a key and its value.
    int64_t write = 0;  // The usual bytes of a Write.
  };

  // Starts out empty, and makes the folder `id` at the first Write.
  ColdRows(DiskTier& tier, uint64_t id);
  // Does not block: the database closes in the background.
  ~ColdRows();

  uint64_t id() const;
  // Opens the folder that an earlier daemon has written, without changing it.
  absl::Status OpenExisting();
  bool has_folder() const;

  // Calls `found(i, value)` for each of `keys` that is here. `keys` must be sorted.
  absl::Status Read(absl::Span<const absl::string_view> keys,
                    absl::FunctionRef<void(size_t, absl::string_view)> found) const;
  // Calls `visit(key, value)` for the keys from `begin` up to `end` in order, until it returns
  // false. It must not use this object.
  absl::Status Scan(absl::string_view begin, absl::string_view end,
                    absl::FunctionRef<bool(absl::string_view, absl::string_view)> visit) const;

  // Durably stores all `entries` or none. Their keys must be sorted and distinct. After an error it
  // is unknown which of the two has happened. Waits while RocksDB's compactions are far behind.
  absl::Status Write(absl::Span<const Entry> entries, Sizes sizes);
  // Rewrites the files in the background if they take much more room than `count` entries of
  // `bytes` in all need.
  void ShrinkTo(int64_t count, int64_t bytes);

  int64_t disk_bytes() const;
  // What the indexes and filters of the files that have been opened take.
  int64_t memory_bytes() const;

 private:
  class Folder;

  std::shared_ptr<Folder> folder_;
};

}  // namespace tensoryard::storage
