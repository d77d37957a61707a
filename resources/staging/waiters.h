// Decides which of a staging map's parked writes to wake.
#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <optional>
#include <utility>

#include "absl/container/btree_map.h"
#include "absl/container/btree_set.h"
#include "resources/commit/wait_queue.h"
#include "resources/staging/tuple_view.h"

namespace tensoryard {

// What a parked write of a staging map waits for.
struct Need {
  enum class Type {
    kTuples,  // `amount` ready tuples, which are in whole groups if the map has groups.
    kBytes,   // Room for `amount` bytes, to put under `key`.
    kPlace,   // Room for `amount` bytes under `key`, and for one more complete tuple.
    kKey,     // A ready tuple under `key`.
    kToFill,  // `amount` incomplete tuples that match `pattern`.
  };

  Type type = Type::kKey;
  int64_t key = 0;
  int64_t amount = 0;
  // For a producer: whether another put under `key` can end the wait, by turning this put into a
  // repeat that fails or has less to add.
  bool minds_repeats = true;
  std::shared_ptr<const Pattern> pattern = nullptr;
};

// A map's parked writes, indexed so that a change costs time only for the writes that it concerns.
// A *producer* waits for room, and a *reader* for the tuple under one key. Not thread-safe, except
// for size().
class Waiters {
 public:
  explicit Waiters(const StagingSpec& spec) : spec_(spec) {}

  int64_t size() const { return size_; }
  bool HasProducerFor(int64_t key) const;

  void Add(const Ticket& ticket, const Need& need);
  // Does nothing if `ticket` is not waiting.
  void Remove(const Ticket& ticket);

  // Notes which waiters `effect` may unblock. Must be called for each effect as it is planned.
  void Notice(const StagingEffect& effect);
  // Removes and returns the earliest waiter that can go on, even if it will then fail.
  std::optional<Ticket> Next(const TupleView& view);

 private:
  using Tickets = absl::btree_set<Ticket>;
  using Numbered = absl::btree_set<std::pair<int64_t, Ticket>>;

  // Makes the first reader of `key` a candidate.
  void Nominate(int64_t key);
  std::optional<Ticket> FirstCandidate(const TupleView& view);

  const StagingSpec& spec_;
  absl::btree_map<Ticket, Need> needs_;
  std::array<WaitQueue, 3> queues_;  // By Need::Type.
  absl::flat_hash_map<Pattern, WaitQueue> fillers_;
  // Pairs of key and ticket. `minding_repeats_` has the producers with Need::minds_repeats.
  Numbered readers_;
  Numbered producers_;
  Numbered minding_repeats_;
  // The waiters to check again: readers whose key has changed, and producers whose need may have.
  Tickets candidates_;
  std::atomic<int64_t> size_ = 0;
};

}  // namespace tensoryard
