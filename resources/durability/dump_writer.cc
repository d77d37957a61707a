#include "resources/durability/dump_writer.h"

#include "resources/durability/record.h"

namespace tensoryard {
namespace {

// Small enough that reading a page holds the resource's shared lock for only tens of microseconds.
constexpr int64_t kPageBytes = 256 << 10;

}  // namespace

std::optional<Entry> DumpWriter::PendingResource::Lock() const {
  std::shared_ptr<Resource> resource = resource_.lock();
  if (resource == nullptr) return std::nullopt;
  return Entry{handle_, std::move(resource), destination_};
}

absl::Status DumpWriter::WriteBinding(const Entry& entry, uint64_t position, uint64_t dump,
                                      uint64_t spool, storage::ByteSink& sink) const {
  RecordBuilder record(budget_, entry.handle.container);
  record.header().set_spool(spool);
  storage::Binding& binding = record.AddBinding(entry, /*creates=*/true);
  binding.set_position(position);
  binding.set_dump(dump);
  return record.WriteTo(sink);
}

absl::StatusOr<uint64_t> DumpWriter::WriteTiered(const Entry& entry, const Resource::Saving& saving,
                                                 uint64_t spool, storage::ByteSink& sink) const {
  TY_ASSIGN_OR_RETURN(const Resource::DiskRows saved,
                      entry.resource->Named(saving.finish(on_page_)));
  RecordBuilder record(budget_, entry.handle.container);
  record.header().set_spool(spool);
  storage::Binding& binding = record.AddBinding(entry, /*creates=*/true);
  binding.set_position(saving.start.position);
  binding.mutable_disk_rows()->set_folder(saved.folder);
  binding.mutable_disk_rows()->set_spill_count(saved.spill_count);
  binding.mutable_disk_rows()->set_service_nanos(saved.service_nanos);
  TY_RETURN_IF_ERROR(record.WriteTo(sink));
  return saved.folder;
}

absl::Status DumpWriter::WritePages(std::optional<Entry> entry,
                                    const Resource::PageReader& next_page,
                                    storage::ByteSink& sink) const {
  // A daemon at its memory limit must still be able to take a checkpoint.
  const Allocator allocator = {.budget = &budget_, .overdraw = true};
  for (const PendingResource pending(*entry); entry; entry = pending.Lock()) {
    TY_ASSIGN_OR_RETURN(const std::optional<Encoded> page, next_page(kPageBytes, allocator));
    if (!page) break;
    RecordBuilder record(budget_);
    record.AddChange(entry->resource->generation(), *page);
    entry.reset();
    TY_RETURN_IF_ERROR(record.WriteTo(sink));
    int64_t bytes = 0;
    for (const Tensor& tensor : page->tensors) bytes += tensor.HeldBytes();
    TY_RETURN_IF_ERROR(on_page_(bytes));
  }
  return absl::OkStatus();
}

absl::Status WriteSettings(const Catalog& catalog, MemoryBudget& budget, storage::ByteSink& sink) {
  for (const auto& [container, settings] : catalog.ListSettings()) {
    RecordBuilder record(budget, container);
    record.header().mutable_settings()->set_durability(ToProto(settings.durability));
    TY_RETURN_IF_ERROR(record.WriteTo(sink));
  }
  return absl::OkStatus();
}

absl::Status WriteReceipts(absl::Span<const Receipt> receipts, MemoryBudget& budget,
                           storage::ByteSink& sink) {
  for (const Receipt& receipt : receipts) {
    RecordBuilder record(budget);
    record.AddReceipt(receipt);
    TY_RETURN_IF_ERROR(record.WriteTo(sink));
  }
  return absl::OkStatus();
}

}  // namespace tensoryard
