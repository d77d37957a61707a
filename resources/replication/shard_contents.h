// What a shard's primary does to its resources for the cluster. Whatever gives a status blocks.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "resources/durability/store.h"
#include "resources/durability/stream_position.h"
#include "resources/table/table.h"

namespace tensoryard {

// Null unless the handle names this shard's piece of a sharded table, or of a draft of one.
EntryPtr FindPiece(const ResourceManager& manager, const Handle& handle);

// A sharded table's name and spec, for another shard to make its piece from.
absl::StatusOr<std::string> Define(const Entry& piece, MemoryBudget& budget);
absl::StatusOr<std::shared_ptr<Table>> FromDefinition(absl::string_view definition,
                                                      MemoryBudget& budget);

// None if it is not in `slots`. A piece counts its rows in those.
std::optional<ResourceInfo> DescribeIn(const Entry& entry, const HashSlotSet& slots);
// A sharded table counts in the slot of its name, and its bytes wherever they are.
ContainerInfo DescribeIn(const ResourceManager& manager, const std::string& container,
                         const HashSlotSet& slots);

// Whether a draft or another private resource is waiting to change something in these slots.
bool HasUnfinishedUpload(const ResourceManager& manager, const HashSlotSet& slots);

// Deletes the resources and rows in all other slots. With none to keep, the pieces go too.
absl::Status RemoveAllBut(ResourceManager& manager, const HashSlotSet& kept,
                          const std::function<absl::Status()>& check_wanted);

// This shard's side of a commit.
struct Swap {
  uint64_t commit = 0;
  std::string container;
  std::optional<std::string> table;  // Without one, all that the container holds is replaced.
  uint64_t incarnation = 0;          // That the table gets.
  Receipt receipt;
  std::map<std::string, uint64_t> incarnations;  // In place of PlannedIncarnations'.
};
// What this shard would give each sharded table that a restore brings. It differs from the others'
// if this one has lost its piece.
std::map<std::string, uint64_t> PlannedIncarnations(const ResourceManager& manager,
                                                    uint64_t commit);
absl::Status SwapIn(ResourceManager& manager, const Swap& swap);

// Drops the drafts of the commits for which `has_ended` holds.
void DropDrafts(ResourceManager& manager, const std::function<bool(uint64_t commit)>& has_ended);

// Waits until all that has been applied is on the disk, and with the standbys that are in sync.
// Gives a position that the folder has reached for good.
absl::StatusOr<StreamPosition> Secure(Store& store);

}  // namespace tensoryard
