#include "server/memory_reclaimer.h"

namespace tensoryard {
namespace {

using std::chrono::milliseconds;

constexpr milliseconds kSweepPeriod(250);
// kLongestFreeing bounds the wait for released memory to reach the budget. kLongestWait bounds how
// long Relieve blocks.
constexpr milliseconds kLongestFreeing(100);
constexpr milliseconds kLongestWait(500);
constexpr std::chrono::seconds kIdlePass(1);

// True on the thread that serves requests. A reservation made there must not wait for that thread.
thread_local bool is_reclaiming = false;

}  // namespace

MemoryReclaimer::MemoryReclaimer(ResourceManager& manager, OpenCalls& calls,
                                 DatasetEngine& datasets)
    : manager_(manager),
      calls_(calls),
      datasets_(datasets),
      server_(std::bind_front(&MemoryReclaimer::Serve, this)),
      compactor_(std::bind_front(&MemoryReclaimer::CompactResources, this)) {}

void MemoryReclaimer::Stop() {
  is_stopped_ = true;
  server_ = {};
  compactor_ = {};
}

bool MemoryReclaimer::Relieve(const MemoryBudget::Shortage& shortage) {
  if (is_stopped_ || is_reclaiming ||
      calls_.unread_bytes() + shortage.budget.account_bytes() < shortage.Missing()) {
    return false;
  }
  const auto request = std::make_shared<Request>(Request{shortage});
  const MutexLock lock(mu_);
  requests_.push_back(request);
  asked_.notify_one();
  answered_.wait_for(mu_, kLongestWait, [&] { return request->is_relieved.has_value(); });
  requests_.remove(request);
  return request->is_relieved.value_or(false);
}

void MemoryReclaimer::Serve(const std::stop_token& stop) {
  is_reclaiming = true;
  for (Instant sweep_due = Now(); !stop.stop_requested();) {
    if (Now() >= sweep_due) {
      Sweep();
      sweep_due = Now() + kSweepPeriod;
    }
    std::shared_ptr<Request> request;
    {
      const MutexLock lock(mu_);
      const auto is_asked = [this]() ABSL_NO_THREAD_SAFETY_ANALYSIS { return !requests_.empty(); };
      if (!asked_.wait_until(mu_, stop, sweep_due, is_asked)) continue;
      request = std::move(requests_.front());
      requests_.pop_front();
    }
    const MemoryBudget::Shortage& shortage = request->shortage;
    const int64_t used = shortage.budget.used();
    const int64_t freed = shortage.Missing() > 0 ? Free(shortage) : 0;
    // Wait for the freed memory to reach the budget. If another thread takes it first, the
    // reservation asks again.
    for (const Instant end = Now() + kLongestFreeing; shortage.Missing() > 0 &&
                                                      shortage.budget.used() > used - freed &&
                                                      freed > 0 && Now() < end;) {
      std::this_thread::sleep_for(std::chrono::microseconds(200));
    }
    const MutexLock lock(mu_);
    request->is_relieved = freed > 0 || shortage.Missing() <= 0;
    answered_.notify_all();
  }
}

int64_t MemoryReclaimer::Free(const MemoryBudget::Shortage& shortage) {
  const MemoryBudget& budget = shortage.budget;
  const int64_t missing = shortage.Missing();
  const auto still_missing = [&](int64_t freed) { return missing - freed; };
  // First drop the replies of clients that have stopped reading, and stop passes that are not in
  // use.
  const int64_t dropped = calls_.DropUnread(missing, /*large_bytes=*/INT64_MAX);
  int64_t freed = dropped;
  // Passes that hold at most half of the spare room block no write, so stopping them would not help
  // a write.
  const bool passes_are_in_the_way =
      shortage.share_of_spare >= 0.5 || budget.account_bytes() > budget.spare() / 2;
  if (passes_are_in_the_way) freed += datasets_.Reclaim(budget, still_missing(freed), Now());
  // Then drop large piles of replies, and stop passes that are being read. A reply is dropped only
  // for a much smaller reservation, and a pass never for another pass. Otherwise two clients would
  // keep undoing each other's work.
  if (calls_.unread_bytes() - freed > budget.spare() / 2)
    freed += calls_.DropUnread(still_missing(freed - dropped), 4 * shortage.bytes) - dropped;
  if (!shortage.is_for_account && budget.account_bytes() - freed > budget.spare() / 2)
    freed += datasets_.Reclaim(budget, still_missing(freed), kNever);
  return freed;
}

void MemoryReclaimer::Sweep() {
  const MemoryBudget& whole = manager_.budget();
  calls_.BoundUnread(whole.spare());
  // Near the memory limit a pass can prefetch little, so stop idle passes to make room for active
  // ones.
  const auto relieve = [this](const MemoryBudget& budget) {
    if (budget.account_bytes() > budget.spare() / 2)
      datasets_.Reclaim(budget, budget.used() - budget.limit() / 8 * 7, Now() - kIdlePass);
  };
  relieve(whole);
  for (const auto& quota : whole.quotas()) relieve(*quota);
}

void MemoryReclaimer::CompactResources(const std::stop_token& stop) {
  for (Instant::duration pause = kSweepPeriod; SleepUnlessStopped(stop, pause);) {
    // Weak pointers, so that deleting a resource frees its memory at once.
    std::vector<std::weak_ptr<Resource>> resources;
    manager_.catalog().Visit({}, [&](const EntryPtr& entry) {
      if (entry->resource->needs_compaction()) resources.push_back(entry->resource);
      return true;
    });
    for (const std::weak_ptr<Resource>& weak : resources) {
      const auto step = [&] {
        const std::shared_ptr<Resource> resource = weak.lock();
        const bool goes_on = resource != nullptr && resource->Compact();
        has_compacted_ = true;
        return goes_on;
      };
      // The pause gives the resource's readers and writers their turns.
      while (!stop.stop_requested() && step()) std::this_thread::sleep_for(milliseconds(1));
    }
    // Pause longer for a larger catalog, so that scanning it does not occupy a whole core.
    pause = kSweepPeriod + manager_.catalog().entry_count() * std::chrono::microseconds(10);
  }
}

}  // namespace tensoryard
