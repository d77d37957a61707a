#include "server/cluster/roles.h"

#include "resources/table/table.h"
#include "server/cluster/tasks.h"
#include "tensor/log.h"

namespace tensoryard::cluster {
namespace {

constexpr std::chrono::milliseconds kTick(50);

enum class Duty { kNone, kLeave, kCampaign };

// What a daemon that does not lead has to do about its shard's record.
Duty NextDuty(const State& state, const state::Member& self, uint64_t session, bool is_whole) {
  const auto shard = state.shards.find(self.shard());
  if (shard == state.shards.end() || state.MemberWith(session) == nullptr) return Duty::kNone;
  const auto& in_sync = shard->second.in_sync();
  const auto own = std::ranges::find(in_sync, self.id(), &state::Shard::Copy::id);
  if (own == in_sync.end()) return Duty::kNone;
  // A restart may have cost it writes. If no other daemon has them either, it is the best there is.
  if (in_sync.size() > 1 && (own->run() != self.run() || !is_whole)) return Duty::kLeave;
  return state.PrimaryOf(self.shard()) == nullptr && is_whole ? Duty::kCampaign : Duty::kNone;
}

}  // namespace

void Roles::Start() { thread_ = std::jthread(std::bind_front(&Roles::Run, this)); }

void Roles::Stop() {
  thread_.request_stop();
  parts_.directory.Wake();
  thread_ = {};
}

void Roles::Run(const std::stop_token& stop) {
  while (!stop.stop_requested()) {
    const ViewPtr view = parts_.directory.view();
    Step(*view);
    parts_.directory.AwaitChange(view, kTick);
  }
  following_.Stop();
  StepDown();
}

void Roles::Step(const View& view) {
  const state::Member* primary = view.PrimaryOf(parts_.shard());
  const bool leads = primary != nullptr && primary->session() == parts_.directory.session();
  const uint64_t term = leads ? view.TermOf(parts_.shard()) : 0;
  if (term != term_) StepDown();
  if (term != term_) Lead(term);
  if (!leads) StandBy(view);
  const bool has_lease = parts_.directory.HasLease();
  HoldExpiries(!has_lease);
  if (!has_lease) return;
  if (leads) {
    standbys_.Maintain(term);
    moves_.Maintain();
  }
  const auto tidy = [this](State& state) {
    const bool has_released = holds_.EraseReleased(state);
    return Tidy(state) || has_released ? absl::OkStatus() : absl::AbortedError("all is tidy");
  };
  if (State state = view; tidy(state).ok()) parts_.directory.Update(tidy).IgnoreError();
}

void Roles::StandBy(const View& view) {
  const state::Member& self = parts_.directory.self();
  const uint64_t session = parts_.directory.session();
  const Duty duty = NextDuty(view, self, session, following_.is_whole());
  if (duty == Duty::kNone) {
    following_.Start();
    return TellIfPartial(view);
  }
  if (duty == Duty::kCampaign) following_.Stop();
  parts_.directory
      .Update([&](State& state) {
        if (NextDuty(state, self, session, following_.is_whole()) != duty)
          return absl::AbortedError("another daemon came first");
        state::Shard& shard = state.shards[self.shard()];
        auto& in_sync = *shard.mutable_in_sync();
        if (duty == Duty::kLeave) {
          in_sync.erase(
              std::ranges::find(std::as_const(in_sync), self.id(), &state::Shard::Copy::id));
          return absl::OkStatus();
        }
        // The others may have more or less than it has of what was never acknowledged.
        in_sync.Clear();
        *in_sync.Add() = CopyOf(self);
        shard.set_term(shard.term() + 1);
        shard.set_primary(session);
        Tidy(state);
        return absl::OkStatus();
      })
      .IgnoreError();
}

void Roles::HoldExpiries(bool holds) {
  if (!holds) return expiry_holds_.reset();
  if (expiry_holds_) return;
  expiry_holds_.emplace();
  for (const EntryPtr& entry : parts_.manager.catalog().EntriesOf(0)) {
    if (const auto table = std::dynamic_pointer_cast<Table>(entry->resource))
      expiry_holds_->push_back(table->HoldExpiry());
  }
}

void Roles::TellIfPartial(const View& view) {
  const auto tell = [this](State& state) {
    const auto own = state.members.find(parts_.directory.self().id());
    const bool is_partial = !following_.is_whole();
    if (own == state.members.end() || own->second.session() != parts_.directory.session() ||
        own->second.is_partial() == is_partial) {
      return absl::AbortedError("there is nothing to tell");
    }
    own->second.set_is_partial(is_partial);
    return absl::OkStatus();
  };
  if (State state = view; tell(state).ok()) parts_.directory.Update(tell).IgnoreError();
}

void Roles::Lead(uint64_t term) {
  following_.Stop();
  following_.Forget();
  DropPrivateDrafts(parts_.manager);
  parts_.store.stream()->Lead(parts_.settings().waits_for_standbys);
  parts_.manager.SetUpkeep(true);
  parts_.admission.Open(term_ = term);
  chores_ = std::jthread(std::bind_front(&Roles::DoChores, this));
  LogInfo("is the primary of shard %s, in term %d", parts_.shard(), term);
}

void Roles::StepDown() {
  if (term_ == 0) return;
  // In this order, so that no write is acknowledged that its standbys have not been waited for.
  parts_.admission.Close();
  parts_.store.stream()->StopLeading();
  chores_ = {};
  parts_.admission.AwaitAllPasses();
  parts_.manager.committer().Drain();
  parts_.manager.SetUpkeep(false);
  standbys_.Clear();
  LogInfo("is no longer the primary of shard %s", parts_.shard());
  term_ = 0;
}

void Roles::DoChores(const std::stop_token& stop) {
  for (absl::Status last; !stop.stop_requested();) {
    const ViewPtr view = parts_.directory.view();
    absl::Status status = SwapCommitted(parts_);
    status.Update(RemoveLeftovers(parts_));
    if (!status.ok() && !absl::IsUnavailable(status) && !absl::IsCancelled(status) &&
        status != last)
      LogError("cannot finish a commit or a move, and keeps trying: %s", status.message());
    last = status;
    moves_.FetchNext();
    // So that the next move need not wait for the next look at etcd.
    if (view->PlannedFor(parts_.shard()) != view->SlotsOf(parts_.shard())) parts_.directory.Poke();
    parts_.directory.AwaitChange(view, kTick);
  }
}

}  // namespace tensoryard::cluster
