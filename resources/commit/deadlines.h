// For the resources whose leases run out, and whose writes wait.
#pragma once

#include <chrono>
#include <cstdint>
#include <utility>
#include <vector>

#include "absl/container/btree_map.h"
#include "absl/container/btree_set.h"
#include "absl/status/statusor.h"
#include "resources/commit/effect.h"

namespace tensoryard {

using Micros = std::chrono::microseconds;

// Of a lease, an expiry or a wait for a fuller batch.
inline constexpr Micros kLongestTerm = std::chrono::hours(24 * 365);

// Fails unless `seconds` is from 0 to kLongestTerm. Only 0 gives 0.
absl::StatusOr<Micros> TermFromSeconds(absl::string_view what, double seconds);

// The error of a write's `give_up`.
absl::Status WaitedInVain(const Ticket& ticket, absl::StatusCode cause, absl::string_view awaited);

// When each of a set of things runs out. Not thread-safe.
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

  // Both give kNever if there is none.
  Instant Of(const Id& id) const {
    const auto found = by_id_.find(id);
    return found == by_id_.end() ? kNever : found->second;
  }
  Instant First() const { return by_time_.empty() ? kNever : by_time_.begin()->first; }

  // Up to `limit` of those that have run out by `now`, earliest first.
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
