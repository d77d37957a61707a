#include "server/rpc/open_calls.h"

#include <vector>

#include "tensor/status.h"

namespace tensoryard {

absl::Status OpenCalls::Enter(Call& call) {
  const std::lock_guard lock(mu_);
  if (calls_.size() >= limit_) {
    return Error(
        absl::StatusCode::kResourceExhausted,
        "%d streams, scopes and Execute calls are open, which is the daemon's --max-streams",
        limit_);
  }
  calls_.insert(&call);
  return absl::OkStatus();
}

void OpenCalls::EnterAnyway(Call& call) {
  const std::lock_guard lock(mu_);
  calls_.insert(&call);
}

void OpenCalls::Leave(Call& call) {
  const std::lock_guard lock(mu_);
  calls_.erase(&call);
}

void OpenCalls::DropStalled(std::chrono::seconds patience) {
  const Instant too_early = Now() - patience;
  const std::lock_guard lock(mu_);
  std::vector<Call*> stalled;
  for (Call* call : calls_) {
    if (call->sending_since_.load() < too_early) stalled.push_back(call);
  }
  for (Call* call : stalled) {
    if (!calls_.contains(call)) continue;
    ++dropped_count_;
    call->NoteSent();
    call->Drop();
  }
}

void OpenCalls::StopAll() {
  const std::lock_guard lock(mu_);
  for (Call* call : std::vector(calls_.begin(), calls_.end())) {
    if (calls_.contains(call)) call->Stop();
  }
}

size_t OpenCalls::size() const {
  const std::lock_guard lock(mu_);
  return calls_.size();
}

}  // namespace tensoryard
