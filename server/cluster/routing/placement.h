// Where in a cluster an op has to run.
#pragma once

#include <optional>

#include "kernels/op_call.h"
#include "resources/resource_manager.h"
#include "wire/hash_slots.h"

namespace tensoryard::cluster {

struct Placement {
  enum class Kind {
    kAnywhere,  // It touches nothing shared.
    kWhole,     // With the resources that it names.
    kFeed,      // On every shard, for a container's changes.
    // The rest are on a sharded table.
    kKeys,
    kEveryRow,
    kPage,
    kSwap,  // It creates, replaces or deletes one, which the shard of its name leads.
  };

  // As far as this daemon can tell. Only one that has slots knows which tables are sharded, and any
  // other takes them for whole.
  static Placement Of(const OpCall& call, const ResourceManager& manager);

  Kind kind = Kind::kAnywhere;
  Handle subject;
  HashSlotSet slots;
  // It also names a resource that is private to this daemon, and so can run nowhere else.
  bool is_bound_here = false;
  EntryPtr piece;
  std::optional<KeySplit> keys;  // For kKeys, unless the kernel is sure to refuse them.
};

// The refusal of an op whose resources are not all at one daemon.
absl::Status Divided(const OpCall& call);
// Whether it deals in bags, so that every shard needs all its keys.
bool IsPooled(const OpCall& call);

}  // namespace tensoryard::cluster
