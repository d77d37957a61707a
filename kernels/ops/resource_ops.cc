// Ops on a resource of any kind.
#include "kernels/op_context.h"
#include "resources/names.h"

namespace tensoryard {
namespace {

absl::Status Destroy(OpContext& ctx) {
  const bool allow_missing = ctx.attr<bool>("ignore_lookup_error");
  const auto finish = [&ctx, allow_missing](const absl::StatusOr<int64_t>& deleted) {
    const bool ok = deleted.ok() || (allow_missing && absl::IsNotFound(deleted.status()));
    ctx.Finish(ok ? absl::StatusOr<Outputs>(Outputs{}) : deleted.status());
  };
  ctx.manager().Delete(ctx.handle("resource"), ctx.origin(), finish);
  return absl::OkStatus();
}
TY_REGISTER_OP(OpDef("DestroyResourceOp")
                   .Sharded(OnShards::kDelete)
                   .RunsAlone()
                   .Frees()
                   .Writes("resource", "")
                   .AttrOr("ignore_lookup_error", true)
                   .Doc("Deletes a resource. A missing one is NOT_FOUND only if "
                        "`ignore_lookup_error` is false."),
               Destroy);

absl::Status CommitDraft(OpContext& ctx) {
  ctx.manager().CommitDraft(ctx.handle("draft"), ctx.attr<bool>("keep_existing"), ctx.origin(),
                            ctx.ReturnOpened());
  return absl::OkStatus();
}
TY_REGISTER_OP(OpDef("CommitDraft")
                   .Sharded(OnShards::kCommitDraft)
                   .RunsAlone()
                   .Writes("draft", "")
                   .AttrOr("keep_existing", false)
                   .PinnedOutput("resource", "")
                   .Doc("Puts a draft from TableDraft or VariableDraft in place, in one step. With "
                        "`keep_existing`, a resource that already has the name stays and the "
                        "draft is dropped."),
               CommitDraft);

// In a cluster, only resources in one hash slot are sure to be on this daemon, and whole.
absl::Status CheckIsBeside(const OpContext& ctx, const Handle& handle, const Handle& first) {
  const EntryPtr entry = ctx.manager().catalog().Find(handle);
  const EntryPtr replaced = entry != nullptr && entry->destination
                                ? ctx.manager().catalog().Find(*entry->destination)
                                : nullptr;
  const auto is_sharded = [](const EntryPtr& each) {
    return each != nullptr && each->resource->sharded() != nullptr;
  };
  if (HashSlotOfName(handle) == HashSlotOfName(first) && !is_sharded(entry) &&
      !is_sharded(replaced))
    return absl::OkStatus();
  return Invalid("%s is sharded, or its name has another prefix than that of `first`",
                 handle.ToString());
}

absl::Status ReplaceResources(OpContext& ctx) {
  TY_ASSIGN_OR_RETURN(const Handle first, Canonical(ctx.handle("first"), ""));
  const auto& names = ctx.attr<StringList>("names");
  const auto& kinds = ctx.attr<StringList>("kinds");
  TY_ASSIGN_OR_RETURN(const std::vector<int64_t> scopes, ctx.IntegersInput("scopes", 1 << 20));
  if (kinds.size() != names.size() || scopes.size() != names.size() || first.scope != 0)
    return Invalid(
        "names, kinds and scopes must be equally long, and `first` must be a shared name");
  std::vector<Handle> drafts;
  std::vector<Handle> deleted;
  for (size_t i = 0; i < names.size(); ++i) {
    if (scopes[i] < 0) return Invalid("there is no scope %d", scopes[i]);
    TY_ASSIGN_OR_RETURN(
        Handle handle,
        Canonical({first.container, names[i], kinds[i], 0, static_cast<uint64_t>(scopes[i])}, ""));
    if (ctx.is_in_cluster()) TY_RETURN_IF_ERROR(CheckIsBeside(ctx, handle, first));
    (scopes[i] != 0 ? drafts : deleted).push_back(std::move(handle));
  }
  ctx.manager().ReplaceResources(
      std::move(drafts), std::move(deleted), ctx.origin(), [&ctx](const absl::Status& status) {
        ctx.Finish(status.ok() ? absl::StatusOr<Outputs>(Outputs{}) : status);
      });
  return absl::OkStatus();
}
TY_REGISTER_OP(OpDef("ReplaceResources")
                   .RunsAlone()
                   .Frees()
                   .Writes("first", "variable")
                   .Input("scopes", DType::kInt64)
                   .Attr("names", AttrType::kStringList)
                   .Attr("kinds", AttrType::kStringList)
                   .Doc("Commits several drafts and deletes several resources, all in one step. "
                        "Each is given by the name, kind and scope of its handle, and one with "
                        "scope 0 is deleted if it exists. `first` need not exist: it only names "
                        "the container and, in a cluster, the name prefix that all must share."),
               ReplaceResources);

}  // namespace
}  // namespace tensoryard
