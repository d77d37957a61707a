#pragma once

#include <atomic>
#include <memory>

#include "resources/timer.h"

namespace tensoryard {

// Knows whether anybody is going through a table's rows by their numbers. Rows must not move
// meanwhile, or the scan would miss them. Thread-safe.
class Scans {
 public:
  // The daemon keeps no state for a client's export, so one counts as abandoned after this long.
  static constexpr std::chrono::minutes kLongestPause{10};

  // For a snapshot, which lasts as long as the result.
  std::shared_ptr<void> BeginSnapshot() const { return snapshots_; }

  // For each page of a client's export.
  void NotePage(bool is_first, bool is_last) {
    if (is_first && is_last) return;
    const Instant now = Now();
    if (now - last_page_.exchange(now) > kLongestPause) exports_ = is_first ? 0 : 1;
    exports_ += is_first ? 1 : is_last && exports_ > 0 ? -1 : 0;
  }

  bool AreUnderWay() const {
    return snapshots_.use_count() > 1 ||
           (exports_ > 0 && Now() - last_page_.load() <= kLongestPause);
  }

 private:
  const std::shared_ptr<char> snapshots_ = std::make_shared<char>();
  std::atomic<int64_t> exports_ = 0;
  std::atomic<Instant> last_page_ = Now();
};

}  // namespace tensoryard
