#include "resources/replication/copy.h"

#include <xxhash.h>

#include "resources/durability/dump_writer.h"
#include "resources/durability/record.h"
#include "resources/sharded_resource.h"
#include "resources/table/rows/key_format.h"
#include "resources/table/table.h"

namespace tensoryard {
namespace {

// If `hash_slots` is set, writes only the resources and rows in those hash slots.
absl::Status WriteResources(ResourceManager& manager, std::vector<EntryPtr> entries,
                            const std::optional<HashSlotSet>& hash_slots, storage::ByteSink& sink) {
  const DumpWriter writer(manager.budget(), [](int64_t) { return absl::OkStatus(); });
  const auto resources = DumpWriter::PendingResourcesOf(std::exchange(entries, {}));
  for (const auto& pending : resources) {
    std::optional<Entry> entry = pending.Lock();
    if (!entry) continue;
    const ShardedResource* piece = hash_slots ? entry->resource->sharded() : nullptr;
    if (hash_slots && piece == nullptr && !(*hash_slots)[HashSlotOfName(entry->resource->handle())])
      continue;
    const Resource::Dump dump =
        piece != nullptr ? piece->StartDumpOf(*hash_slots) : entry->resource->StartDump();
    TY_RETURN_IF_ERROR(writer.WriteBinding(*entry, dump.start.sequence, 0, 0, sink));
    TY_RETURN_IF_ERROR(writer.WritePages(std::move(entry), dump.next_page, sink));
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<std::unique_ptr<EffectStream::Reader>> OpenReaderForCopy(Store& store) {
  store.stream()->ExpectReader();
  store.manager().committer().Drain();
  std::unique_ptr<EffectStream::Reader> reader = store.stream()->OpenReader();
  if (reader == nullptr) return absl::UnavailableError("this daemon is not its shard's primary");
  store.manager().committer().Drain();
  return reader;
}

uint64_t MemoryContainersFingerprint(const Catalog& catalog) {
  const bool is_default = catalog.default_durability() == Durability::kMemory;
  std::string exceptions = is_default ? "memory" : "stored";
  for (const auto& [container, settings] : catalog.ListSettings()) {
    if ((catalog.DurabilityOf(container) == Durability::kMemory) != is_default)
      absl::StrAppend(&exceptions, " ", container);
  }
  return XXH3_64bits(exceptions.data(), exceptions.size()) | 1;
}

absl::StatusOr<uint64_t> ContentsFingerprint(ResourceManager& manager) {
  const Allocator allocator = {.budget = &manager.budget(), .overdraw = true};
  uint64_t sum = 0;
  for (const EntryPtr& entry : manager.catalog().SharedEntries("")) {
    const std::string name = absl::StrCat(entry->handle.container, "/", entry->handle.name);
    const uint64_t seed = XXH3_64bits(name.data(), name.size());
    sum += seed;
    for (const Resource::Dump dump = entry->resource->StartDump();;) {
      TY_ASSIGN_OR_RETURN(const auto page, dump.next_page(kMaxInlineBytes, allocator));
      if (!page) break;
      if (entry->handle.kind == Table::kKind && Table::IsUsage(*page)) continue;
      for (const Tensor& tensor : page->tensors) {
        if (tensor.size() == 0) continue;
        const KeyFormat rows(tensor.dtype(),
                             tensor.rank() > 0 ? tensor.size() / tensor.shape()[0] : 1);
        for (int64_t i = 0; i < rows.Count(tensor); ++i) sum += rows.Hash(rows.At(tensor, i), seed);
      }
    }
  }
  return sum | 1;
}

absl::Status WriteMemoryContainers(ResourceManager& manager, storage::ByteSink& sink) {
  TY_RETURN_IF_ERROR(WriteLedger(manager, sink));
  return WriteResources(manager, MemoryEntries(manager.catalog()), std::nullopt, sink);
}

std::vector<EntryPtr> MemoryEntries(const Catalog& catalog) {
  std::vector<EntryPtr> entries = catalog.SharedEntries("");
  std::erase_if(entries, [&](const EntryPtr& entry) {
    return catalog.DurabilityOf(entry->handle.container) != Durability::kMemory;
  });
  return entries;
}

absl::Status WriteEverything(ResourceManager& manager, storage::ByteSink& sink) {
  TY_RETURN_IF_ERROR(WriteSettings(manager.catalog(), manager.budget(), sink));
  TY_RETURN_IF_ERROR(WriteLedger(manager, sink));
  return WriteResources(manager, manager.catalog().SharedEntries(""), std::nullopt, sink);
}

absl::Status WriteHashSlots(ResourceManager& manager, const HashSlotSet& hash_slots,
                            storage::ByteSink& sink) {
  TY_RETURN_IF_ERROR(WriteSettings(manager.catalog(), manager.budget(), sink));
  return WriteResources(manager, manager.catalog().SharedEntries(""), hash_slots, sink);
}

absl::Status WriteLedger(ResourceManager& manager, storage::ByteSink& sink) {
  const RequestLedger::Contents ledger = manager.ledger().contents();
  RecordBuilder first(manager.budget());
  NoteForgotten(ledger, *first.header().mutable_start());
  TY_RETURN_IF_ERROR(first.WriteTo(sink));
  return WriteReceipts(ledger.receipts, manager.budget(), sink);
}

}  // namespace tensoryard
