#include "kernels/ops/staging_kernel.h"

#include <utility>

namespace tensoryard {

absl::StatusOr<EntryPtr> FindMap(const ResourceManager& manager, const Handle& handle) {
  if (handle.kind == StagingMap::kUnorderedKind) return manager.FindEntry(handle);
  absl::StatusOr<EntryPtr> ordered = manager.FindEntry(handle, StagingMap::kOrderedKind);
  if (!handle.kind.empty()) return ordered;
  absl::StatusOr<EntryPtr> unordered = manager.FindEntry(handle, StagingMap::kUnorderedKind);
  if (ordered.ok() && unordered.ok()) {
    return Invalid("%s is both an ordered_map and an unordered_map; say which kind",
                   handle.ToString());
  }
  return unordered.ok() ? unordered : ordered;
}

ResourceManager::Factory MapFactory(StagingSpec spec) {
  return [spec = std::move(spec)](const Handle& handle, WritePlan& plan) {
    return Annotate(StagingMap::Create(handle, spec, plan.allocator()), handle.ToString());
  };
}

absl::StatusOr<int64_t> KeyInput(const OpContext& ctx) {
  const auto keys = ctx.IntegersInput("key", 1);
  if (keys.ok() && keys->size() == 1) return keys->front();
  return Invalid("key must be one int64, got %s", ctx.input("key").spec());
}

}  // namespace tensoryard
