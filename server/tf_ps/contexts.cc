#include "server/tf_ps/contexts.h"

#include <vector>

namespace tensoryard::tf_ps {

absl::StatusOr<ContextPtr> Contexts::Create(const eager::ContextRequest& request,
                                            const Caller& caller) {
  const auto context = std::make_shared<Context>(host_, request);
  absl::Status status = context->SetCluster(request.placement(), caller);
  ContextPtr unwanted = context;
  if (const MutexLock lock(mu_);
      contexts_.size() >= Workspace::kMaxCount && !contexts_.contains(request.context_id())) {
    status = Error(absl::StatusCode::kResourceExhausted,
                   "%d TensorFlow programs are connected, or were within their keep-alive time, "
                   "which is the limit",
                   Workspace::kMaxCount);
  } else if (status.ok()) {
    unwanted.swap(contexts_[request.context_id()]);
  }
  if (unwanted != nullptr) unwanted->Close();
  TY_RETURN_IF_ERROR(status);
  return context;
}

absl::StatusOr<ContextPtr> Contexts::Update(const eager::ContextUpdate& request,
                                            const Caller& caller) {
  TY_ASSIGN_OR_RETURN(const ContextPtr context, Find(request.context_id()));
  if (request.placement().has_cluster())
    TY_RETURN_IF_ERROR(context->SetCluster(request.placement(), caller));
  context->SetView(request.view_id());
  return context;
}

absl::StatusOr<ContextPtr> Contexts::Find(uint64_t id) const {
  const MutexLock lock(mu_);
  const auto found = contexts_.find(id);
  if (found == contexts_.end()) {
    return Error(absl::StatusCode::kAborted,
                 "tensoryard has no context %d: it has restarted, or the program was silent for "
                 "too long. Connect to the cluster again; named resources are still there",
                 id);
  }
  found->second->workspace().NoteUse();
  return found->second;
}

void Contexts::Close(const eager::ContextId& request) {
  const absl::StatusOr<ContextPtr> found = Find(request.context_id());
  // After the daemon restarts, a client re-creates its context under the old id and then closes the
  // old view. That must not close the new context.
  if (found.ok() && (*found)->view_id() <= request.view_id())
    CloseIf([&](const Context& context) { return &context == found->get(); });
}

void Contexts::CloseExpired() {
  CloseIf([](const Context& context) { return context.workspace().HasExpired(); });
}

void Contexts::CloseIf(const std::function<bool(const Context&)>& matches) {
  std::vector<ContextPtr> closing;
  {
    const MutexLock lock(mu_);
    for (auto next = contexts_.begin(); next != contexts_.end();) {
      const auto place = next++;
      if (matches(*place->second)) closing.push_back(contexts_.extract(place).mapped());
    }
  }
  for (const ContextPtr& context : closing) context->Close();
}

}  // namespace tensoryard::tf_ps
