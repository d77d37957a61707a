// What the two families of staging ops share.
#pragma once

#include <functional>
#include <memory>

#include "kernels/op_context.h"
#include "resources/staging/staging_map.h"

namespace tensoryard {

// Makes a write, whose planner may leave the op's outputs in the second argument.
using MapWrite = std::function<absl::StatusOr<Write>(StagingMap&, Outputs&)>;

// Of either kind.
absl::StatusOr<EntryPtr> FindMap(const ResourceManager& manager, const Handle& handle);
inline StagingMap& MapOf(const Entry& entry) { return static_cast<StagingMap&>(*entry.resource); }

ResourceManager::Factory MapFactory(StagingSpec spec);

// Like OpContext::Commit, for a write that can wait. If a restore replaces the map meanwhile, it
// waits on at the new one.
absl::Status CommitOrWait(OpContext& ctx, const Entry& entry, MapWrite make);

StagingMap::Fit FitOf(const OpContext& ctx);

// The input `key`: one integer, in any shape.
absl::StatusOr<int64_t> KeyInput(const OpContext& ctx);

}  // namespace tensoryard
