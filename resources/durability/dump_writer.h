// Writes resources, settings and receipts as the records of a dump.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "resources/catalog.h"
#include "storage/byte_stream.h"

namespace tensoryard {

// Writes resources as records, a page at a time, for a checkpoint, a backup or another daemon.
class DumpWriter {
 public:
  // `on_page` is called with the size of each page written. An error from it stops the writing.
  DumpWriter(MemoryBudget& budget, std::function<absl::Status(int64_t bytes)> on_page)
      : budget_(budget), on_page_(std::move(on_page)) {}

  // A weak reference to a resource that is still to be written. If the resource is deleted first,
  // its memory is freed at once, and the journal records the deletion.
  class PendingResource {
   public:
    explicit PendingResource(const Entry& entry)
        : handle_(entry.handle), destination_(entry.destination), resource_(entry.resource) {}
    explicit PendingResource(const EntryPtr& entry) : PendingResource(*entry) {}

    const std::string& container() const { return handle_.container; }
    std::optional<Entry> Lock() const;

   private:
    Handle handle_;
    std::optional<Handle> destination_;
    std::weak_ptr<Resource> resource_;
  };

  static std::vector<PendingResource> PendingResourcesOf(const std::vector<EntryPtr>& entries) {
    return {entries.begin(), entries.end()};
  }

  // Writes the record that creates the resource. The resource's pages include the journal through
  // `position`. They are in the checkpoint's dump number `dump`, or follow this record if
  // that is 0.
  absl::Status WriteBinding(const Entry& entry, uint64_t position, uint64_t dump, uint64_t spool,
                            storage::ByteSink& sink) const;
  // Finishes `saving`, and writes the record that creates the resource with those rows. Returns the
  // id of their folder.
  absl::StatusOr<uint64_t> WriteTiered(const Entry& entry, const Resource::Saving& saving,
                                       uint64_t spool, storage::ByteSink& sink) const;
  // Writes the resource's pages, and stops early if it is deleted. `entry` must have been held
  // since the dump started, and is released after the first page: without that page, later
  // journal records might not apply to what is stored.
  absl::Status WritePages(std::optional<Entry> entry, const Resource::PageReader& next_page,
                          storage::ByteSink& sink) const;

 private:
  MemoryBudget& budget_;
  const std::function<absl::Status(int64_t)> on_page_;
};

// WriteSettings writes a record for each container that has settings, and WriteReceipts one for
// each receipt.
absl::Status WriteSettings(const Catalog& catalog, MemoryBudget& budget, storage::ByteSink& sink);
absl::Status WriteReceipts(absl::Span<const Receipt> receipts, MemoryBudget& budget,
                           storage::ByteSink& sink);

}  // namespace tensoryard
