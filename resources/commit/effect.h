// The types of the commit path. State changes only by applying effects.
//
// A Write names its targets (EffectTarget) and has a *planner*, a function that validates the write
// and adds Effects to a WritePlan. The Committer hands the planned effects to the EffectLog, and
// then applies them to the targets.
#pragma once

#include <algorithm>
#include <any>
#include <atomic>
#include <chrono>
#include <cstdint>
#include <functional>
#include <list>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "base/cancellation.h"
#include "base/mutex.h"
#include "base/timer.h"
#include "resources/commit/queue_mutex.h"
#include "resources/commit/receipt.h"
#include "tensor/memory.h"
#include "wire/hash_slots.h"

namespace tensoryard {

// The outcome of a write ("these keys now hold these bytes"), never the op that led to it.
// Applying one needs no arithmetic, clock or random number, and cannot fail.
struct Effect {
  virtual ~Effect() = default;

  // Reserves the memory that applying the effect will allocate.
  Reservation room;
  // The bytes that applying the effect writes beyond its own size, as when a scalar fills a slice.
  int64_t repeated_bytes = 0;
  // Whether the effect only removes data. Such an effect is accepted even when the disk is full.
  bool only_removes = false;
  // Whether the effect applies even to a container that a restore in place has closed. That holds
  // for the steps of the restore, and for removing what a shard no longer owns.
  bool applies_when_closed = false;
  // The effect's sequence number in the EffectStream, which sets it. 0 outside a cluster.
  uint64_t sequence = 0;
};

struct QueuedWrite;
class WritePlan;

// Identifies a write that may park, and orders it among the waiters. Lower is earlier.
struct Ticket {
  Instant since;
  uint64_t serial = 0;

  auto operator<=>(const Ticket&) const = default;  // NOLINT(modernize-use-nullptr)
};

// Says which effects have been applied to a target.
struct TargetVersion {
  uint64_t count = 0;     // Goes up with each group that is applied to this object.
  uint64_t position = 0;  // The journal position of the last logged effect that was applied.
  uint64_t sequence = 0;  // The Effect::sequence of the last effect that was applied.
};

// The hash slots that this daemon's shard owns. Outside a cluster, those are all. Thread-safe.
class OwnedHashSlots {
 public:
  HashSlotSet Get() const {
    const MutexLock lock(mu_);
    return hash_slots_;
  }
  void Set(const HashSlotSet& hash_slots) {
    const MutexLock lock(mu_);
    hash_slots_ = hash_slots;
  }

 private:
  mutable Mutex mu_;
  HashSlotSet hash_slots_ ABSL_GUARDED_BY(mu_) = AllHashSlots();
};

// State that changes only by applying effects: a resource, or the catalog of resources.
//
// The Committer runs a target's planners and its protected virtual methods one at a time, so state
// that only they use needs no lock.
class EffectTarget {
 public:
  virtual ~EffectTarget() = default;

  // Whether the target has been deleted or replaced. No write stays parked at a retired target.
  bool is_retired() const { return is_retired_; }

  // Prefixes an error with the target's name, if it has one.
  virtual absl::Status WithName(const absl::Status& status) const { return status; }
  // The container whose quota the target's writes count toward. Empty for none.
  virtual absl::string_view container() const { return ""; }
  // Whether the planner of a write may have to wait for the disk, given its Write::has_rows.
  virtual bool MayWaitForDisk(bool /*has_rows*/) const { return false; }

 protected:
  // Applies an effect of the target's own type, and may move from it. Replaced data that is slow to
  // free should be moved into the effect, which is destroyed outside the lock.
  virtual void Apply(Effect& effect) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_) = 0;

  // Called after each write is planned. Returns the earliest parked write that can proceed, given
  // the plan's pending effects. That write is planned next, and must not be returned again unless
  // it parks again.
  virtual std::optional<Ticket> NextToWake(WritePlan& /*plan*/) { return std::nullopt; }

  // Upkeep makes the changes that time alone causes, such as expiry. PlanUpkeep runs once after
  // Committer::StartUpkeep, and then whenever the time UpkeepDue is reached. Neither a replay nor a
  // restore ever runs it.
  virtual bool NeedsUpkeep() const { return false; }
  virtual Instant UpkeepDue() const { return kNever; }
  virtual absl::Status PlanUpkeep(WritePlan& /*plan*/) { return absl::OkStatus(); }
  // Called by Committer::StopUpkeep, in place of a planner. The target forgets its deadlines, which
  // start afresh with the next PlanUpkeep.
  virtual void EndUpkeep() {}
  // For a reader that has brought UpkeepDue forward to `due`. Writes need not call this. `self` is
  // this target.
  void RequestUpkeep(const std::shared_ptr<EffectTarget>& self, Instant due) const {
    if (const UpkeepRequest* request = request_upkeep_) (*request)(self, due);
  }

  TargetVersion version() const ABSL_SHARED_LOCKS_REQUIRED(mu_) { return version_; }

  // Shared by readers, and exclusive only during Apply.
  mutable SharedMutex mu_;

 private:
  friend class Committer;

  using UpkeepRequest = std::function<void(const std::shared_ptr<EffectTarget>&, Instant)>;

  TargetVersion version_ ABSL_GUARDED_BY(mu_);
  std::atomic<const UpkeepRequest*> request_upkeep_ = nullptr;  // Null until upkeep first starts.

  // Guards the members from here on. `is_retired_` may be read without it.
  QueueMutex queue_mu_;
  std::list<std::shared_ptr<QueuedWrite>> writers_;
  size_t started_ = 0;  // How many of the first writers belong to a group that has started.
  std::map<Ticket, std::shared_ptr<QueuedWrite>> parked_;
  std::set<Ticket> awaiting_change_;  // The parked writes that any change is to wake.
  std::atomic<bool> is_retired_ = false;
  std::optional<Timer::Alarm> upkeep_;  // Set while upkeep is on.
  bool in_long_apply_ = false;
  std::vector<std::function<void()>> parked_readers_;
};

class Access;

// Who has sent an op, for the status page. What it points to lasts until the op has ended.
struct Sender {
  absl::string_view op;
  const Access* access = nullptr;
  absl::string_view peer;  // The client's address or process, if that is known.
};

// Describes the request that a write comes from.
struct Origin {
  // The receipt to log if the write has any effect. The planner's SetResult adds to it.
  Receipt receipt;
  // May be null. A write that is still queued or parked at cancellation or the deadline fails.
  std::shared_ptr<const Cancellation> cancellation;
  // How long the request had already waited when the write was submitted.
  std::chrono::microseconds waited{0};
  // As in Allocator. It is 1 for a write that frees memory or is part of a read.
  double share_of_spare = 0;
  // An error if the caller may open a resource but not create one.
  absl::Status may_create;
  // May be null. Called each time that the write parks, and must be quick.
  std::function<void()> on_wait;
  Sender sender;  // Only set for a write that may park.
};

// An effect and the target that it applies to.
struct Change {
  std::shared_ptr<EffectTarget> target;
  std::unique_ptr<Effect> effect;
  bool is_in_transaction = false;
};

// Collects the effects of a group of writes that commit together.
class WritePlan {
 public:
  explicit WritePlan(const Allocator& allocator, const OwnedHashSlots* owned = nullptr)
      : allocator_(allocator), owned_(owned) {}

  HashSlotSet owned_hash_slots() const {
    return owned_ != nullptr ? owned_->Get() : AllHashSlots();
  }

  const Allocator& allocator() const { return allocator_; }
  // Charges the rest of this write's allocations to `container`. For writes to the catalog, which
  // has no container of its own.
  void ChargeTo(absl::string_view container) { allocator_ = allocator_.For(container); }

  // The effects that the group has planned for `target` so far, in order. None has been applied
  // yet. All have the target's own effect type, so the target may cast them to that.
  absl::Span<const Effect* const> pending(const EffectTarget& target) const;
  // A cache in which the target's planners can keep what they derive from pending(target). It lasts
  // for the group, but is reset when an effect of the target is discarded.
  std::any& scratch(const EffectTarget& target) { return StateOf(target).scratch; }
  // A second cache like `scratch`, for Resource::Preview.
  std::any& preview(const EffectTarget& target) { return StateOf(target).preview; }
  // The planned effects of all targets, in order.
  absl::Span<const Change> changes() const { return changes_; }

  void Add(std::shared_ptr<EffectTarget> target, std::unique_ptr<Effect> effect);

  // Returns an empty plan like this one, for a planner that runs on another thread meanwhile. Adopt
  // then moves its effects here. Only for a planner that does nothing but add effects.
  WritePlan Fork() const { return WritePlan(allocator_, owned_); }
  void Adopt(WritePlan&& fork) {
    for (Change& change : fork.changes_) Add(std::move(change.target), std::move(change.effect));
  }

  // Sets the op's outputs. They are logged in the receipt, so that a retry gets them too.
  void SetResult(Outputs outputs) { result_ = std::move(outputs); }
  // Logs a receipt other than the write's own, such as one from another shard. The write must have
  // an effect, and must not fail.
  void AddReceipt(Receipt receipt) { receipts_.push_back(std::move(receipt)); }

  // Whether the write is a transaction, whose planner runs other planners in turn. All pending
  // effects are then its own, and it may yet fail or park after one of those planners has returned.
  bool is_transaction() const { return is_transaction_; }
  // For a planner's changes to state that no effect carries, such as who is to be woken. IfKept
  // runs `change` at once or, in a transaction, when all of it has been planned. IfDiscarded runs
  // `undo` if the write is a transaction that then fails or parks. Later undos run first.
  template <typename Function>
  void IfKept(Function change) {
    is_transaction_ ? if_kept_.push_back(std::move(change)) : change();
  }
  void IfDiscarded(std::function<void()> undo) {
    if (is_transaction_) if_discarded_.push_back(std::move(undo));
  }

  // A planner calls this before work that its Write::cost_bytes could not foresee, such as copying
  // a resource to apply pending effects. Fails if a transaction must first move to a thread for
  // long work, which it learns of through `on_spend`.
  absl::Status Spend(int64_t bytes) const {
    return on_spend_ != nullptr ? on_spend_(bytes) : absl::OkStatus();
  }
  void OnSpend(std::function<absl::Status(int64_t)> on_spend) { on_spend_ = std::move(on_spend); }

  // A planner that cannot account for pending() returns this status. It then runs again, at the
  // head of the next group. A transaction cannot get past its own effects that way, and fails.
  absl::Status Postpone();

  // A planner that has to wait returns this status, and holds up no other write. It runs again when
  // NextToWake names its ticket, when `until` comes, and perhaps for no reason.
  absl::Status Park(Instant until = kNever) {
    parked_until_ = until;
    return absl::AbortedError("parked");
  }
  // Like Park, and the write also runs again after every change of the target. For a transaction
  // whose need depends on its own pending effects, which NextToWake does not see.
  absl::Status ParkUntilChange(Instant until) {
    awaits_change_ = true;
    return Park(until);
  }
  // For a transaction: whether one of its planners has just parked. It must then call ParkAt with
  // that planner's target, and runs again by `until` at the latest.
  bool is_parking() const { return parked_until_.has_value(); }
  void ParkAt(std::shared_ptr<EffectTarget> target, Instant until) {
    parked_at_ = std::move(target);
    parked_until_ = std::min(parked_until_.value_or(kNever), until);
  }
  // The ticket of the write being planned. Only a write with a `give_up` has one.
  const Ticket& ticket() const { return ticket_; }

 private:
  friend class Committer;

  struct TargetState {
    const EffectTarget* target = nullptr;
    absl::InlinedVector<const Effect*, 2> effects;
    std::any scratch;
    std::any preview;
  };

  TargetState& StateOf(const EffectTarget& target);
  // Ends the planning of one write. Unless `is_kept`, discards all effects but the first `count`.
  void EndWrite(bool is_kept, size_t count);

  Allocator allocator_;
  const OwnedHashSlots* owned_;
  std::vector<Change> changes_;
  absl::InlinedVector<TargetState, 1> targets_;  // Searched linearly: a group has few.
  std::vector<Receipt> receipts_;
  Outputs result_;
  bool postponed_ = false;
  std::optional<Instant> parked_until_;
  std::shared_ptr<EffectTarget> parked_at_;
  bool awaits_change_ = false;
  Ticket ticket_;
  bool is_transaction_ = false;
  std::function<absl::Status(int64_t)> on_spend_;
  std::vector<std::function<void()>> if_kept_;
  std::vector<std::function<void()>> if_discarded_;
};

// A request to change state.
struct Write {
  // The targets that `plan` reads and changes, without duplicates and all in one container. No
  // other write to any of them comes between planning and applying.
  absl::InlinedVector<std::shared_ptr<EffectTarget>, 1> targets;

  // Roughly the bytes that planning and applying will touch.
  int64_t cost_bytes = 0;

  // Validates, reserves memory and adds effects, but changes nothing itself. If it fails, the
  // effects that it added are discarded.
  std::function<absl::Status(WritePlan&)> plan;

  // Required if the write may park, which it does at its first target unless it calls ParkAt. Runs
  // in place of `plan` when the wait is abandoned, and returns the write's error. `cause` is
  // DEADLINE_EXCEEDED, CANCELLED or, if a target has been retired, ABORTED.
  std::function<absl::Status(WritePlan&, absl::StatusCode cause)> give_up = nullptr;
  // Says in words what the parked write waits for. Runs as a planner does, and changes nothing.
  std::function<std::string(WritePlan&)> awaited = nullptr;

  bool is_transaction = false;  // See WritePlan::is_transaction.
  bool has_rows = false;        // Whether the submitter keeps the rows that it names in memory.
};

template <typename Result>
using Callback = std::function<void(Result)>;

// Receives every change before it is applied.
class EffectLog {
 public:
  virtual ~EffectLog() = default;

  // Records `changes` and `receipts` atomically, and calls `done` once, on any thread, with their
  // journal position, or 0 if they need no record. Both spans stay valid until then. The changes
  // are applied unless `done` gets an error.
  virtual void Append(absl::Span<const Change> changes, absl::Span<const Receipt> receipts,
                      Callback<absl::StatusOr<uint64_t>> done) = 0;
};

}  // namespace tensoryard
