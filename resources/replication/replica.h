#pragma once

#include <memory>

#include "resources/durability/effect_stream.h"
#include "resources/durability/store.h"

namespace tensoryard {

// Makes a store a copy of a primary's, and keeps it so. It lasts from the start of one copy until
// the next, or until the daemon is promoted. For one thread at a time, and its methods block.
//
// Nothing else may write to shared state meanwhile.
class Replica {
 public:
  // Drops all that the store holds. The snapshot that is to come holds the stream through `start`.
  static absl::StatusOr<std::unique_ptr<Replica>> Begin(Store& store, StreamPosition start);
  virtual ~Replica() = default;

  // Reads what WriteEverything has written.
  virtual absl::Status Load(storage::ByteSource& snapshot) = 0;
  // The copy comes into the catalog once it has the items through this number.
  virtual absl::Status ExpectWholeAt(uint64_t sequence) = 0;
  // The next items. A refusal by the disk or for memory changes nothing more.
  virtual absl::Status Apply(absl::Span<const EffectStream::ItemPtr> items) = 0;

  // Whether the store is as the primary's was at the stream's position.
  virtual bool is_whole() const = 0;
  // Whether a checkpoint has it too. That is tried again until it succeeds.
  virtual bool IsStored() = 0;
};

// Those of a history that has ended, which belonged to calls to its primary.
void DropPrivateDrafts(ResourceManager& manager);

}  // namespace tensoryard
