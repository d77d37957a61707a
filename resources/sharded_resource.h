#pragma once

#include <memory>

#include "resources/resource.h"
#include "wire/hash_slots.h"

namespace tensoryard {

// A resource whose rows are spread over a cluster's shards by hash slot, as seen by the code that
// moves, copies and restores it. Each shard has one *piece*: a resource of the same name and spec
// that holds the rows in that shard's hash slots. Resource::sharded gives this interface, which
// lives as long as its resource. Thread-safe.
class ShardedResource {
 public:
  // A random id, never 0, that the pieces of one creation or import share.
  virtual uint64_t edition() const = 0;
  // An empty resource with the same name and spec, but for the edition.
  virtual absl::StatusOr<std::shared_ptr<Resource>> NewEdition(uint64_t edition) const = 0;

  // The number of rows in `hash_slots`.
  virtual int64_t SizeIn(const HashSlotSet& hash_slots) const = 0;
  // Like Resource::StartDump, but the pages only add the rows in `hash_slots`.
  virtual Resource::Dump StartDumpOf(const HashSlotSet& hash_slots) const = 0;
  // A write that removes the rows that one page of such a dump has.
  virtual absl::StatusOr<Write> RemoveRowsOf(const Encoded& page) = 0;
  // Cuts a stored effect down to the rows in `hash_slots`. With `merges`, an effect that
  // replaces all rows only adds its own, so that the rows of other hash slots survive.
  virtual absl::StatusOr<Encoded> Restrict(Encoded effect, const HashSlotSet& hash_slots,
                                           bool merges, const Allocator& allocator) const = 0;

 protected:
  ~ShardedResource() = default;
};

}  // namespace tensoryard
