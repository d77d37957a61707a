// Dumps that one daemon sends to another, for a standby or a move. They are records, as in a
// checkpoint, and are taken while writes continue. The receiver makes a dump consistent by
// applying the stream's items from before the dump began until it ended.
#pragma once

#include <memory>

#include "resources/durability/effect_stream.h"
#include "resources/durability/store.h"

namespace tensoryard {

// Opens a reader at the end of the stream, and blocks until all earlier groups are applied. A
// dump that starts afterwards, together with the reader's items, misses no write.
absl::StatusOr<std::unique_ptr<EffectStream::Reader>> OpenReaderForCopy(Store& store);

// The resources and drafts of the `memory` containers.
std::vector<EntryPtr> MemoryEntries(const Catalog& catalog);
// A fingerprint of which containers are at `memory`. Never 0.
uint64_t MemoryContainersFingerprint(const Catalog& catalog);

// A hash of the shared resources' contents, whatever the order of their rows. It reads them all.
absl::StatusOr<uint64_t> ContentsFingerprint(ResourceManager& manager);

// For a standby whose data folder is current: writes the receipts and the `memory` containers.
absl::Status WriteMemoryContainers(ResourceManager& manager, storage::ByteSink& sink);
// For a standby's full copy: writes the settings, receipts, resources and drafts.
absl::Status WriteEverything(ResourceManager& manager, storage::ByteSink& sink);

// For a move: writes the settings, the resources whose names hash to `hash_slots`, and each sharded
// table's rows in those hash slots.
absl::Status WriteHashSlots(ResourceManager& manager, const HashSlotSet& hash_slots,
                            storage::ByteSink& sink);

absl::Status WriteLedger(ResourceManager& manager, storage::ByteSink& sink);

}  // namespace tensoryard
