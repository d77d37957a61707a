// Effects: the only way in which state changes.
#pragma once

#include <any>
#include <atomic>
#include <chrono>
#include <cstdint>
#include <functional>
#include <list>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "base/cancellation.h"
#include "base/mutex.h"
#include "base/timer.h"
#include "resources/commit/receipt.h"
#include "tensor/memory.h"

namespace tensoryard {

// The outcome of a write ("these keys now hold these bytes"), never the op that led to it.
// Applying one needs no arithmetic, clock or random number, and cannot fail.
struct Effect {
  virtual ~Effect() = default;

  // Keeps room free for what applying it allocates.
  Reservation room;
  // What applying it writes beyond what it holds, as when a scalar fills a slice.
  int64_t repeated_bytes = 0;
  // Whether it only takes data away, and so is welcome on a full disk.
  bool only_removes = false;
  // Its number in the stream that standbys follow, which the log fills in.
  uint64_t sequence = 0;
};

struct QueuedWrite;
class WritePlan;

// A write's place among those that wait. Lower is earlier.
struct Ticket {
  Instant since;
  uint64_t serial = 0;

  auto operator<=>(const Ticket&) const = default;  // NOLINT(modernize-use-nullptr)
};

// How far a target has come.
struct History {
  uint64_t version = 0;   // Counts the effects applied to this object.
  uint64_t position = 0;  // In the log, of the last of them that was logged.
  uint64_t sequence = 0;  // Likewise, in the stream.
};

// State that changes only by applying effects: a resource, or the catalog of resources.
//
// Its planners and the virtual methods below run one at a time, so what only they use needs no
// lock.
class EffectTarget {
 public:
  virtual ~EffectTarget() = default;

  // Whether it has been deleted or replaced. Nothing waits at it from then on.
  bool is_retired() const { return is_retired_; }

  // Puts the target's name, if it has one, before an error.
  virtual absl::Status Blame(const absl::Status& status) const { return status; }
  // Whose quota its writes count toward. Empty for none.
  virtual absl::string_view container() const { return ""; }

 protected:
  // Takes an effect of the target's own type, and may move from it. Whatever it displaces that is
  // slow to free should move into the effect, which is destroyed outside the lock.
  virtual void Apply(Effect& effect) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_) = 0;

  // Asked after each write is planned: the earliest parked write that can go on now, given the
  // plan's pending effects. It is planned next, and is not named again unless it parks again.
  virtual std::optional<Ticket> NextToWake(WritePlan& /*plan*/) { return std::nullopt; }

  // For what time alone changes. PlanUpkeep runs once when the target comes into service, and then
  // whenever UpkeepDue has come. Neither a replay nor a restore ever runs it.
  virtual bool NeedsUpkeep() const { return false; }
  virtual Instant UpkeepDue() const { return kNever; }
  virtual absl::Status PlanUpkeep(WritePlan& /*plan*/) { return absl::OkStatus(); }
  // Takes the target out of service: it forgets its deadlines, which start afresh with the next
  // PlanUpkeep. It runs in a planner's turn.
  virtual void EndUpkeep() {}

  History history() const ABSL_SHARED_LOCKS_REQUIRED(mu_) { return history_; }

  // Shared by readers, and exclusive only during Apply.
  mutable SharedMutex mu_;

 private:
  friend class Committer;

  History history_ ABSL_GUARDED_BY(mu_);

  // Guarded by the Committer's lock.
  std::list<std::shared_ptr<QueuedWrite>> writers_;
  std::map<Ticket, std::shared_ptr<QueuedWrite>> parked_;
  std::atomic<bool> is_retired_ = false;
  std::optional<Timer::Alarm> upkeep_;  // Set once it is in service.
  bool in_long_apply_ = false;
  std::vector<std::function<void()>> parked_readers_;
};

// Who asked for a write.
struct Origin {
  // What the write earns if it has any effect. Its plan may add the result.
  Receipt receipt;
  // May be null. A write that is queued or parked when this fails is dropped.
  std::shared_ptr<const Cancellation> cancellation;
  // How long it has waited before it was submitted.
  std::chrono::microseconds waited{0};
  // As in Allocator. It is 1 for a write that frees memory, or is part of a read.
  double share_of_spare = 0;
  // Why the caller may open a resource but not create it, if so.
  absl::Status may_create;
  // May be null. It hears each time that the write parks, and must be quick.
  std::function<void()> on_wait;
};

// One effect and where it goes.
struct Change {
  std::shared_ptr<EffectTarget> target;
  std::unique_ptr<Effect> effect;
};

// Collects the effects of a group of writes that commit together.
class WritePlan {
 public:
  explicit WritePlan(const Allocator& allocator) : allocator_(allocator) {}

  const Allocator& allocator() const { return allocator_; }
  // For the rest of a write to the catalog, which belongs to no container.
  void ChargeTo(absl::string_view container) { allocator_ = allocator_.For(container); }

  // The effects that the group has planned for `target` so far, in order. None has been applied
  // yet. All have the target's own effect type, so the target may cast them to that.
  absl::Span<const Effect* const> pending(const EffectTarget& target) const;
  // Where the target's planners can keep what they have worked out from pending(target), for the
  // rest of the group.
  std::any& scratch(const EffectTarget& target) { return StateOf(target).scratch; }
  // The planned effects of all targets, in order.
  absl::Span<const Change> changes() const { return changes_; }

  void Add(std::shared_ptr<EffectTarget> target, std::unique_ptr<Effect> effect);

  // What the op gives, if anything. It is logged with the effects, for a retry to find.
  void SetResult(Outputs outputs) { result_ = std::move(outputs); }
  // For a receipt that was earned elsewhere. The write must have an effect, and must not fail.
  void AddReceipt(Receipt receipt) { receipts_.push_back(std::move(receipt)); }

  // A planner that cannot account for pending() returns this status. It then runs again, at the
  // head of the next group.
  absl::Status Postpone() {
    postponed_ = true;
    return absl::AbortedError("postponed");
  }

  // A planner that has to wait returns this status, and holds up no other write. It runs again when
  // NextToWake names its ticket, when `until` comes, and perhaps for no reason.
  absl::Status Park(Instant until = kNever) {
    parked_until_ = until;
    return absl::AbortedError("parked");
  }
  // Of the write being planned, if that has a `give_up`.
  const Ticket& ticket() const { return ticket_; }

 private:
  friend class Committer;

  struct TargetState {
    const EffectTarget* target = nullptr;
    absl::InlinedVector<const Effect*, 2> effects;
    std::any scratch;
  };

  TargetState& StateOf(const EffectTarget& target);
  // Discards all effects but the first `count`.
  void Truncate(size_t count);

  Allocator allocator_;
  std::vector<Change> changes_;
  absl::InlinedVector<TargetState, 1> targets_;  // A group has few.
  std::vector<Receipt> receipts_;
  Outputs result_;
  bool postponed_ = false;
  std::optional<Instant> parked_until_;
  Ticket ticket_;
};

// A request to change state.
struct Write {
  // What `plan` reads and changes, each once, all in one container. No other write to any of them
  // comes between planning and applying.
  absl::InlinedVector<std::shared_ptr<EffectTarget>, 1> targets;

  // Roughly the bytes that planning and applying will touch.
  int64_t cost_bytes = 0;

  // Validates, reserves memory and adds effects, but changes nothing itself. If it fails, the
  // effects that it added are discarded.
  std::function<absl::Status(WritePlan&)> plan;

  // Required of a write that may park, which can have just one target. It runs in place of `plan`
  // when a wait ends in vain, and gives the error. The cause is DEADLINE_EXCEEDED, CANCELLED or,
  // if the target has been retired, ABORTED.
  std::function<absl::Status(WritePlan&, absl::StatusCode cause)> give_up = nullptr;
};

template <typename Result>
using Callback = std::function<void(Result)>;

// Receives every change before it is applied.
class EffectLog {
 public:
  virtual ~EffectLog() = default;

  // Records `changes` and `receipts`, all or none, and calls `done` once, on any thread. It gets
  // their position, or 0 if they need no record. They stay valid until then, and are applied
  // unless it gets an error.
  virtual void Append(absl::Span<const Change> changes, absl::Span<const Receipt> receipts,
                      Callback<absl::StatusOr<uint64_t>> done) = 0;
};

}  // namespace tensoryard
