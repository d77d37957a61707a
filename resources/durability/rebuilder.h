// The common base of all code that turns stored records back into resources.
#pragma once

#include <cstdint>
#include <memory>

#include "absl/container/flat_hash_map.h"
#include "resources/durability/record.h"
#include "resources/resource.h"

namespace tensoryard {

// Rebuilds resources from dumps and the journal records after them. Recovery, a restore, a
// standby and a move are subclasses, which differ in how they create and change a resource.
//
// Records name a resource by its generation (see Resource). A *binding* in a record creates a
// generation or gives it a name, a *change* is one effect, and a *drop* deletes a generation.
//
// Dumps are taken while writes continue. So the journal repeats some changes that a dump
// already holds, and can mention generations that were deleted before the dump reached them.
// Play skips both. Not thread-safe.
class Rebuilder {
 public:
  virtual ~Rebuilder() = default;

 protected:
  struct Generation {
    std::shared_ptr<Resource> resource;
    uint64_t incarnation = 0;  // 0 for a draft.
    uint64_t position = 0;     // Its dump includes the journal through this position.
    uint64_t spool = 0;        // The spool of the record that created it, or 0.
    Handle draft;              // Its name as a draft, if it is in a commit scope.
  };

  explicit Rebuilder(const Allocator& allocator) : allocator_(allocator) {}

  // Plays the drops, bindings and changes of a record. `position` is 0 within a dump.
  absl::Status Play(Record& record, uint64_t position);

  // DATA_LOSS if two generations that are not drafts have one name.
  absl::Status CheckNames() const;

  // Makes the generation's catalog entry. A draft that is in no commit scope goes into
  // `draft_scope`.
  absl::StatusOr<EntryPtr> EntryOf(const Generation& generation, uint64_t draft_scope) const;
  // Applies a stored effect at once, without the log, and returns its Effect::repeated_bytes.
  // Nothing else may write meanwhile.
  absl::StatusOr<int64_t> Replay(Resource& resource, const Encoded& effect,
                                 uint64_t position) const;

  // Creates the resource for a binding. Returning null skips the generation and its changes.
  virtual absl::StatusOr<std::shared_ptr<Resource>> Create(const Handle& handle,
                                                           const storage::Binding& binding,
                                                           const Encoded& spec) = 0;
  virtual absl::Status Apply(const std::shared_ptr<Resource>& resource, Encoded effect,
                             uint64_t position) = 0;
  virtual void Drop(const Resource& /*resource*/) {}

  const Allocator allocator_;
  absl::flat_hash_map<uint64_t, Generation> generations_;

 private:
  // Charges the effect's tensors to `container`, because the resource may keep them without a copy.
  absl::Status ChargeTo(absl::string_view container, Encoded& effect) const;
  absl::Status Bind(Record& record, const storage::Binding& binding);
};

}  // namespace tensoryard
