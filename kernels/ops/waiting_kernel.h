// Commits the write of an op that can wait.
#pragma once

#include <functional>
#include <utility>

#include "kernels/op_context.h"

namespace tensoryard {

// Makes a write, whose planner may leave the op's outputs in the second argument.
template <typename Kind>
using WriteMaker = std::function<absl::StatusOr<Write>(Kind&, Outputs&)>;

// Like OpContext::Commit, for a write that can wait. If a restore replaces the resource meanwhile,
// `make` is called again and the op goes on waiting at the new one.
template <typename Kind>
absl::Status CommitOrWait(OpContext& ctx, const Entry& entry, WriteMaker<Kind> make,
                          Instant since = Now()) {
  auto outputs = std::make_shared<Outputs>();
  TY_ASSIGN_OR_RETURN(Write write, make(static_cast<Kind&>(*entry.resource), *outputs));
  Origin origin = ctx.origin();
  origin.waited += std::chrono::floor<std::chrono::microseconds>(Now() - since);
  auto finish = [&ctx, outputs, since, make = std::move(make), handle = entry.handle,
                 resource = entry.resource](absl::Status status) {
    if (status.ok()) return ctx.Finish(std::move(*outputs));
    if (absl::IsNotFound(status) && resource->is_retired()) {
      const absl::StatusOr<EntryPtr> heir = ctx.manager().FindEntry(handle);
      if (absl::IsUnavailable(heir.status())) status = heir.status();
      if (heir.ok()) status = CommitOrWait<Kind>(ctx, **heir, make, since);
    }
    if (!status.ok()) ctx.Finish(status);
  };
  ctx.Submit(std::move(write), std::move(origin), std::move(finish));
  return absl::OkStatus();
}

// Like that, for the resource that the input `name` names.
template <typename Kind>
absl::Status CommitOrWait(OpContext& ctx, absl::string_view name, WriteMaker<Kind> make) {
  TY_ASSIGN_OR_RETURN(const EntryPtr entry,
                      ctx.Resolve(ctx.manager().FindEntry(ctx.handle(name), Kind::kKind), name));
  return CommitOrWait<Kind>(ctx, *entry, std::move(make));
}

}  // namespace tensoryard
