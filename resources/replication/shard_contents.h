// Operations that a shard's primary runs on its own resources for the cluster: describing them by
// hash slot, cleaning up after a move, and swapping in drafts.
//
// A *piece* is one shard's part of a sharded table. A *commit* swaps drafts in on all shards
// together, for an import or a restore. Functions that write block until the write is done.
#pragma once

#include <map>
#include <optional>
#include <string>

#include "resources/durability/store.h"
#include "resources/durability/stream_position.h"
#include "resources/table/table.h"

namespace tensoryard {

// Null unless the handle names this shard's piece of a sharded table, or of a draft of one. A
// pinned handle follows a rename.
EntryPtr FindPiece(const ResourceManager& manager, const Handle& handle);

// EncodeDefinition encodes a table's name and spec, from which FromDefinition makes an empty table
// or piece on another shard.
absl::StatusOr<std::string> EncodeDefinition(const Entry& table, MemoryBudget& budget);
absl::StatusOr<std::shared_ptr<Table>> FromDefinition(absl::string_view definition,
                                                      MemoryBudget& budget);
// EncodePage encodes a page of a dump, which AddPage adds to the one draft of `commit`.
absl::StatusOr<std::string> EncodePage(const Encoded& page, MemoryBudget& budget);
absl::Status AddPage(ResourceManager& manager, uint64_t commit, absl::string_view page);

// Describes the entry, or returns nullopt if it is not in `hash_slots`. A piece counts
// only its rows in those hash slots.
std::optional<ResourceInfo> DescribeIn(const Entry& entry, const HashSlotSet& hash_slots);
// Describes the part of `container` in `hash_slots`. A sharded table counts as a resource in the
// hash slot of its name, and its bytes count in the hash slots of their rows.
ContainerInfo DescribeIn(const ResourceManager& manager, const std::string& container,
                         const HashSlotSet& hash_slots);

// Whether a draft or another private resource is waiting to change data in `hash_slots`.
bool HasUnfinishedUpload(const ResourceManager& manager, const HashSlotSet& hash_slots);

// Deletes the resources and rows outside the hash slots `kept`. If `kept` is empty, the pieces of
// sharded tables are deleted too.
absl::Status RemoveAllBut(ResourceManager& manager, const HashSlotSet& kept,
                          const std::function<absl::Status()>& check_wanted);

// This shard's side of a commit.
struct Swap {
  uint64_t commit = 0;
  std::string container;
  std::optional<std::string> table;  // If unset, the whole container is replaced.
  uint64_t incarnation = 0;          // The incarnation that `table` gets.
  Receipt receipt;
  std::map<std::string, uint64_t> incarnations;  // Overrides for the result of PlannedIncarnations.
};
// The incarnation that this shard would give a table in a restore. For a sharded table, it differs
// from the other shards' if this shard has lost its piece.
struct PlannedIncarnation {
  std::string table;
  uint64_t incarnation = 0;
  // It does not follow from the table's name, so a standby that takes over could not work it out.
  bool must_be_stored = false;
};
// Covers the sharded tables, and those whose incarnations must be stored.
std::vector<PlannedIncarnation> PlannedIncarnations(const ResourceManager& manager,
                                                    uint64_t commit);
absl::Status SwapIn(ResourceManager& manager, const Swap& swap);
// This shard's side of a commit that alters a sharded table or, with `new_name`, renames it. Safe
// to repeat.
absl::Status AlterPiece(ResourceManager& manager, const Swap& swap, const Attrs& changes,
                        const std::optional<std::string>& new_name);

// Drops the drafts of the commits for which `has_ended` holds.
void DropDrafts(ResourceManager& manager, const std::function<bool(uint64_t commit)>& has_ended);

// Blocks until every applied write is on the disk and on the in-sync standbys. Returns a position
// that the data folder has durably reached.
absl::StatusOr<StreamPosition> MakeDurable(Store& store);

}  // namespace tensoryard
