// Where in a cluster an op has to run.
#pragma once

#include <optional>

#include "kernels/op_call.h"
#include "resources/resource_manager.h"
#include "resources/table/table.h"
#include "wire/hash_slots.h"

namespace tensoryard::cluster {

// The hash slots that an op touches, and how it is divided among their shards.
struct Placement {
  enum class Kind {
    kAnywhere,  // The op touches nothing shared.
    kWhole,     // It runs undivided, on the shard of the resources that it names.
    kFeed,      // It reads a container's change feed, on every shard.
    // The remaining kinds are ops on a sharded table.
    kKeys,      // It is split by its keys.
    kEveryRow,  // It runs on every shard, as counting the rows does.
    kPage,      // It reads one page, on the shard where its cursor points.
    // It creates, changes or deletes the table, or renames any table into another hash slot. The
    // shard of the table's name coordinates that.
    kSwap,
  };

  // Places `call` by this daemon's catalog. Only a daemon that owns hash slots knows which tables
  // are sharded; any other places an op on such a table as kWhole.
  static Placement Of(const OpCall& call, const ResourceManager& manager);

  Kind kind = Kind::kAnywhere;
  // The first shared resource that the op names.
  Handle subject;
  HashSlotSet hash_slots;
  // The op names a resource that is private to this daemon, and so can run nowhere else.
  bool is_bound_here = false;
  bool is_renamed =
      false;  // `subject` has the present name of a table that the op knows by another.
  // The shape of the sharded table's rows, if this daemon has a piece of it. The piece itself is
  // not kept, since an op that waits would then keep a replaced table in memory.
  std::optional<Shape> row_shape;
  DType row_dtype = DType::kFloat32;  // Set with `row_shape`.
  std::optional<KeySplit> keys;       // For kKeys, unless the kernel is sure to refuse them.
};

// The FAILED_PRECONDITION error for an op whose resources are not all on one shard.
absl::Status SpansShardsError(const OpCall& call);
// Whether the op pools rows over bags of keys. Every shard then gets all the keys, and the shards'
// outputs are summed.
bool IsPooled(const OpCall& call);

// `piece` must be a shard's piece of a sharded table.
inline const Table& TableOf(const Entry& piece) {
  return static_cast<const Table&>(*piece.resource);
}
inline const TableSpec& SpecOf(const Entry& piece) { return TableOf(piece).spec(); }

}  // namespace tensoryard::cluster
