// The standby's side of replication.
#pragma once

#include <memory>

#include "resources/durability/effect_stream.h"
#include "resources/durability/store.h"

namespace tensoryard {

// Makes a standby's Store a copy of its primary's, and keeps it current by applying stream items.
//
// A *full copy* replaces everything with a dump. A *memory copy* replaces only the `memory`
// containers, which a restart loses. A dump is *whole* once the items through its end have been
// applied, and only then do its resources enter the catalog.
//
// A Replica lasts until the next full copy begins or the daemon is promoted, and nothing else may
// write to shared state meanwhile. Use it from one thread at a time. Its methods block.
class Replica {
 public:
  // Continues from the stream's position, keeping all that the store holds.
  static std::unique_ptr<Replica> Resume(Store& store);
  // Starts a full copy, and drops all that the store holds. The coming dump includes the stream
  // through `start`.
  static absl::StatusOr<std::unique_ptr<Replica>> BeginCopy(Store& store, StreamPosition start);

  virtual ~Replica() = default;

  // Starts a memory copy, and drops only the `memory` containers. Items resume after `start`. The
  // coming dump already has the `memory` changes through sequence number `through`, so those
  // are skipped.
  virtual void BeginMemoryCopy(StreamPosition start, uint64_t through) = 0;
  // Reads the output of WriteEverything or WriteMemoryContainers.
  virtual absl::Status Load(storage::ByteSource& dump) = 0;
  // Declares that the dump is whole once the items through `sequence` have been applied.
  virtual absl::Status ExpectWholeAt(uint64_t sequence) = 0;
  // Journals and applies the next items. If the disk or the memory budget refuses an item, nothing
  // further changes.
  virtual absl::Status Apply(absl::Span<const EffectStream::ItemPtr> items) = 0;
  // Drops a dump that is not whole yet. Call it when the primary's items have stopped coming.
  virtual void Interrupt() = 0;

  // Whether the `journal` and `sync` containers are as the primary's were at the stream's position.
  virtual bool is_whole() const = 0;
  // False after an item that cannot be applied, so that a full copy is needed.
  virtual bool can_go_on() const = 0;
  // Whether the data folder holds the whole copy too. Poll it: a call starts the checkpoint that
  // this needs, or restarts one that has failed. Returns the last checkpoint's error until one
  // succeeds.
  virtual absl::StatusOr<bool> IsStored() = 0;
};

// Drops the drafts (hidden resources) of the imports that a former primary left unfinished.
void DropPrivateDrafts(ResourceManager& manager);

}  // namespace tensoryard
