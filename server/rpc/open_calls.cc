#include "server/rpc/open_calls.h"

#include <algorithm>
#include <map>
#include <set>
#include <vector>

#include "server/net/address.h"
#include "tensor/status.h"

namespace tensoryard {

namespace {

// Smaller replies fit a connection's buffers, and are not worth updating a shared counter for.
constexpr size_t kLeastUnreadBytes = 64 << 10;
// A client that is overdue by this long counts as having stopped reading. kShortStall applies when
// a reservation is failing, and kLongStall otherwise.
constexpr std::chrono::milliseconds kShortStall(50);
constexpr std::chrono::seconds kLongStall(1);
constexpr std::chrono::milliseconds kTimePerMiB(100);

}  // namespace

void OpenCalls::Call::NoteUnread(size_t bytes) {
  const int64_t counted = bytes >= kLeastUnreadBytes && entered_ != nullptr ? bytes : 0;
  const int64_t before = unread_bytes_.load(std::memory_order_relaxed);
  if (counted == before) return;
  if (before == 0) NoteProgress();
  unread_bytes_ = counted;
  entered_->unread_bytes_ += counted - before;
}

void OpenCalls::Call::NoteProgress(size_t bytes) {
  const Instant now = Now();
  last_progress_ = now;
  next_progress_due_ = now + kTimePerMiB * (bytes >> 20);
}

absl::Status OpenCalls::Enter(Call& call) {
  const std::lock_guard lock(mu_);
  if (calls_.size() >= limit_) {
    return Error(
        absl::StatusCode::kResourceExhausted,
        "%d streams, scopes and Execute calls are open, which is the daemon's --max-streams",
        limit_);
  }
  EnterAnyway(call);
  return absl::OkStatus();
}

void OpenCalls::EnterAnyway(Call& call) {
  const std::lock_guard lock(mu_);
  calls_.insert(&call);
  call.entered_ = this;
}

void OpenCalls::Leave(Call& call) {
  const std::lock_guard lock(mu_);
  calls_.erase(&call);
  call.NoteUnread(0);
}

void OpenCalls::DropStalled(std::chrono::seconds patience) {
  const Instant too_early = Now() - patience;
  const std::lock_guard lock(mu_);
  std::vector<Call*> stalled;
  for (Call* call : calls_) {
    if (call->sending_since_.load() < too_early) stalled.push_back(call);
  }
  for (Call* call : stalled) Drop(call);
}

void OpenCalls::Drop(Call* call) {
  // Dropping an earlier call may have ended this one.
  if (!calls_.contains(call) || call->dropped_at_ != kNever) return;
  call->dropped_at_ = Now();
  call->dropped_client_ = call->client_address();
  ++dropped_count_;
  call->Drop();
}

std::vector<OpenCalls::Unread> OpenCalls::ListUnread() const {
  const Instant now = Now();
  std::vector<Unread> unread;
  for (Call* call : calls_) {
    if (const int64_t bytes = call->unread_bytes_; bytes > 0 && call->dropped_at_ == kNever)
      unread.push_back({call, call->client_address(), bytes, call->last_progress_,
                        now - call->next_progress_due_.load()});
  }
  std::ranges::sort(unread, {}, &Unread::last_progress);
  return unread;
}

int64_t OpenCalls::CloseBlocked(Instant::duration patience) {
  const Instant too_early = Now() - patience;
  int64_t bytes = 0;
  std::set<std::string> clients;
  for (const Call* call : calls_) {
    if (call->dropped_at_ == kNever || call->unread_bytes_ == 0) continue;
    bytes += call->unread_bytes_;
    if (call->dropped_at_ < too_early) clients.insert(call->dropped_client_);
  }
  if (!clients.empty()) ShutDownBlockedConnections(clients);
  return bytes;
}

void OpenCalls::BoundUnread(int64_t most_bytes) {
  if (unread_bytes_ <= most_bytes / 2) return;
  const std::lock_guard lock(mu_);
  CloseBlocked(kLongStall);
  std::map<std::string, int64_t> of_host;
  int64_t total = 0;
  for (const Unread& unread : ListUnread()) {
    if (unread.overdue < kLongStall) continue;
    int64_t& own = of_host[HostOf(unread.client)];
    if (own + unread.bytes > most_bytes / 2 || total + unread.bytes > most_bytes) {
      Drop(unread.call);
      continue;
    }
    own += unread.bytes;
    total += unread.bytes;
  }
}

int64_t OpenCalls::DropUnread(int64_t bytes, int64_t large_bytes) {
  const std::lock_guard lock(mu_);
  int64_t freed = CloseBlocked(kShortStall);
  const std::vector<Unread> all = ListUnread();
  std::map<std::string, int64_t> of_connection;
  for (const Unread& unread : all) of_connection[unread.client] += unread.bytes;
  for (const Unread& unread : all) {
    if (freed >= bytes) break;
    if (unread.overdue < kShortStall && of_connection[unread.client] < large_bytes) continue;
    freed += unread.bytes;
    Drop(unread.call);
  }
  return freed;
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
