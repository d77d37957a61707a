// Memory accounting. Any allocation whose size a request controls is first reserved here, so that
// the daemon refuses the request instead of running out of memory.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"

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

  // Changes the number of bytes counted. Never fails, so it may overdraw the budget. Use it to
  // record what was really allocated, after another reservation has checked that there is room.
  void Resize(int64_t bytes);

  const MemoryBudget* budget() const { return budget_; }
  int64_t bytes() const { return bytes_; }

 private:
  friend class MemoryBudget;

  MemoryBudget* budget_ = nullptr;
  int64_t bytes_ = 0;
};

// Counts reserved bytes against a limit. It allocates no memory itself.
//
// Budgets form a tree, and a reservation counts toward its own budget and every ancestor. The root
// is the daemon's budget. A *quota* is a child that limits the containers matching a pattern. An
// *account* is a child with no limit, which tracks memory that can be dropped and recomputed, such
// as a dataset pass's.
//
// *Spare room* is memory above the limit, which lets reads and deletions go on after writes have
// filled the limit. Each reservation states, as `share_of_spare`, the fraction of the spare room
// that it may reach into: 0 for most writes, and up to 1 for a read or a deletion.
//
// Before refusing a reservation with RESOURCE_EXHAUSTED, a budget asks the shortage handler to free
// memory. Thread-safe, except for OnShortage and AddQuota. Must outlive its reservations.
class MemoryBudget {
 public:
  // A reservation that is about to be refused.
  struct Shortage {
    // How many bytes must be freed for the reservation to fit. 0 or less once it fits.
    int64_t Missing() const { return budget.used() + bytes - budget.Most(share_of_spare); }

    const MemoryBudget& budget;  // The quota or the daemon's budget, whichever is full.
    int64_t bytes = 0;
    double share_of_spare = 0;
    bool is_for_account = false;
  };
  // Tries to free memory, and returns whether to retry the reservation. It runs on the reserving
  // thread, under whatever locks that thread holds.
  using ShortageHandler = std::function<bool(const Shortage&)>;

  // Only reads and deletions may use the `spare` bytes beyond the limit, so that they go on when
  // writes have filled it.
  explicit MemoryBudget(int64_t limit, int64_t spare = 0) : limit_(limit), spare_(spare) {}

  // Sets the shortage handler. Call it on the daemon's budget, before any other use.
  void OnShortage(ShortageHandler handler) { on_shortage_ = std::move(handler); }

  // Returns an account within this budget. Bytes held by accounts raise the limit for writes by up
  // to half of the spare room, so that they do not crowd writes out. The account's reservations
  // stay valid after the returned pointer is dropped.
  std::shared_ptr<MemoryBudget> OpenAccount();
  // The bytes held by all accounts within this budget and its quotas.
  int64_t account_bytes() const;
  bool Contains(const MemoryBudget& other) const {
    return &other == this || (other.whole_ != nullptr && Contains(*other.whole_));
  }

  // Adds a quota of `limit` bytes, shared by the containers that match `pattern`. Call it before
  // any other use.
  void AddQuota(std::string pattern, int64_t limit);
  // Returns the quota whose pattern matches `container` most closely, or the daemon's budget if
  // none matches. Any budget in the tree gives the same answer.
  MemoryBudget& For(absl::string_view container);
  const std::vector<std::unique_ptr<MemoryBudget>>& quotas() const { return quotas_; }
  const std::string& pattern() const { return pattern_; }

  // For each quota that is over its limit, makes the spare room start at its current usage, so that
  // its containers can still be read and emptied. Call it after recovery.
  void ExcuseOverdrawnQuotas();

  // Reserves `bytes`. RESOURCE_EXHAUSTED if that would take this budget or an ancestor past its
  // limit plus `share_of_spare` of its spare room.
  absl::StatusOr<Reservation> Reserve(int64_t bytes, double share_of_spare = 0);
  // Applies Reserve's check to `bytes` that are already counted.
  absl::Status CheckHolds(int64_t bytes, double share_of_spare) const;

  // What caches may still take, which leaves an eighth of each limit to others. May be negative.
  int64_t Headroom() const {
    const int64_t own = limit_ - limit_ / 8 - used();
    return whole_ != nullptr ? std::min(own, whole_->Headroom()) : own;
  }
  bool HasRoom() const { return used() <= limit_ && (whole_ == nullptr || whole_->HasRoom()); }

  // Whether usage exceeds the limit by more than a daemon running under this limit could have
  // reached, allowing an eighth for data that takes more memory once it is rebuilt.
  bool IsFarOverdrawn() const { return used() - limit_ > limit_ / 8 + spare_; }

  int64_t limit() const { return limit_; }
  int64_t spare() const { return spare_; }
  int64_t used() const { return used_.load(std::memory_order_relaxed); }

 private:
  friend class Reservation;

  // The highest usage that a reservation with this `share_of_spare` may bring the budget to.
  int64_t Most(double share_of_spare) const;
  // Adds `bytes` to this budget and its ancestors, and returns null. If one of them is full, adds
  // nothing and returns that budget.
  const MemoryBudget* Take(int64_t bytes, double share_of_spare);
  const MemoryBudget* FindOverdrawn(double share_of_spare) const;
  bool TryToRelieve(const MemoryBudget& short_one, int64_t bytes, double share_of_spare) const;
  std::unique_ptr<MemoryBudget> MakeUnlimitedPart();
  absl::Status Refusal(int64_t bytes, int64_t used) const;

  const int64_t limit_;
  const int64_t spare_;
  std::atomic<int64_t> used_ = 0;
  std::vector<std::unique_ptr<MemoryBudget>> quotas_;  // Exact patterns first, then the longest.
  ShortageHandler on_shortage_;

  std::mutex accounts_mu_;
  std::atomic<MemoryBudget*> accounts_total_ = nullptr;  // The parent of all accounts.
  // Owns *accounts_total_, followed by the accounts. An account is reused once it is unreferenced
  // and empty. Guarded by accounts_mu_.
  std::vector<std::shared_ptr<MemoryBudget>> accounts_;
  bool is_account_ = false;

  // The parent budget. Null for the daemon's budget.
  MemoryBudget* whole_ = nullptr;
  std::string pattern_;
  std::atomic<int64_t> excused_ = 0;
};

// Memory from which a client reads a reply, and which that client can also write. Thread-safe.
class ReplyMemory {
 public:
  virtual ~ReplyMemory() = default;
  // Returns `bytes` that are counted already, and last until the reply has been sent, or null.
  virtual std::byte* TryAllocate(int64_t bytes) = 0;
};

// Says which budget an allocation is charged to, and which limits apply. The default counts and
// refuses nothing, which suits clients.
struct Allocator {
  MemoryBudget* budget = nullptr;
  // For a tensor that must fit a reply: the message limit, so that it is refused before any work.
  int64_t max_reply_bytes = INT64_MAX;
  // Counts the bytes without ever refusing them, for a step that must not fail.
  bool overdraw = false;
  // The fraction of the budget's spare room that may be used. At most 0.5 for memory that outlives
  // its request.
  double share_of_spare = 0;
  ReplyMemory* reply_memory = nullptr;  // Only Tensor::AllocateOutput uses it.

  // Returns a copy of this allocator that charges the budget of `container`.
  Allocator For(absl::string_view container) const;
  // Returns a copy for temporary memory, which is freed by the end of the request. The limit on a
  // reply's size does not apply, and at least half of the spare room may be used.
  Allocator ForTemporaries() const {
    return {budget, INT64_MAX, overdraw, std::max(share_of_spare, 0.5)};
  }
  absl::StatusOr<Reservation> Reserve(int64_t bytes) const;
};

// The allocator for receiving requests. It may use all of the spare room, because a request that
// has not been parsed yet may turn out to be a read or a deletion.
inline Allocator ForRequests(MemoryBudget& budget) {
  return {.budget = &budget, .share_of_spare = 1};
}

// The RESOURCE_EXHAUSTED status for a `what` ("request" or "reply") over the message limit.
absl::Status MessageTooLarge(absl::string_view what, int64_t bytes, int64_t limit);

}  // namespace tensoryard
