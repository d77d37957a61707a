// Parked writes that each wait for some amount of one thing.
#pragma once

#include <cstdint>
#include <optional>
#include <utility>

#include "absl/container/btree_map.h"
#include "absl/container/btree_set.h"
#include "resources/commit/effect.h"

namespace tensoryard {

// Finds the earliest waiter that can be served, in a time that grows only with the number of
// different amounts. Not thread-safe.
class WaitQueue {
 public:
  int64_t size() const { return std::ssize(by_arrival_); }

  void Add(const Ticket& ticket, int64_t amount) {
    by_arrival_.emplace(ticket, amount);
    by_amount_.emplace(amount, ticket);
  }

  // Does nothing if `ticket` is not waiting.
  void Remove(const Ticket& ticket) {
    if (const auto held = by_arrival_.extract(ticket)) by_amount_.erase({held.mapped(), ticket});
  }

  // The earliest waiter that needs no more than `available`.
  std::optional<Ticket> First(int64_t available) const {
    if (by_arrival_.empty()) return std::nullopt;
    if (by_arrival_.begin()->second <= available) return by_arrival_.begin()->first;
    std::optional<Ticket> first;
    for (auto next = by_amount_.begin(); next != by_amount_.end() && next->first <= available;
         next = by_amount_.upper_bound({next->first, Ticket{kNever}})) {
      if (!first || next->second < *first) first = next->second;
    }
    return first;
  }

  // Like First, and removes that waiter.
  std::optional<Ticket> Pop(int64_t available) {
    const std::optional<Ticket> first = First(available);
    if (first) Remove(*first);
    return first;
  }

 private:
  absl::btree_map<Ticket, int64_t> by_arrival_;
  absl::btree_set<std::pair<int64_t, Ticket>> by_amount_;
};

}  // namespace tensoryard
