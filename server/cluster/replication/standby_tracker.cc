#include "server/cluster/replication/standby_tracker.h"

#include "absl/cleanup/cleanup.h"
#include "base/log.h"
#include "base/text.h"
#include "resources/replication/copy.h"
#include "server/cluster/membership/succession.h"

namespace tensoryard::cluster {
namespace {

using std::chrono::milliseconds;

constexpr milliseconds kHeartbeatPeriod(100);
// A standby that is further behind would make writers wait noticeably as it joins.
constexpr milliseconds kLagToJoin(200);
constexpr milliseconds kLongestStall(2000);

}  // namespace

bool StandbyTracker::Standby::HasCaughtUp(Instant::duration behind, Instant::duration patience) {
  if (behind < least_behind) {
    least_behind = behind;
    last_gain = Now();
  }
  // With a slow disk, or beside fast writers, a standby gets no closer until writes wait for it.
  // One that has gone silent has not stalled in this sense, so this goes by its last answer.
  const bool has_stalled = heard.load() - last_gain > kLongestStall;
  return behind < kLagToJoin || (has_stalled && behind < patience / 2);
}

absl::Status StandbyTracker::Replace(uint64_t id, const Cancellation& call) {
  while (true) {
    TY_RETURN_IF_ERROR(call.Check());
    {
      const MutexLock lock(mu_);
      const auto earlier =
          std::ranges::find(standbys_, id, [](const StandbyPtr& each) { return each->copy.id(); });
      if (earlier == standbys_.end()) return absl::OkStatus();
      (*earlier)->call->Cancel();
    }
    context_.directory.Wake();
    std::this_thread::sleep_for(milliseconds(10));
  }
}

absl::StatusOr<StandbyTracker::Dump> StandbyTracker::OpenReader(const peer::Hello& hello,
                                                                Standby& standby) {
  EffectStream& stream = *context_.store.stream();
  const Catalog& catalog = context_.manager.catalog();
  // A standby must store all that its primary does, or its position would overstate its folder.
  if (hello.default_is_memory() && catalog.default_durability() != Durability::kMemory) {
    return absl::FailedPreconditionError(
        "its --durability is `memory` and the primary's is not, so it would not store what that "
        "does; restart it with the primary's");
  }
  const bool has_memory = hello.history() != 0;
  const StreamPosition position = {has_memory ? hello.history() : hello.stored_history(),
                                   has_memory ? hello.sequence() : hello.stored_sequence()};
  if (has_memory && stream.SharesMemoryWith(position)) {
    standby.reader = stream.OpenReader(position, /*lacks_memory=*/false);
    if (standby.reader != nullptr) return Dump::kNone;
  }
  // Opening this reader also makes the stream keep every item from now on.
  TY_ASSIGN_OR_RETURN(auto from_now, OpenReaderForCopy(context_.store));
  if (hello.memory_containers() == MemoryContainersFingerprint(catalog)) {
    standby.reader = stream.OpenReader(position, /*lacks_memory=*/true);
    standby.dump_through = from_now->start().sequence;
    if (standby.reader != nullptr) return Dump::kMemory;
  }
  for (const auto& [container, settings] : catalog.ListSettings()) {
    if (!hello.default_is_memory() || !settings.kept_journaled) continue;
    return Error(absl::StatusCode::kFailedPrecondition,
                 "the primary keeps container %s journaled despite --durability memory, and a copy "
                 "would not be; give that container a durability of its own",
                 Quote(container));
  }
  standby.reader = std::move(from_now);
  return Dump::kEverything;
}

absl::Status StandbyTracker::Serve(BlockingCall& call, const peer::Hello& hello) {
  const auto standby = std::make_shared<Standby>();
  standby->copy.set_id(hello.id());
  standby->copy.set_run(hello.run());
  standby->copy.set_address(hello.address());
  standby->call = std::make_shared<Cancellation>();
  TY_ASSIGN_OR_RETURN(const ViewPtr view, context_.directory.ViewFrom(hello.revision()));
  TY_ASSIGN_OR_RETURN(const Admission::PermitPtr permit,
                      context_.admission.Enter({.wait = standby->call}));
  if (context_.directory.view()->TermOf(context_.shard()) != hello.term())
    return absl::UnavailableError("its term has ended");
  standby->call->Watch([&call] { call.Cancel(); });
  const absl::Cleanup unwatch = [&] { standby->call->Watch(nullptr); };
  TY_RETURN_IF_ERROR(Replace(hello.id(), *standby->call));

  EffectStream& stream = *context_.store.stream();
  TY_ASSIGN_OR_RETURN(const Dump dump, OpenReader(hello, *standby));
  {
    const MutexLock lock(mu_);
    if (std::ranges::count(standbys_, hello.id(),
                           [](const StandbyPtr& each) { return each->copy.id(); }) > 0)
      return absl::UnavailableError("that daemon has called twice");
    standbys_.push_back(standby);
  }
  LogInfo("standby %s %s", Printable(hello.address()),
          dump == Dump::kEverything ? "gets a copy" : "goes on where it was");
  absl::Status status;
  {
    FlowSender sender(call, standby);
    const auto manager = std::ref(context_.manager);
    if (dump == Dump::kEverything) {
      status = sender.SendDump(stream, standby->reader->start(),
                               std::bind_front(WriteEverything, manager));
    } else if (dump == Dump::kMemory) {
      status =
          sender.SendDump(stream, standby->reader->start(),
                          std::bind_front(WriteMemoryContainers, manager), standby->dump_through);
    }
    for (Instant until = Now(); status.ok(); until = Now() + kHeartbeatPeriod)
      status = sender.SendItems(until);
  }
  if (absl::IsResourceExhausted(status))
    LogWarning("standby %s has to start again: %s", Printable(hello.address()), status.message());
  context_.directory.Wake();
  return status;
}

void StandbyTracker::Maintain(uint64_t term) {
  ViewPtr view;
  const Instant::duration patience = context_.settings().lease() * 2 / 5;
  state::Shard wanted;
  *wanted.add_in_sync() = CopyOf(context_.directory.self());
  std::vector<StandbyPtr> leaving;
  {
    const MutexLock lock(mu_);
    view = context_.directory.view();  // Under the lock, so that it is no older than any standby.
    std::erase_if(standbys_,
                  [](const StandbyPtr& each) { return each->has_ended && !each->required_from; });
    for (const StandbyPtr& standby : standbys_) {
      const auto member = view->members.find(standby->copy.id());
      const bool is_member =
          member != view->members.end() && member->second.run() == standby->copy.run();
      if (!is_member) standby->call->Cancel();
      const Instant::duration behind =
          std::max(standby->reader->lag(), Now() - standby->heard.load());
      const bool is_sound = is_member && !standby->has_ended && standby->is_stored;
      if (!standby->required_from && is_sound && standby->HasCaughtUp(behind, patience))
        standby->required_from = standby->reader->SetRequired(true);
      if (!standby->required_from) continue;
      if (!is_sound || behind > patience) {
        leaving.push_back(standby);
      } else if (standby->reader->acknowledged() >= *standby->required_from) {
        *wanted.add_in_sync() = standby->copy;
      }
    }
  }
  const auto runs = [](const state::Shard& shard) {
    std::set<uint64_t> all;
    for (const state::Shard::Copy& copy : shard.in_sync()) all.insert(copy.run());
    return all;
  };
  const auto shard = view->shards.find(context_.shard());
  if (shard == view->shards.end() || (leaving.empty() && runs(wanted) == runs(shard->second)))
    return;
  const absl::StatusOr<ViewPtr> stored = context_.directory.Update([&](State& state) {
    if (state.TermOf(context_.shard()) != term || state.PrimaryOf(context_.shard()) == nullptr ||
        !IsInSync(state, context_.directory.self())) {
      return absl::AbortedError("its term has ended");
    }
    state::Shard& own = state.shards[context_.shard()];
    *own.mutable_in_sync() = wanted.in_sync();
    for (const state::Shard::Copy& copy : own.in_sync()) own.mutable_given_up()->erase(copy.id());
    return absl::OkStatus();
  });
  // Keep waiting for the leaving standbys unless etcd has dropped them and the lease is valid.
  // Without a lease the waiting writes cannot be acknowledged, and must not count as acknowledged.
  if (!stored.ok() || !context_.directory.HasLease()) return;
  Log(leaving.empty() ? LogLevel::kInfo : LogLevel::kWarning, "standbys in sync: %d",
      wanted.in_sync_size() - 1);
  for (const StandbyPtr& standby : leaving) {
    context_.store.stream()->ExpectReturn();
    standby->reader->SetRequired(false);
    const MutexLock lock(mu_);
    standby->required_from.reset();
    standby->least_behind = Instant::duration::max();
  }
}

void StandbyTracker::Clear() {
  const MutexLock lock(mu_);
  standbys_.clear();
}

}  // namespace tensoryard::cluster
