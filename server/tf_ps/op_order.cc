#include "server/tf_ps/op_order.h"

#include <algorithm>
#include <utility>

namespace tensoryard::tf_ps {
namespace {

using namespace std::chrono_literals;

// Bounds on how long a function waits for a missing id. `most` lets a large tensor arrive.
struct Patience {
  Instant::duration least;
  Instant::duration most;
};
constexpr Patience kAlone = {20ms, 2s};
constexpr Patience kShared = {2ms, 100ms};
// Waits beyond `least` for ids that never arrive take at most 1/kVainShare of a program's time.
constexpr int kVainShare = 20;

constexpr size_t kMaxSeen = 1024;

}  // namespace

void OpOrder::SetShared(bool is_shared) {
  const MutexLock lock(mu_);
  is_shared_ = is_shared;
}

void OpOrder::NoteStream() {
  const MutexLock lock(mu_);
  has_stream_ = true;
}

void OpOrder::Receive(int64_t id) {
  const MutexLock lock(mu_);
  unfinished_.insert(id);
  last_received_ = std::max(last_received_, id);
  See(id);
  Wake();
}

void OpOrder::Finish(int64_t id) {
  const MutexLock lock(mu_);
  unfinished_.erase(unfinished_.find(id));
  Wake();
}

void OpOrder::AfterEarlier(int64_t id, std::function<void()> go) {
  {
    const MutexLock lock(mu_);
    See(id);
    if (is_shared_ && !has_stream_) SkipTo(id);
    Wake();
    if (!MayGo(id)) {
      Waiter& waiter = waiters_.emplace(id, Waiter{std::move(go)})->second;
      if (frontier_ >= id) return;
      const auto [least, most] = is_shared_ ? kShared : kAlone;
      // Gaps below the last received op get only the shortest wait, since only a race between the
      // client's threads lets an op arrive after a later one.
      if (frontier_ < last_received_)
        waiter.alarms.push_back(GiveUpLater(std::min(id, last_received_), least));
      waiter.alarms.push_back(
          GiveUpLater(id, std::clamp((Now() - last_vain_wait_) / kVainShare, least, most)));
      return;
    }
  }
  go();
}

void OpOrder::See(int64_t id) {
  if (id <= frontier_) return;
  seen_.insert(id);
  SkipTo(frontier_ < 0 || seen_.size() > kMaxSeen ? *seen_.begin() : frontier_);
}

void OpOrder::SkipTo(int64_t id) {
  frontier_ = std::max(frontier_, id);
  while (!seen_.empty() && *seen_.begin() - 1 <= frontier_)
    frontier_ = std::max(frontier_, seen_.extract(seen_.begin()).value());
}

bool OpOrder::MayGo(int64_t id) const {
  return frontier_ >= id && (unfinished_.empty() || *unfinished_.begin() >= id);
}

void OpOrder::Wake() {
  while (!waiters_.empty() && MayGo(waiters_.begin()->first)) {
    Waiter waiter = std::move(waiters_.extract(waiters_.begin()).mapped());
    for (const Timer::Alarm& alarm : waiter.alarms) manager_.timer().Cancel(alarm);
    manager_.pool().Schedule(std::move(waiter.go));
  }
}

Timer::Alarm OpOrder::GiveUpLater(int64_t last_id, Instant::duration patience) {
  return manager_.timer().Set(Now() + patience, [weak = weak_from_this(), last_id] {
    const auto self = weak.lock();
    if (self == nullptr) return;
    const MutexLock lock(self->mu_);
    if (self->frontier_ < last_id && last_id > self->last_received_) self->last_vain_wait_ = Now();
    self->SkipTo(last_id);
    self->Wake();
  });
}

}  // namespace tensoryard::tf_ps
