#include "server/cluster/replication/commit_coordinator.h"

#include "resources/snapshots/snapshot_backend.h"
#include "wire/conversion.h"

namespace tensoryard::cluster {
namespace {

absl::Status Dropped() {
  return absl::UnavailableError(
      "a shard failed over before all had committed; nothing has changed");
}

// Fails while another swap in `container` is closing or committed. So swaps of one container take
// turns, and no backup begins during one.
absl::Status CheckNoSwap(const State& state, const std::string& container, uint64_t own) {
  for (const state::Hold& hold : state.generation.holds()) {
    if (hold.id() != own && hold.container() == container && hold.stage() != state::Hold::OPEN)
      return absl::UnavailableError("another change to the container has not reached all shards");
  }
  return absl::OkStatus();
}

// Fails if the hold is a rename, and a backup or a snapshot of its container is being taken.
absl::Status CheckMayRename(const State& state, const state::Hold& own) {
  for (const state::Hold& hold : state.generation.holds()) {
    if (own.has_new_table() && hold.purpose() == state::Hold::BACKUP &&
        hold.container() == own.container())
      return absl::UnavailableError(
          "the table cannot be renamed during a backup or a snapshot of its container");
  }
  return absl::OkStatus();
}

// Fails if the hold's container is being restored in place, unless the hold is a step of that.
absl::Status CheckNotClosed(const State& state, const state::Hold& hold) {
  const storage::SnapshotList& snapshots = state.generation.snapshots();
  if (hold.undo() != 0) {
    const storage::Snapshot* undo = FindSnapshot(snapshots, hold.undo());
    return undo != nullptr && undo->owner() == hold.session() ? absl::OkStatus() : Dropped();
  }
  if (hold.purpose() == state::Hold::SETTINGS || !ClosedBy(snapshots).contains(hold.container()))
    return absl::OkStatus();
  return absl::UnavailableError("the container is being restored in place");
}

// For each table, how many shards would give it which incarnation.
using Votes = std::map<std::string, std::map<uint64_t, int>>;

void SettleIncarnations(const Votes& votes, const std::set<std::string>& to_store,
                        state::Hold& hold) {
  const auto count = [](const auto& vote) { return vote.second; };
  for (const auto& [table, cast] : votes) {
    if (cast.size() > 1 || to_store.contains(table))
      (*hold.mutable_incarnations())[table] = std::ranges::max_element(cast, {}, count)->first;
  }
}

absl::Status CheckAllServe(const State& state) {
  if (!state.IsSettled()) return absl::UnavailableError("a move of slots has not ended");
  for (const auto& [name, shard] : state.shards) {
    if (state.PrimaryOf(name) == nullptr && state.HashSlotsOf(name).any())
      return Error(absl::StatusCode::kUnavailable, "shard %s is not serving: it has no primary",
                   name);
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<Receipt> ReceiptFromProto(const state::Hold::Receipt& proto) {
  Receipt receipt = {{proto.client(), proto.sequence(), proto.acknowledged()}, proto.op() + 1};
  Outputs outputs;
  for (const v1::Value& value : proto.outputs()) {
    TY_ASSIGN_OR_RETURN(outputs.emplace_back(), FromProto(value, {}, {}));
  }
  if (!outputs.empty()) receipt.results.push_back({proto.op(), std::move(outputs)});
  return receipt;
}

absl::Status ReceiptToProto(const CommitCoordinator::Request& request, const Outputs& outputs,
                            state::Hold::Receipt& proto) {
  proto.set_client(request.id.client);
  proto.set_sequence(request.id.sequence);
  proto.set_acknowledged(request.id.acknowledged);
  proto.set_op(request.op);
  Attachments none;
  for (const Value& value : outputs)
    TY_RETURN_IF_ERROR(ToProto(value, v1::PACKED, {}, *proto.add_outputs(), none));
  return absl::OkStatus();
}

CommitCoordinator::Hold::~Hold() {
  {
    const MutexLock lock(coordinator_.mu_);
    coordinator_.held_.erase(id_);
  }
  coordinator_.context_.directory.Wake();
}

peer::Task CommitCoordinator::Hold::task() const {
  peer::Task task;
  task.set_hold(id_);
  task.set_revision(view_->revision);
  return task;
}

absl::Status CommitCoordinator::AssignHashSlots() {
  if (context_.directory.view()->is_assigned()) return absl::OkStatus();
  const auto assign = [this](State& state) {
    return context_.directory.HasLease() ? Assign(state) : context_.directory.problem();
  };
  return UpdateWhenFree(assign).status();
}

absl::StatusOr<ViewPtr> CommitCoordinator::UpdateWhenFree(
    absl::FunctionRef<absl::Status(State&)> change) {
  for (const Instant end = Now() + kLongestOutage;;) {
    const ViewPtr seen = context_.directory.view();
    absl::StatusOr<ViewPtr> updated = context_.directory.Update(change);
    if (!absl::IsUnavailable(updated.status()) || updated.status() == Dropped() || Now() > end)
      return updated;
    TY_RETURN_IF_ERROR(context_.shards.CheckRunning());
    context_.directory.Poke();
    context_.directory.AwaitChange(seen, std::chrono::milliseconds(50));
  }
}

absl::StatusOr<CommitCoordinator::HoldPtr> CommitCoordinator::Take(state::Hold wanted) {
  TY_RETURN_IF_ERROR(AssignHashSlots());
  const std::shared_ptr<Hold> hold(new Hold(*this, NewCommitScope()));
  {
    const MutexLock lock(mu_);
    held_.insert(hold->id());
  }
  wanted.set_id(hold->id());
  wanted.set_session(context_.directory.session());
  const auto add = [&](State& state) {
    if (state.FindHold(wanted.id()) == nullptr) *state.generation.add_holds() = wanted;
    return absl::OkStatus();
  };
  // Add the hold before waiting for the current move, so that no further move can start.
  if (!context_.directory.view()->IsSettled()) TY_RETURN_IF_ERROR(UpdateWhenFree(add).status());
  const auto take = [&](State& state) {
    if (state.MemberWith(wanted.session()) == nullptr) return Dropped();
    EraseReleased(state);  // So that the shards can drop the drafts of an attempt that has failed.
    TY_RETURN_IF_ERROR(CheckNotClosed(state, wanted));
    TY_RETURN_IF_ERROR(CheckAllServe(state));
    if (wanted.purpose() == state::Hold::BACKUP)
      TY_RETURN_IF_ERROR(CheckNoSwap(state, wanted.container(), wanted.id()));
    wanted.clear_shards();
    for (const auto& [name, shard] : state.shards) {
      if (wanted.purpose() == state::Hold::SWAP && state.HashSlotsOf(name).any())
        (*wanted.mutable_shards())[name] = shard.term();
    }
    state.EraseHolds([&](const state::Hold& each) { return each.id() == wanted.id(); });
    return add(state);
  };
  TY_ASSIGN_OR_RETURN(hold->view_, UpdateWhenFree(take));
  // A lease can end between the state that `take` saw and the write, which does not notice that.
  TY_RETURN_IF_ERROR(CheckAllServe(*hold->view_));
  return hold;
}

absl::Status CommitCoordinator::RunTask(
    const std::string& method, const HashSlotSet& hash_slots, const peer::Task& task,
    const std::function<void(const std::string&, peer::TaskReply&)>& take) {
  return context_.shards.AskAndWait<peer::Task, peer::TaskReply>(
      method, hash_slots, [&](const ShardCaller::Part&, peer::Task& sent) { sent = task; },
      [&](const ShardCaller::Part& part, peer::TaskReply& reply) {
        if (take != nullptr) take(part.shard, reply);
      });
}

absl::StatusOr<Outputs> CommitCoordinator::Commit(const Hold& hold, const Request& request,
                                                  const std::function<Outputs(int64_t)>& outputs,
                                                  const std::function<absl::Status()>& fill) {
  TY_ASSIGN_OR_RETURN(const ViewPtr closing, UpdateWhenFree([&](State& state) {
                        state::Hold* own = state.FindHold(hold.id());
                        if (own == nullptr) return Dropped();
                        TY_RETURN_IF_ERROR(CheckMayRename(state, *own));
                        own->set_stage(state::Hold::CLOSING);
                        return CheckNoSwap(state, own->container(), own->id());
                      }));
  peer::Task task = hold.task();
  task.set_revision(closing->revision);
  task.set_retry_age_micros(request.id.retry_age.count());
  TY_RETURN_IF_ERROR(ReceiptToProto(request, {}, *task.mutable_request()));
  std::set<std::string> with_drafts;
  std::optional<state::Hold::Receipt> earlier;
  int64_t replaced = 0;
  Votes votes;
  std::set<std::string> to_store;
  bool all_can_alter = true;
  absl::Status prepared =
      fill != nullptr ? RunTask("Prepare", AllHashSlots(), task) : absl::OkStatus();
  if (fill != nullptr && prepared.ok()) prepared = fill();
  const auto take = [&](const std::string& shard, const peer::TaskReply& reply) {
    all_can_alter &= reply.can_alter();
    replaced += reply.resource_count();
    for (const auto& [table, incarnation] : reply.incarnations()) ++votes[table][incarnation];
    to_store.insert(reply.tables_to_store().begin(), reply.tables_to_store().end());
    if (reply.has_drafts()) with_drafts.insert(shard);
    if (reply.has_earlier() && (!earlier || earlier->outputs().empty())) earlier = reply.earlier();
  };
  if (prepared.ok()) prepared = RunTask("Prepare", AllHashSlots(), task, take);
  if (earlier) {
    TY_ASSIGN_OR_RETURN(const Receipt receipt, ReceiptFromProto(*earlier));
    return receipt.results.empty() ? Outputs() : receipt.results.front().outputs;
  }
  if (context_.directory.view()->FindHold(hold.id()) == nullptr || absl::IsCancelled(prepared))
    return Dropped();
  TY_RETURN_IF_ERROR(prepared);
  if (const state::Hold* own = closing->FindHold(hold.id());
      own != nullptr && AltersTable(*own) && !all_can_alter)
    return absl::FailedPreconditionError("a shard's primary is too old to alter or rename a table");

  const Outputs given = outputs(replaced);
  const auto decide = [&](State& state) {
    Tidy(state);
    state::Hold* own = state.FindHold(hold.id());
    if (own == nullptr) return Dropped();
    if (own->stage() == state::Hold::COMMITTED) return absl::OkStatus();
    if (!CheckNotClosed(state, *own).ok()) return Dropped();
    TY_RETURN_IF_ERROR(request.check_wanted());
    if (own->undo() != 0) EraseSnapshot(*state.generation.mutable_snapshots(), own->undo());
    own->set_stage(state::Hold::COMMITTED);
    own->mutable_with_drafts()->Assign(with_drafts.begin(), with_drafts.end());
    SettleIncarnations(votes, to_store, *own);
    TY_RETURN_IF_ERROR(ReceiptToProto(request, given, *own->mutable_receipt()));
    state.generation.set_number(state.generation.number() + 1);
    if (!own->alterations().empty()) return absl::OkStatus();  // No row is replaced.
    // Drop the container's running backups, which would mix parts from before and after the swap.
    state.EraseHolds([container = own->container()](const state::Hold& each) {
      return each.purpose() == state::Hold::BACKUP && each.container() == container;
    });
    return absl::OkStatus();
  };
  TY_ASSIGN_OR_RETURN(const ViewPtr committed, UpdateWhenFree(decide));
  // The swap is now decided, so failures below do not matter. A shard that has yet to swap makes
  // its callers wait.
  task.set_revision(committed->revision);
  RunTask("Finish", AllHashSlots(), task).IgnoreError();
  context_.directory.Refresh().IgnoreError();
  return given;
}

bool CommitCoordinator::EraseReleased(State& state) {
  const int before = state.generation.holds_size();
  const MutexLock lock(mu_);
  state.EraseHolds([this](const state::Hold& hold) ABSL_NO_THREAD_SAFETY_ANALYSIS {
    return hold.session() == context_.directory.session() &&
           hold.stage() != state::Hold::COMMITTED && !held_.contains(hold.id());
  });
  return state.generation.holds_size() != before;
}

}  // namespace tensoryard::cluster
