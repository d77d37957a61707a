// The standby's side of replication.
#pragma once

#include <memory>

#include "resources/durability/effect_stream.h"
#include "resources/durability/store.h"

namespace tensoryard {

// Makes a standby's Store a copy of its primary's, and keeps it current by applying stream items.
//
// A *full copy* replaces everything with a snapshot. A *memory copy* replaces only the `memory`
// containers, which a restart loses. A snapshot is *whole* once the items through its end have been
// applied, and only then do its resources enter the catalog.
//
// A Replica lasts until the next full copy begins or the daemon is promoted, and nothing else may
// write to shared state meanwhile. Use it from one thread at a time. Its methods block.
class Replica {
 public:
  // Continues from the stream's position, keeping all that the store holds.
  static std::unique_ptr<Replica> Resume(Store& store);
  // Starts a full copy, and drops all that the store holds. The coming snapshot includes the stream
  // through `start`.
  static absl::StatusOr<std::unique_ptr<Replica>> BeginCopy(Store& store, StreamPosition start);

  virtual ~Replica() = default;

  // Starts a memory copy, and drops only the `memory` containers. The coming snapshot includes
  // their changes through sequence number `through`, and the items resume after `start`.
  virtual void BeginMemoryCopy(StreamPosition start, uint64_t through) = 0;
  // Reads the output of WriteEverything or WriteMemoryContainers.
  virtual absl::Status Load(storage::ByteSource& snapshot) = 0;
  // Declares that the snapshot is whole once the items through `sequence` have been applied.
  virtual absl::Status ExpectWholeAt(uint64_t sequence) = 0;
  // Journals and applies the next items. If the disk or the memory budget refuses an item, nothing
  // further changes.
  virtual absl::Status Apply(absl::Span<const EffectStream::ItemPtr> items) = 0;
  // Drops a snapshot that is not whole yet. Call it when the primary's items have stopped coming.
  virtual void Interrupt() = 0;

  // Whether the stored containers are as the primary's were at the stream's position.
  virtual bool is_whole() const = 0;
  // False after an item that cannot be applied, so that a full copy is needed.
  virtual bool can_go_on() const = 0;
  // Whether the data folder holds the whole copy too. That needs a checkpoint, which is retried
  // until it succeeds. Meanwhile this returns the checkpoint's last error, if any.
  virtual absl::StatusOr<bool> IsStored() = 0;
};

// Drops the drafts that belonged to client calls to the primary of a term that has ended.
void DropPrivateDrafts(ResourceManager& manager);

}  // namespace tensoryard
