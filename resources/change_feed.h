// The change feed, from which mirrors and other followers learn what has changed in a container.
#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <deque>
#include <memory>
#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "resources/commit/effect.h"
#include "resources/resource.h"

namespace tensoryard {

// Whether resources of this kind are copied by mirrors, so that the feed shows their transactions
// whole.
inline bool IsCopiedByMirrors(absl::string_view kind) {
  return kind == "table" || kind == "variable";
}

// Keeps, in memory, a log of recent changes for each container that a client follows. A follower
// gets a Position from Follow, and then calls Read for the events after that position.
//
// Events hold keys but no values: the follower reads the current rows when it fetches the event. So
// an event is cheap to keep, and a follower that has caught up has the same rows as if it had been
// sent every write.
//
// The oldest events are dropped when the feed is full, and a container's log is dropped after
// kIdleLife without a read. Nothing survives a restart. Thread-safe, and Read never waits for
// events.
class ChangeFeed {
 public:
  static constexpr size_t kMaxContainers = 1024;
  static constexpr std::chrono::hours kIdleLife{1};

  enum class Type {
    kStored,   // These keys have new rows.
    kRemoved,  // These keys are gone.
    kChanged,  // The resource is new, or has been replaced.
    kWritten,  // The resource has changed in a way that names no keys.
    kDeleted,
  };

  struct Event {
    Type type = Type::kChanged;
    Handle handle;
    uint64_t generation = 0;
    Tensor keys;  // As in Resource::KeyChange.
    bool is_in_transaction = false;
  };
  using EventPtr = std::shared_ptr<const Event>;

  // The point just before key number `key` of event number `event`.
  struct Position {
    static absl::StatusOr<Position> Parse(absl::string_view text);
    std::string ToString() const;

    uint64_t history = 0;  // A random id of the container's log. A new log gets a new one.
    int64_t event = 0;
    int64_t key = 0;
    // Whether a follower that has come this far may have seen only a part of a transaction.
    bool is_torn = false;
  };

  struct Events {
    Position start;
    std::vector<EventPtr> events;
    bool is_all = true;
  };

  // The feed uses at most a sixteenth of `budget`, and at most 1 GiB. While the budget is full, the
  // feed grows to no more than a quarter of the spare room.
  explicit ChangeFeed(MemoryBudget& budget);

  // Call this for each change, under its target's exclusive lock and before it is applied. A
  // follower that learns of the change and then reads the target is thus sure to see it.
  void Record(const Change& change);

  // Starts a log for `container` if it has none, and returns the position at the log's end.
  // RESOURCE_EXHAUSTED if kMaxContainers others are being followed.
  absl::StatusOr<Position> Follow(const std::string& container);
  // Returns up to `limit` events from `position` on. OUT_OF_RANGE if they have been dropped.
  absl::StatusOr<Events> Read(const std::string& container, const Position& position, size_t limit);

  // Whether a transaction has changed a table or a variable at or after `position`.
  bool HasTransactionFrom(const std::string& container, const Position& position);

  // Drops all logs, so that every position is too old. Call it when resources have changed without
  // going through Record.
  void Clear();

 private:
  struct Log {
    uint64_t history = NewId();
    int64_t first = 0;  // The number of the oldest event.
    std::deque<EventPtr> events;
    int64_t last_transaction = -1;  // The number of the last event with `is_in_transaction`.
    int64_t bytes = 0;
    Instant last_read;
  };

  void Add(const Resource& resource, Handle name, Type type, const Tensor& keys = {},
           bool is_in_transaction = false);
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
