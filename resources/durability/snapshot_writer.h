#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "resources/catalog.h"
#include "storage/byte_stream.h"

namespace tensoryard {

// Writes resources out as records, a page at a time, for a checkpoint or a backup.
class SnapshotWriter {
 public:
  // `on_page` gets the size of each page, and can stop the work.
  SnapshotWriter(MemoryBudget& budget, std::function<absl::Status(int64_t bytes)> on_page)
      : budget_(budget), on_page_(std::move(on_page)) {}

  // A resource that is still to be written. This does not keep it alive: if it is deleted, its
  // memory comes back at once, and the journal tells of its end.
  class Subject {
   public:
    explicit Subject(const Entry& entry)
        : handle_(entry.handle), destination_(entry.destination), resource_(entry.resource) {}

    const std::string& container() const { return handle_.container; }
    std::optional<Entry> Lock() const;

   private:
    Handle handle_;
    std::optional<Handle> destination_;
    std::weak_ptr<Resource> resource_;
  };

  static std::vector<Subject> SubjectsOf(const std::vector<EntryPtr>& entries);

  // The record that creates the resource. Its pages hold the journal through `position`, and are
  // in the checkpoint's snapshot `snapshot`, or follow if that is 0.
  absl::Status WriteBinding(const Entry& entry, uint64_t position, uint64_t snapshot,
                            uint64_t spool, storage::ByteSink& sink) const;
  // Takes the entry that the snapshot was started under, and lets go of it after the first page.
  // Without that page, the journal might not fit what is stored.
  absl::Status WritePages(std::optional<Entry> entry, const Resource::PageReader& next_page,
                          storage::ByteSink& sink) const;

 private:
  MemoryBudget& budget_;
  const std::function<absl::Status(int64_t)> on_page_;
};

// A record for each container that has settings, and one for each receipt.
absl::Status WriteSettings(const Catalog& catalog, MemoryBudget& budget, storage::ByteSink& sink);
absl::Status WriteReceipts(absl::Span<const Receipt> receipts, MemoryBudget& budget,
                           storage::ByteSink& sink);

}  // namespace tensoryard
