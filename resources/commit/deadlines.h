// Helpers for resources that have leases, expiry or writes that wait.
#pragma once

#include <chrono>
#include <utility>
#include <vector>

#include "absl/container/btree_map.h"
#include "absl/container/btree_set.h"
#include "absl/status/statusor.h"
#include "resources/commit/effect.h"

namespace tensoryard {

using Micros = std::chrono::microseconds;

// The longest allowed lease, expiry time or wait for a fuller batch.
inline constexpr Micros kLongestDuration = std::chrono::hours(24 * 365);

// Converts `seconds`, which must be from 0 to kLongestDuration. A positive value never rounds to 0.
absl::StatusOr<Micros> DurationFromSeconds(absl::string_view what, double seconds);

// The error that a write's `give_up` returns. `awaited` says what the write was waiting for.
absl::Status WaitedInVain(const Ticket& ticket, absl::StatusCode cause, absl::string_view awaited);

// A deadline for each id, indexed both by id and by time. Not thread-safe.
template <typename Id>
class Deadlines {
 public:
  void Set(const Id& id, Instant when) {
    Erase(id);
    by_id_.emplace(id, when);
    by_time_.emplace(when, id);
  }

  void Erase(const Id& id) {
    if (const auto held = by_id_.extract(id)) by_time_.erase({held.mapped(), id});
  }

  // Of and First return kNever if there is no such deadline.
  Instant Of(const Id& id) const {
    const auto found = by_id_.find(id);
    return found == by_id_.end() ? kNever : found->second;
  }
  Instant First() const { return by_time_.empty() ? kNever : by_time_.begin()->first; }

  // Up to `limit` ids whose deadlines are at or before `now`, earliest first.
  std::vector<Id> Due(Instant now, size_t limit) const {
    std::vector<Id> due;
    for (const auto& [when, id] : by_time_) {
      if (when > now || due.size() == limit) break;
      due.push_back(id);
    }
    return due;
  }

 private:
  absl::btree_map<Id, Instant> by_id_;
  absl::btree_set<std::pair<Instant, Id>> by_time_;
};

}  // namespace tensoryard
