#include "kernels/ops/staging_kernel.h"

#include <utility>

namespace tensoryard {

absl::Status CommitOrWait(OpContext& ctx, const Entry& entry, MapWrite make, Instant since) {
  auto outputs = std::make_shared<Outputs>();
  TY_ASSIGN_OR_RETURN(Write write, make(MapOf(entry), *outputs));
  Origin origin = ctx.origin();
  origin.waited += std::chrono::floor<Micros>(Now() - since);
  auto finish = [&ctx, outputs, since, make = std::move(make), handle = entry.handle,
                 map = entry.resource](absl::Status status) {
    if (status.ok()) return ctx.Finish(std::move(*outputs));
    if (absl::IsNotFound(status) && map->is_retired()) {
      const absl::StatusOr<EntryPtr> heir = ctx.manager().FindEntry(handle);
      if (absl::IsUnavailable(heir.status())) status = heir.status();
      if (heir.ok()) status = CommitOrWait(ctx, **heir, make, since);
    }
    if (!status.ok()) ctx.Finish(status);
  };
  ctx.Submit(std::move(write), std::move(origin), std::move(finish));
  return absl::OkStatus();
}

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
