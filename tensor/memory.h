// The one path by which memory that a request sizes is counted and refused.
#pragma once

#include <atomic>
#include <cstdint>
#include <utility>

#include "absl/status/statusor.h"

namespace tensoryard {

class MemoryBudget;

// Bytes counted against a budget until this is destroyed.
class Reservation {
 public:
  Reservation() = default;
  explicit Reservation(MemoryBudget* budget) : budget_(budget) {}
  Reservation(Reservation&& other) noexcept { *this = std::move(other); }
  Reservation& operator=(Reservation&& other) noexcept {
    std::swap(budget_, other.budget_);
    std::swap(bytes_, other.bytes_);
    return *this;
  }
  ~Reservation() { Resize(0); }

  // Never fails, so it may overdraw the budget. It is for recording what was really allocated,
  // once another reservation has made sure of the room.
  void Resize(int64_t bytes);

 private:
  friend class MemoryBudget;

  MemoryBudget* budget_ = nullptr;
  int64_t bytes_ = 0;
};

// Counts bytes against a limit. Thread-safe. Must outlive its reservations.
class MemoryBudget {
 public:
  explicit MemoryBudget(int64_t limit) : limit_(limit) {}

  // RESOURCE_EXHAUSTED if `bytes` more would pass the limit.
  absl::StatusOr<Reservation> Reserve(int64_t bytes);

  int64_t limit() const { return limit_; }
  int64_t used() const { return used_.load(std::memory_order_relaxed); }

 private:
  friend class Reservation;

  const int64_t limit_;
  std::atomic<int64_t> used_ = 0;
};

// The terms on which tensors are allocated. The default refuses nothing, which suits clients.
struct Allocator {
  MemoryBudget* budget = nullptr;
  // For a tensor that must fit a reply: the message limit, so that it is refused before any work.
  int64_t max_reply_bytes = INT64_MAX;
  // Counts the bytes without ever refusing them, for a step that must not fail.
  bool overdraw = false;

  absl::StatusOr<Reservation> Reserve(int64_t bytes) const;
};

// Makes glibc's malloc reuse blocks of up to 16 MiB, where it would otherwise hand each back to the
// kernel and pay for its page faults again on the next message. For the start of a process or
// client.
void KeepMessageBuffersWarm();

// The RESOURCE_EXHAUSTED status for a `what` ("request" or "reply") over the message limit.
absl::Status MessageTooLarge(absl::string_view what, int64_t bytes, int64_t limit);

}  // namespace tensoryard
