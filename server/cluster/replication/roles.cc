#include "server/cluster/replication/roles.h"

#include "base/log.h"
#include "base/text.h"
#include "resources/replication/copy.h"
#include "resources/replication/shard_contents.h"
#include "server/cluster/membership/succession.h"
#include "server/cluster/replication/snapshot_copies.h"
#include "server/cluster/replication/tasks.h"

namespace tensoryard::cluster {
namespace {

constexpr std::chrono::milliseconds kTick(50);

}  // namespace

absl::Status Roles::Start() {
  const StreamPosition position = context_.store.stream()->position();
  if (position.term == 0 && position.last_write > 0) {
    TY_ASSIGN_OR_RETURN(const uint64_t contents, ContentsFingerprint(context_.manager));
    follower_.SetContents(contents);
  }
  thread_ = std::jthread(std::bind_front(&Roles::Run, this));
  lease_watcher_ = std::jthread(std::bind_front(&Roles::HoldExpiryWithoutLease, this));
  return absl::OkStatus();
}

void Roles::FinishWrites() {
  context_.store.stream()->FinishWrites(Now() + context_.settings().lease() / 5);
}

void Roles::Stop() {
  thread_.request_stop();
  lease_watcher_.request_stop();
  context_.directory.Wake();
  thread_ = {};
  lease_watcher_ = {};
}

void Roles::Run(const std::stop_token& stop) {
  while (!stop.stop_requested()) {
    const ViewPtr view = context_.directory.view();
    Step(*view);
    context_.directory.AwaitChange(view, kTick);
  }
  follower_.Stop();
  const uint64_t term = term_;
  FinishWrites();
  StepDown();
  if (term != 0 && context_.directory.HasLease()) floor_.Raise(term);
}

void Roles::Step(const View& view) {
  const state::Member* primary = view.PrimaryOf(context_.shard());
  const bool is_primary = primary != nullptr && primary->session() == context_.directory.session();
  const bool leads = is_primary && IsInSync(view, *primary);
  const uint64_t term = leads ? view.TermOf(context_.shard()) : 0;
  if (is_primary && !leads) FinishWrites();
  if (term != term_) StepDown();
  if (term != term_) Lead(term);
  UpdateProblem();
  if (is_primary && !leads) return Resign();
  leads ? HandOverIfUnfit(view) : StandBy(view);
  if (!context_.directory.HasLease()) return;
  Report(*context_.directory.view());
  if (leads) {
    standbys_.Maintain(term);
    moves_.Maintain();
    floor_.Maintain(term);
  }
  const auto tidy = [this](State& state) {
    const bool has_released = coordinator_.EraseReleased(state);
    return Tidy(state) || has_released ? absl::OkStatus() : absl::AbortedError("all is tidy");
  };
  if (State state = view; tidy(state).ok()) context_.directory.Update(tidy).IgnoreError();
}

void Roles::StandBy(const View& view) {
  if (view.PrimaryOf(context_.shard()) != nullptr) return follower_.Start();
  const auto campaign = [this](State& state) {
    const state::Member* self = DescribeSelf(state);
    if (self == nullptr || !MayLead(state, *self))
      return absl::AbortedError("it is not the successor");
    had_standbys_ = state.shards[context_.shard()].in_sync_size() > 1 ||
                    std::ranges::any_of(state.members, [&](const auto& other) {
                      return other.first != self->id() && other.second.shard() == self->shard();
                    });
    BeginTerm(state, *self);
    Tidy(state);
    return absl::OkStatus();
  };
  follower_.Stop();  // So that this daemon's position stops changing.
  if (context_.directory.IsGathering()) return;
  if (State state = view; campaign(state).ok()) context_.directory.Update(campaign).IgnoreError();
}

void Roles::Resign() {
  const auto resign = [this](State& state) {
    state::Shard& shard = state.shards[context_.shard()];
    if (shard.primary() != context_.directory.session())
      return absl::AbortedError("it has resigned");
    shard.clear_primary();
    Tidy(state);
    return absl::OkStatus();
  };
  context_.directory.Update(resign).IgnoreError();
}

void Roles::HandOverIfUnfit(const View& view) {
  EffectStream& stream = *context_.store.stream();
  bool has_successor = context_.directory.HasLease() && context_.directory.refusal().ok() &&
                       !HealthyStandbys(view, context_.shard()).empty();
  if (has_successor && (!disk_problem_.ok() || stream.has_refusals())) {
    const auto hand_over = [this](State& state) {
      const state::Member* self = DescribeSelf(state);
      if (self == nullptr || state.PrimaryOf(context_.shard()) != self)
        return absl::AbortedError("its term has ended");
      return IsInSync(state, *self) ? HandOver(state, context_.shard()) : absl::OkStatus();
    };
    has_successor = context_.directory.Update(hand_over).ok();
    if (has_successor) LogWarning("hands its shard to a standby, since its disk refuses writes");
  }
  stream.HoldRefusals(has_successor);
}

void Roles::HoldExpiryWithoutLease(const std::stop_token& stop) {
  for (std::vector<std::shared_ptr<void>> holds; !stop.stop_requested();) {
    if (context_.directory.HasLease()) {
      holds.clear();
    } else if (holds.empty()) {
      for (const EntryPtr& entry : context_.manager.catalog().EntriesOf(0))
        holds.push_back(entry->resource->HoldExpiry());
    }
    context_.directory.AwaitChange(context_.directory.view(), kTick);
  }
}

void Roles::UpdateProblem() {
  disk_problem_ = context_.store.CheckDisk();
  const absl::Status problem =
      disk_problem_.ok() || follower_.holds_more() ? follower_.problem() : disk_problem_;
  // Report only a new status code. The figures in a message keep changing, and each change would
  // cost a transaction in etcd.
  if (problem.code() != problem_.code()) problem_ = problem;
}

const state::Member* Roles::DescribeSelf(State& state) const {
  const auto own = state.members.find(context_.directory.self().id());
  if (own == state.members.end() || own->second.session() != context_.directory.session())
    return nullptr;
  state::Member& self = own->second;
  self.set_is_partial(!follower_.is_whole());
  self.set_holds_more(follower_.holds_more());
  self.set_problem(Printable(Truncate(problem_.message(), 500)));
  self.clear_position();
  self.clear_resource_count();
  self.clear_contents();
  if (follower_.is_whole() && (self.holds_more() || state.PrimaryOf(self.shard()) == nullptr)) {
    *self.mutable_position() = ToPosition(context_.store.stream()->position());
    self.set_resource_count(context_.manager.catalog().EntriesOf(0).size());
    if (self.position().term() == 0) self.set_contents(follower_.contents());
  }
  return &self;
}

void Roles::Report(const View& view) {
  const auto report = [this](State& state) {
    const auto own = state.members.find(context_.directory.self().id());
    const std::string before = own != state.members.end() ? own->second.SerializeAsString() : "";
    const state::Member* self = DescribeSelf(state);
    const bool has_changed = self != nullptr && self->SerializeAsString() != before;
    return has_changed ? absl::OkStatus() : absl::AbortedError("there is nothing to report");
  };
  if (State state = view; report(state).ok()) context_.directory.Update(report).IgnoreError();
}

void Roles::Lead(uint64_t term) {
  follower_.Stop();
  follower_.Reset();
  DropPrivateDrafts(context_.manager);
  EffectStream& stream = *context_.store.stream();
  stream.Lead(term, context_.settings().waits_for_standbys);
  if (had_standbys_) stream.ExpectReturn();
  // Save the state and raise the floor before any write, so that an older copy of this folder
  // cannot pass for the current one. Ignore failures: a bad disk must not keep the shard from being
  // read.
  context_.directory.Save().IgnoreError();
  if (MakeDurable(context_.store).ok()) floor_.Raise(term);
  context_.manager.SetUpkeep(true);
  context_.admission.Open(term_ = term);
  chores_ = std::jthread(std::bind_front(&Roles::DoChores, this));
  LogInfo("is the primary of shard %s, in term %d", context_.shard(), term);
}

void Roles::StepDown() {
  if (term_ == 0) return;
  // Close admission first, so that no write is acknowledged without having waited for the standbys.
  context_.admission.Close();
  context_.store.stream()->StopLeading();
  chores_ = {};
  context_.admission.AwaitAllPermits();
  context_.manager.committer().Drain();
  context_.manager.SetUpkeep(false);
  standbys_.Clear();
  LogInfo("is no longer the primary of shard %s", context_.shard());
  term_ = 0;
}

void Roles::DoChores(const std::stop_token& stop) {
  for (absl::Status last; !stop.stop_requested();) {
    const ViewPtr view = context_.directory.view();
    absl::Status status = SwapCommitted(context_);
    status.Update(RemoveLeftovers(context_));
    if (!status.ok() && !absl::IsUnavailable(status) && !absl::IsCancelled(status) &&
        status != last)
      LogError("cannot finish a commit or a move, and keeps trying: %s", status.message());
    last = status;
    const bool has_moves =
        view->PlannedFor(context_.shard()) != view->HashSlotsOf(context_.shard());
    // Snapshots' files come before the hash slots, since a drained shard may be shut down at once.
    // A file that cannot be had must not stop the moves, and Snapshots reports it.
    if (has_moves) FetchMissingSnapshotParts(context_).IgnoreError();
    moves_.FetchNext();
    // While moves are planned, poll etcd early, so that the next one starts sooner.
    if (has_moves) context_.directory.Poke();
    context_.directory.AwaitChange(view, kTick);
  }
}

}  // namespace tensoryard::cluster
