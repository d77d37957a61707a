// Helpers shared by TensorFlow's staging ops (map_stage_ops.cc) and ours (staging_ops.cc).
#pragma once

#include "kernels/ops/waiting_kernel.h"
#include "resources/staging/staging_map.h"

namespace tensoryard {

using MapWrite = WriteMaker<StagingMap>;

// Finds an ordered or an unordered map. Fails if `handle` has no kind and both exist.
absl::StatusOr<EntryPtr> FindMap(const ResourceManager& manager, const Handle& handle);
inline StagingMap& MapOf(const Entry& entry) { return static_cast<StagingMap&>(*entry.resource); }

ResourceManager::Factory MapFactory(StagingSpec spec);

// The input `key`: one integer, in any shape.
absl::StatusOr<int64_t> KeyInput(const OpContext& ctx);

}  // namespace tensoryard
