// The one path by which memory that a request sizes is counted and refused.
#pragma once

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

  // Never fails, so it may overdraw the budget. It is for recording what was really allocated,
  // once another reservation has made sure of the room.
  void Resize(int64_t bytes);

  const MemoryBudget* budget() const { return budget_; }

 private:
  friend class MemoryBudget;

  MemoryBudget* budget_ = nullptr;
  int64_t bytes_ = 0;
};

// Counts bytes against a limit: the daemon's, or a quota within it. Thread-safe. Must outlive its
// reservations.
class MemoryBudget {
 public:
  // A reservation that is about to be refused.
  struct Shortage {
    // By how much it does not fit now. 0 or less once it does.
    int64_t Missing() const { return budget.used() + bytes - budget.Most(share_of_spare); }

    const MemoryBudget& budget;  // The quota or the daemon's, whichever is short.
    int64_t bytes = 0;
    double share_of_spare = 0;
    bool is_for_account = false;
  };
  // Tries to have memory freed, and gives whether to try the reservation again. It runs on the
  // thread that reserves, under whatever locks that holds.
  using ShortageHandler = std::function<bool(const Shortage&)>;

  // Only reads and deletions may use the `spare` bytes beyond the limit, so that they go on when
  // writes have filled it.
  explicit MemoryBudget(int64_t limit, int64_t spare = 0) : limit_(limit), spare_(spare) {}

  // For the daemon's budget, before any other use.
  void OnShortage(ShortageHandler handler) { on_shortage_ = std::move(handler); }

  // A budget within this one that has no limit of its own, for memory that can be given up and made
  // again. What accounts hold may lie in half of the spare room without keeping writes out. The
  // account stays valid for its reservations after the pointer has gone.
  std::shared_ptr<MemoryBudget> OpenAccount();
  // What the accounts within this budget hold.
  int64_t account_bytes() const;
  bool Contains(const MemoryBudget& other) const {
    return &other == this || (other.whole_ != nullptr && Contains(*other.whole_));
  }

  // Has the containers that match `pattern` share `limit`. For before any other use.
  void AddQuota(std::string pattern, int64_t limit);
  // From any budget of the daemon: the quota whose pattern fits most closely, or else the daemon's.
  MemoryBudget& For(absl::string_view container);
  const std::vector<std::unique_ptr<MemoryBudget>>& quotas() const { return quotas_; }
  const std::string& pattern() const { return pattern_; }

  // Has the spare bytes of each quota that is overdrawn begin at what it holds now, so that it can
  // still be read and emptied. For after recovery.
  void ExcuseOverdrawnQuotas();

  // RESOURCE_EXHAUSTED if `bytes` more would pass the limit and this share of the spare bytes.
  absl::StatusOr<Reservation> Reserve(int64_t bytes, double share_of_spare = 0);
  // The same for `bytes` that are counted already.
  absl::Status CheckHolds(int64_t bytes, double share_of_spare) const;

  bool HasRoom() const { return used() <= limit_ && (whole_ == nullptr || whole_->HasRoom()); }

  // More than a daemon with this limit can have come to hold, even once it has been rebuilt.
  bool IsFarOverdrawn() const { return used() - limit_ > limit_ / 8 + spare_; }

  int64_t limit() const { return limit_; }
  int64_t spare() const { return spare_; }
  int64_t used() const { return used_.load(std::memory_order_relaxed); }

 private:
  friend class Reservation;

  int64_t Most(double share_of_spare) const;
  // Gives the budget that has refused, or null.
  const MemoryBudget* Take(int64_t bytes, double share_of_spare);
  const MemoryBudget* FindOverdrawn(double share_of_spare) const;
  bool TryToRelieve(const MemoryBudget& short_one, int64_t bytes, double share_of_spare) const;
  std::unique_ptr<MemoryBudget> MakeUnlimitedPart();
  absl::Status Refusal(int64_t bytes, int64_t used) const;

  const int64_t limit_;
  const int64_t spare_;
  std::atomic<int64_t> used_ = 0;
  std::vector<std::unique_ptr<MemoryBudget>> quotas_;  // The closest fits first.
  ShortageHandler on_shortage_;

  std::mutex accounts_mu_;
  std::atomic<MemoryBudget*> accounts_total_ = nullptr;  // The whole of the accounts.
  // That budget first, and then the accounts, which are used again once they are closed and empty.
  std::vector<std::shared_ptr<MemoryBudget>> accounts_;
  bool is_account_ = false;

  // Of a quota or an account.
  MemoryBudget* whole_ = nullptr;
  std::string pattern_;
  std::atomic<int64_t> excused_ = 0;
};

// The terms on which tensors are allocated. The default refuses nothing, which suits clients.
struct Allocator {
  MemoryBudget* budget = nullptr;
  // For a tensor that must fit a reply: the message limit, so that it is refused before any work.
  int64_t max_reply_bytes = INT64_MAX;
  // Counts the bytes without ever refusing them, for a step that must not fail.
  bool overdraw = false;
  // Of the budget's spare bytes. What outlasts its request takes half at most.
  double share_of_spare = 0;

  // The same terms, under the budget of that container.
  Allocator For(absl::string_view container) const;
  absl::StatusOr<Reservation> Reserve(int64_t bytes) const;
};

// Until it has been handled, a request may be a read or a deletion.
inline Allocator ForRequests(MemoryBudget& budget) {
  return {.budget = &budget, .share_of_spare = 1};
}

// The RESOURCE_EXHAUSTED status for a `what` ("request" or "reply") over the message limit.
absl::Status MessageTooLarge(absl::string_view what, int64_t bytes, int64_t limit);

}  // namespace tensoryard
