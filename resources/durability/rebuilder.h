#pragma once

#include <cstdint>
#include <memory>

#include "absl/container/flat_hash_map.h"
#include "resources/durability/record.h"
#include "resources/resource.h"

namespace tensoryard {

// Rebuilds resources from snapshots and the journal after them. Recovery, a restore, a standby and
// a move differ only in how they make and change a resource.
//
// A snapshot is taken while writes go on, so the journal repeats some of what it holds, and can
// speak of generations that were gone before their turn came. Both are passed over.
class Rebuilder {
 public:
  virtual ~Rebuilder() = default;

 protected:
  struct Generation {
    std::shared_ptr<Resource> resource;
    uint64_t incarnation = 0;  // 0 for a draft.
    uint64_t position = 0;     // Its snapshot holds the journal through here.
    uint64_t spool = 0;        // Of the record that created it.
    Handle draft;              // Its name as a draft, if it belongs to a commit.
  };

  explicit Rebuilder(const Allocator& allocator) : allocator_(allocator) {}

  // Plays the drops, bindings and changes of a record. `position` is 0 within a snapshot.
  absl::Status Play(Record& record, uint64_t position);

  // DATA_LOSS if two generations that are not drafts have one name.
  absl::Status CheckNames() const;

  // Its place in the catalog. A draft that belongs to no commit goes into `draft_scope`.
  absl::StatusOr<EntryPtr> EntryOf(const Generation& generation, uint64_t draft_scope) const;
  // Applies a stored effect at once, and gives its Effect::repeated_bytes. For while nothing else
  // writes.
  absl::StatusOr<int64_t> Replay(Resource& resource, const Encoded& effect,
                                 uint64_t position) const;

  // Null passes the generation over.
  virtual absl::StatusOr<std::shared_ptr<Resource>> Create(const Handle& handle,
                                                           const storage::Binding& binding,
                                                           const Encoded& spec) = 0;
  virtual absl::Status Apply(const std::shared_ptr<Resource>& resource, Encoded effect,
                             uint64_t position) = 0;
  virtual void Drop(const Resource& /*resource*/) {}

  const Allocator allocator_;
  absl::flat_hash_map<uint64_t, Generation> generations_;

 private:
  // A resource may keep the effect's tensors as they are.
  absl::Status ChargeTo(absl::string_view container, Encoded& effect) const;
  absl::Status Bind(Record& record, const storage::Binding& binding);
};

}  // namespace tensoryard
