#pragma once

#include <memory>

#include "resources/durability/effect_stream.h"
#include "resources/durability/store.h"

namespace tensoryard {

// Makes a store a copy of a primary's, and keeps it so. It lasts until the next full copy begins,
// or until the daemon is promoted. For one thread at a time, and its methods block.
//
// Nothing else may write to shared state meanwhile.
class Replica {
 public:
  // Goes on from the stream's position, with all that the store holds.
  static std::unique_ptr<Replica> Resume(Store& store);
  // Drops all that the store holds. The snapshot that is to come holds the stream through `start`.
  static absl::StatusOr<std::unique_ptr<Replica>> BeginCopy(Store& store, StreamPosition start);

  virtual ~Replica() = default;

  // Drops the `memory` containers alone. The snapshot that is to come holds those through the
  // number `through`, and the items that follow it come after `start`.
  virtual void BeginMemoryCopy(StreamPosition start, uint64_t through) = 0;
  // Reads what WriteEverything or WriteMemoryContainers has written.
  virtual absl::Status Load(storage::ByteSource& snapshot) = 0;
  // The snapshot's resources come into the catalog once it has the items through this number.
  virtual absl::Status ExpectWholeAt(uint64_t sequence) = 0;
  // The next items. A refusal by the disk or for memory changes nothing more.
  virtual absl::Status Apply(absl::Span<const EffectStream::ItemPtr> items) = 0;
  // Drops a snapshot that has not become whole. For when the items have stopped coming.
  virtual void Interrupt() = 0;

  // Whether the stored containers are as the primary's were at the stream's position.
  virtual bool is_whole() const = 0;
  // False once it has met an item that only a full copy can take it past.
  virtual bool can_go_on() const = 0;
  // Whether the data folder has the whole copy too. That takes a checkpoint, which is tried again
  // until it succeeds, and whose last failure this gives.
  virtual absl::StatusOr<bool> IsStored() = 0;
};

// Those of a term that has ended, which belonged to calls to its primary.
void DropPrivateDrafts(ResourceManager& manager);

}  // namespace tensoryard
