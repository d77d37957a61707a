// Reads a snapshot in the form of a backup file, so that a rollback is an ordinary restore.
#pragma once

#include <memory>
#include <optional>
#include <string>

#include "resources/snapshots/snapshot_backend.h"
#include "storage/backup_file.h"

namespace tensoryard {

// Joins the records of a snapshot's files, and adds a first and a last record. The result names no
// durability, so that restoring it changes none. DATA_LOSS if a file is missing or damaged.
class SnapshotReader final : public storage::ByteSource {
 public:
  // `backend` and `budget` must outlive the reader.
  SnapshotReader(SnapshotBackend& backend, MemoryBudget& budget, storage::Snapshot snapshot)
      : backend_(backend), budget_(budget), snapshot_(std::move(snapshot)) {}

 private:
  absl::StatusOr<absl::string_view> NextChunk() override;
  // Writes the next few records to `frames_`, which passes them to `chunk_` once a frame is full.
  absl::Status Advance();

  SnapshotBackend& backend_;
  MemoryBudget& budget_;
  const storage::Snapshot snapshot_;
  std::string chunk_;
  storage::BackupWriter frames_{[this](const std::string& bytes) {
    chunk_ += bytes;
    return absl::OkStatus();
  }};
  int next_part_ = 0;
  std::unique_ptr<storage::ByteSource> file_;
  std::optional<storage::BackupReader> records_;  // Reads `file_`.
  bool has_ended_ = false;
};

}  // namespace tensoryard
