#include "server/cluster/core/admission.h"

#include <algorithm>

namespace tensoryard::cluster {

class Admission::Permit final : public Router::Permit {
 public:
  Permit(Admission& admission, const HashSlotSet& claimed,
         std::shared_ptr<Cancellation> wait) ABSL_NO_THREAD_SAFETY_ANALYSIS
      : claimed(claimed),
        wait(std::move(wait)),
        serial(++admission.permits_issued_),
        admission_(admission),
        term_(admission.open_term_),
        place_(admission.permits_.insert(admission.permits_.end(), this)) {
    epoch = admission.epoch_;
  }

  ~Permit() override {
    const MutexLock lock(admission_.mu_);
    admission_.permits_.erase(place_);
    if (admission_.awaiting_ > 0) admission_.returned_.notify_all();
  }

  absl::Status Check(const absl::Status& outcome) const override {
    // Check the lease before the term: a new lease comes only after the old term has been closed.
    if (!admission_.directory_.HasLease() || admission_.serving_term_ != term_)
      return absl::UnavailableError("this daemon lost its lease or its term during the op");
    if (is_recalled && absl::IsCancelled(outcome))
      return absl::UnavailableError("its slot is being handed to another shard");
    return absl::OkStatus();
  }

  const HashSlotSet claimed;
  const std::shared_ptr<Cancellation> wait;
  const uint64_t serial;
  std::atomic<bool> is_recalled = false;

 private:
  Admission& admission_;
  const uint64_t term_;
  const std::list<Permit*>::iterator place_;
};

void Admission::Adopt(const View& view) {
  const std::string& shard = directory_.settings().shard;
  const state::Member* primary = view.PrimaryOf(shard);
  const bool leads = primary != nullptr && primary->session() == directory_.session();
  std::vector<Closed> closed;
  for (const state::Hold& hold : view.generation.holds()) {
    if (hold.stage() == state::Hold::OPEN || !hold.shards().contains(shard)) continue;
    closed.push_back(
        {hold.container(), hold.has_table() ? std::optional(hold.table()) : std::nullopt});
    if (!hold.has_new_table()) continue;
    // Nothing may write to a table while it is copied. A claim does not name the table if it is for
    // a draft, a transaction or a handle with an earlier name, but it does have the hash slot.
    if (!hold.only_adds())
      closed.back().hash_slots = OneHashSlot(HashSlotOfName({hold.container(), hold.table()}));
    closed.push_back({hold.container(), hold.new_table()});
  }
  const HashSlotSet owned = view.HashSlotsOf(shard);

  const MutexLock lock(mu_);
  if (owned != owned_ || closed != closed_) ++epoch_;
  owned_ = owned;
  closed_ = std::move(closed);
  own_term_ = leads ? view.TermOf(shard) : 0;
  has_leftovers_ = leads && view.shards.at(shard).has_leftovers();
  if (view.hash_slots.move().id() != move_) frozen_.reset();
  move_ = view.hash_slots.move().id();
  if (!is_leading()) serving_term_ = 0;
}

void Admission::Open(uint64_t term) {
  const MutexLock lock(mu_);
  open_term_ = term;
  ++epoch_;
  serving_term_ = is_leading() ? term : 0;
}

void Admission::Close() {
  const MutexLock lock(mu_);
  serving_term_ = open_term_ = 0;
  Recall([](const Permit&) { return true; });
}

void Admission::AwaitAllPermits() {
  const MutexLock lock(mu_);
  AwaitNone([](const Permit&) { return true; });
}

bool Admission::HasHashSlots() const {
  const MutexLock lock(mu_);
  return is_leading() && owned_.any();
}

absl::Status Admission::Check(const Claim& claim) const {
  const auto refuse = [this](absl::string_view why) {
    return Error(absl::StatusCode::kUnavailable, "the daemon at %s, of shard %s, %s",
                 directory_.self().address(), directory_.settings().shard, why);
  };
  if (!is_leading()) return refuse("is not its primary");
  if (!directory_.HasLease()) return refuse("has no lease from etcd");
  if (!Includes(owned_, claim.hash_slots) || (owned_.none() && !claim.container.empty()))
    return refuse("does not own the slot");
  if ((claim.hash_slots & frozen_).any()) return refuse("is handing the slot to another shard");
  if (claim.reads_feed && has_leftovers_) return refuse("is removing what it no longer owns");
  for (const auto& [container, until] : pauses_) {
    if (container == claim.container && claim.name && !claim.continues_request && Now() < until)
      return refuse("is pausing for a backup or a snapshot");
  }
  const auto concerns = [&](const Closed& closed) {
    return closed.container == claim.container &&
           (!closed.table || !claim.name || *closed.table == *claim.name ||
            (closed.hash_slots & claim.hash_slots).any());
  };
  if (claim.epoch.value_or(epoch_) != epoch_ || std::ranges::any_of(closed_, concerns))
    return refuse("is committing a change together with the other shards");
  return absl::OkStatus();
}

absl::StatusOr<Admission::PermitPtr> Admission::Enter(const Claim& claim) {
  const MutexLock lock(mu_);
  TY_RETURN_IF_ERROR(Check(claim));
  auto permit = std::make_unique<Permit>(
      *this, claim.takes_all_hash_slots ? owned_ & ~frozen_ : claim.hash_slots, claim.wait);
  if (claim.takes_all_hash_slots) permit->hash_slots = permit->claimed;
  return permit;
}

void Admission::Drain() {
  const MutexLock lock(mu_);
  AwaitNone([last = permits_issued_](const Permit& permit) {
    return permit.serial <= last && !permit.wait;
  });
}

void Admission::Freeze(const state::Move& move) {
  const HashSlotSet hash_slots = HashSlotsFromBytes(move.slots()).value_or(HashSlotSet());
  const MutexLock lock(mu_);
  if (move_ != move.id()) return;
  frozen_ = hash_slots;
  RecallAndAwait(hash_slots);
}

void Admission::Clear(const HashSlotSet& hash_slots) {
  const MutexLock lock(mu_);
  RecallAndAwait(hash_slots);
}

void Admission::RecallAndAwait(const HashSlotSet& hash_slots) {
  const auto has_any = [&, last = permits_issued_](const Permit& permit) {
    return permit.serial <= last && (permit.claimed & hash_slots).any();
  };
  Recall(has_any);
  AwaitNone(has_any);
}

void Admission::Thaw() {
  const MutexLock lock(mu_);
  frozen_.reset();
}

void Admission::Pause(const std::string& container, Instant until) {
  const MutexLock lock(mu_);
  pauses_.emplace(container, until);
}

void Admission::Resume(const std::string& container, Instant until) {
  const MutexLock lock(mu_);
  pauses_.erase({container, until});
}

void Admission::Recall(const std::function<bool(const Permit&)>& matches) {
  std::vector<std::shared_ptr<Cancellation>> waits;
  for (Permit* permit : permits_) {
    if (permit->wait == nullptr || !matches(*permit)) continue;
    permit->is_recalled = true;
    waits.push_back(permit->wait);
  }
  mu_.unlock();
  for (const auto& wait : waits) wait->Cancel();
  mu_.lock();
}

void Admission::AwaitNone(const std::function<bool(const Permit&)>& matches) {
  ++awaiting_;
  while (std::ranges::any_of(permits_, [&](const Permit* permit) { return matches(*permit); }))
    returned_.wait(mu_);
  --awaiting_;
}

}  // namespace tensoryard::cluster
