#include "server/monitor/activity.h"

#include <algorithm>

#include "base/log.h"
#include "kernels/op_access.h"
#include "kernels/transaction.h"

namespace tensoryard {
namespace {

std::vector<const OpDef*> CountedOps() {
  std::vector<const OpDef*> defs = AllOps();
  defs.push_back(&TransactionDef());
  return defs;
}

// The container of all of the op's resources, or "*" if there is no single one.
std::string ContainerOf(const OpCall& call, const std::optional<Handle>& subject) {
  if (!subject) return "*";
  for (const OpCall::Input& input : call.inputs) {
    const auto* handle = std::get_if<Handle>(&input);
    if (handle != nullptr && handle->container != subject->container) return "*";
  }
  return subject->container;
}

}  // namespace

Activity::Activity(std::chrono::nanoseconds slow) : slow_(slow) {
  for (const OpDef* def : CountedOps()) ops_.try_emplace(def);
}

void Activity::OnOp(const OpCall& call, const Sender& sender, const absl::Status& status,
                    std::chrono::nanoseconds took) {
  const double seconds = std::chrono::duration<double>(took).count();
  const size_t bucket = std::ranges::lower_bound(kLatencyBounds, seconds) - kLatencyBounds.begin();
  const OpDef& def = call.transaction != nullptr ? TransactionDef() : *call.def;
  auto& counts = ops_.at(&def);
  counts.by_code.at(static_cast<size_t>(status.code())).fetch_add(1, std::memory_order_relaxed);
  counts.by_latency.at(bucket).fetch_add(1, std::memory_order_relaxed);
  counts.nanoseconds.fetch_add(took.count(), std::memory_order_relaxed);
  if (slow_.count() > 0 && took >= slow_ && !call.def->waits) LogSlow(call, status, seconds);
  if (status.ok() || !IsFailure(status.code(), call.def->waits)) return;
  // Only its message says at which of its resources a transaction has failed.
  const std::optional<Handle> subject =
      call.transaction == nullptr ? SubjectOf(call) : std::nullopt;
  failures_.Add({def.name, sender.access, sender.peer}, subject, ContainerOf(call, subject),
                status);
}

void Activity::OnBadRequest(const Sender& sender, const absl::Status& status) {
  ++bad_requests_;
  failures_.Add({"Execute", sender.access, sender.peer}, std::nullopt, "*", status);
}

void Activity::LogSlow(const OpCall& call, const absl::Status& status, double seconds) {
  ++slow_ops_;
  {
    const MutexLock lock(mu_);
    if (const Instant now = Now(); now - second_start_ >= std::chrono::seconds(1)) {
      second_start_ = now;
      slow_lines_ = 0;
    }
    if (++slow_lines_ > kMaxSlowLinesPerSecond) return;
  }
  const std::optional<Handle> subject = SubjectOf(call);
  LogWarning("slow op: %s%s took %.3f s, and gave %s", call.def->name,
             subject ? " on " + subject->ToString() : "", seconds,
             absl::StatusCodeToString(status.code()));
}

void Activity::OnCall(absl::string_view method, absl::StatusCode admission) {
  const MutexLock lock(mu_);
  ++calls_[{method, admission}];
}

void Activity::OnCallError(const Sender& sender, const absl::Status& status) {
  const std::optional<Handle> subject = SubjectIn(status);
  if (IsFailure(status.code(), /*waits=*/true))
    failures_.Add(sender, subject, subject ? subject->container : "*", status);
  const MutexLock lock(mu_);
  ++call_errors_[{sender.op, status.code()}];
}

std::vector<std::pair<const OpDef*, Activity::Counts<uint64_t>>> Activity::ops() const {
  std::vector<std::pair<const OpDef*, Counts<uint64_t>>> all;
  for (const OpDef* def : CountedOps()) {
    const auto& live = ops_.at(def);
    Counts<uint64_t> counts = {.nanoseconds = live.nanoseconds};
    std::copy(live.by_code.begin(), live.by_code.end(), counts.by_code.begin());
    std::copy(live.by_latency.begin(), live.by_latency.end(), counts.by_latency.begin());
    if (std::ranges::max(counts.by_code) > 0) all.emplace_back(def, counts);
  }
  return all;
}

Activity::CallCounts Activity::calls() const {
  const MutexLock lock(mu_);
  return calls_;
}

Activity::CallCounts Activity::call_errors() const {
  const MutexLock lock(mu_);
  return call_errors_;
}

}  // namespace tensoryard
