// Snapshots for another daemon. They are records, as in a checkpoint, taken while writes go on.
// The stream's items from before the snapshot began until it ended make them agree.
#pragma once

#include <memory>

#include "resources/durability/effect_stream.h"
#include "resources/durability/store.h"

namespace tensoryard {

// A reader of what comes next, once all before it has been applied. Blocks.
absl::StatusOr<std::unique_ptr<EffectStream::Reader>> OpenReaderForCopy(Store& store);

// The resources and drafts of the `memory` containers.
std::vector<EntryPtr> MemoryEntries(const Catalog& catalog);
// A fingerprint of which containers are at `memory`. Never 0.
uint64_t MemoryContainersFingerprint(const Catalog& catalog);

// A hash of the shared resources' contents, whatever the order of their rows. It reads them all.
absl::StatusOr<uint64_t> ContentsFingerprint(ResourceManager& manager);

// For a standby that has its data folder: receipts, and what `memory` containers hold.
absl::Status WriteMemoryContainers(ResourceManager& manager, storage::ByteSink& sink);
// For a standby: settings, receipts, resources and drafts.
absl::Status WriteEverything(ResourceManager& manager, storage::ByteSink& sink);

// For a move: settings, the resources in these slots, and their rows of each sharded table.
absl::Status WriteHashSlots(ResourceManager& manager, const HashSlotSet& slots,
                            storage::ByteSink& sink);

absl::Status WriteLedger(ResourceManager& manager, storage::ByteSink& sink);

}  // namespace tensoryard
