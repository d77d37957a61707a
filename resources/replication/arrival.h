// The receiving side of a move of hash slots between shards.
#pragma once

#include <memory>

#include "resources/durability/effect_stream.h"
#include "resources/durability/store.h"

namespace tensoryard {

// Takes in the hash slots that another shard is handing over. Call Load with the sender's dump,
// Apply with the stream items that follow it, and then Finish.
//
// All writes go through the Committer, so they are journaled and reach this shard's standbys.
// All that hides the rows from clients is that this shard does not serve their hash slots yet. If
// the move fails, the caller must clean up with RemoveAllBut.
//
// Use it from one thread. Its methods block.
class Arrival {
 public:
  // A shard that `is_new`, meaning that it has no hash slots, also takes the sender's container
  // settings.
  static std::unique_ptr<Arrival> Begin(Store& store, const HashSlotSet& hash_slots, bool is_new);
  virtual ~Arrival() = default;

  // Reads the output of WriteHashSlots.
  virtual absl::Status Load(storage::ByteSource& dump) = 0;
  // Applies the sender's stream items, skipping changes in other hash slots.
  virtual absl::Status Apply(absl::Span<const EffectStream::ItemPtr> items) = 0;
  // Waits for the pending writes, and gives the unsharded resources their names. Then reads the
  // sender's receipts from `ledger` and commits them here. `ledger` is the output of WriteLedger
  // after the last item.
  virtual absl::Status Finish(storage::ByteSource& ledger) = 0;
};

}  // namespace tensoryard
