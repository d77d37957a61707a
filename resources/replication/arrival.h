#pragma once

#include <memory>

#include "resources/durability/effect_stream.h"
#include "resources/durability/store.h"

namespace tensoryard {

// Takes in the slots that another shard is handing over. All goes through the committer, so it is
// journaled and reaches the standbys. It stays unseen only because this shard does not serve those
// slots yet; if the move fails, RemoveAllBut must follow. For one thread, and its methods block.
class Arrival {
 public:
  // A shard that `is_new`, having no slots, also takes the other's settings.
  static std::unique_ptr<Arrival> Begin(Store& store, const HashSlotSet& slots, bool is_new);
  virtual ~Arrival() = default;

  // Reads what WriteHashSlots has written.
  virtual absl::Status Load(storage::ByteSource& snapshot) = 0;
  // Passes over what concerns other slots.
  virtual absl::Status Apply(absl::Span<const EffectStream::ItemPtr> items) = 0;
  // Reads what WriteLedger has written after the last item, and gives the resources their names.
  virtual absl::Status Finish(storage::ByteSource& ledger) = 0;
};

}  // namespace tensoryard
