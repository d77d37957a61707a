// Tracks the exports and dumps of a table, which hold off compaction.
#pragma once

#include <map>
#include <memory>

#include "base/mutex.h"
#include "base/timer.h"

namespace tensoryard {

// Knows whether anybody is going through a table's rows by their numbers. Rows must not move
// meanwhile, or the scan would miss them. Thread-safe.
class Scans {
 public:
  // A client does not say when it gives an export up, so one counts as abandoned after this long.
  static constexpr std::chrono::minutes kLongestPause{10};

  // Counts a dump as under way until the result is destroyed.
  std::shared_ptr<void> BeginDump() const { return dumps_; }

  // Records that a client's export has read the row numbers from `begin` to `end`.
  void NotePage(int64_t begin, int64_t end, bool is_last) {
    if (begin == 0 && is_last) return;
    const MutexLock lock(mu_);
    if (const auto own = exports_.find(begin); own != exports_.end()) exports_.erase(own);
    if (is_last) return;
    if (exports_.size() >= kMostExports) DropAbandoned();
    if (exports_.size() < kMostExports) {
      exports_.emplace(end, Now());
    } else {
      last_unlisted_page_ = Now();
    }
  }

  bool AreUnderWay() {
    const MutexLock lock(mu_);
    DropAbandoned();
    return dumps_.use_count() > 1 || !exports_.empty() || IsRecent(last_unlisted_page_);
  }

 private:
  static constexpr size_t kMostExports = 256;

  static bool IsRecent(Instant page) { return page + kLongestPause >= Now(); }
  void DropAbandoned() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_) {
    std::erase_if(exports_, [](const auto& each) { return !IsRecent(each.second); });
  }

  const std::shared_ptr<char> dumps_ = std::make_shared<char>();
  Mutex mu_;
  // For each export, the row at which its next page begins, and when it read its latest page.
  std::multimap<int64_t, Instant> exports_ ABSL_GUARDED_BY(mu_);
  // When an export that did not fit into `exports_` last read a page.
  Instant last_unlisted_page_ ABSL_GUARDED_BY(mu_) = Instant::min();
};

}  // namespace tensoryard
