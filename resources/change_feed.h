#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <deque>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "resources/commit/effect.h"
#include "resources/resource.h"

namespace tensoryard {

// What has lately changed in the containers that someone follows. Thread-safe.
//
// It holds keys and no values: a follower reads those when it comes for them. So a change costs
// little to keep, and a follower that has caught up has the same rows as if it had been sent each.
// Nothing of it outlasts the process.
class ChangeFeed {
 public:
  static constexpr size_t kMaxContainers = 1024;
  static constexpr std::chrono::hours kIdleLife{1};

  enum class Type {
    kStored,   // These keys have new rows.
    kRemoved,  // These keys are gone.
    kChanged,  // The resource is new, or must be read again.
    kDeleted,
  };

  struct Event {
    Type type = Type::kChanged;
    Handle handle;
    uint64_t generation = 0;
    Tensor keys;  // As in Resource::KeyChange.
  };
  using EventPtr = std::shared_ptr<const Event>;

  // Before key number `key` of event number `event`.
  struct Position {
    static absl::StatusOr<Position> Parse(absl::string_view text);
    std::string ToString() const;

    uint64_t history = 0;  // Differs each time that following starts afresh.
    int64_t event = 0;
    int64_t key = 0;
  };

  struct Events {
    Position start;
    std::vector<EventPtr> events;
    bool is_all = true;
  };

  // It takes a sixteenth of the budget, and 1 GiB, at most. Once that is full, it grows only to a
  // quarter of the spare room.
  explicit ChangeFeed(MemoryBudget& budget);

  // For each change, under its target's lock and before it is applied. So whoever learns of it here
  // and then reads the target sees it.
  void Record(const Change& change);

  // Starts to follow `container`, unless someone does, and gives the present position.
  absl::StatusOr<Position> Follow(const std::string& container);
  // OUT_OF_RANGE if what came after `position` is no longer known.
  absl::StatusOr<Events> Read(const std::string& container, const Position& position, size_t limit);

  // Makes every position too old. For when the contents change in a way that it does not record.
  void Clear();

 private:
  struct Log {
    uint64_t history = NewId();
    int64_t first = 0;  // The number of the oldest event.
    std::deque<EventPtr> events;
    int64_t bytes = 0;
    Instant last_read;
  };

  void Add(const Resource& resource, Type type, const Tensor& keys = {});
  bool IsFollowed(absl::string_view container);
  void ForgetIdle() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);

  const MemoryBudget& budget_;
  const int64_t max_bytes_;
  std::atomic<bool> has_logs_ = false;
  Mutex mu_;
  absl::flat_hash_map<std::string, Log> logs_ ABSL_GUARDED_BY(mu_);
  Instant next_idle_check_ ABSL_GUARDED_BY(mu_);
  int64_t bytes_ ABSL_GUARDED_BY(mu_) = 0;
  Reservation memory_ ABSL_GUARDED_BY(mu_);
};

}  // namespace tensoryard
