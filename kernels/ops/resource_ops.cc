// Ops on a resource of any kind.
#include "kernels/op_context.h"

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

}  // namespace
}  // namespace tensoryard
