// Helpers shared by TensorFlow's staging ops (map_stage_ops.cc) and ours (staging_ops.cc).
#pragma once

#include <functional>

#include "kernels/op_context.h"
#include "resources/staging/staging_map.h"

namespace tensoryard {

// Makes a write, whose planner may leave the op's outputs in the second argument.
using MapWrite = std::function<absl::StatusOr<Write>(StagingMap&, Outputs&)>;

// Finds an ordered or an unordered map. Fails if `handle` has no kind and both exist.
absl::StatusOr<EntryPtr> FindMap(const ResourceManager& manager, const Handle& handle);
inline StagingMap& MapOf(const Entry& entry) { return static_cast<StagingMap&>(*entry.resource); }

ResourceManager::Factory MapFactory(StagingSpec spec);

// Like OpContext::Commit, for a write that can wait. If a restore replaces the map meanwhile,
// `make` is called again and the op goes on waiting at the new map.
absl::Status CommitOrWait(OpContext& ctx, const Entry& entry, MapWrite make, Instant since = Now());

// The input `key`: one integer, in any shape.
absl::StatusOr<int64_t> KeyInput(const OpContext& ctx);

}  // namespace tensoryard
