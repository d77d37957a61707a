#include "server/cluster/replication/tasks.h"

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_cat.h"
#include "base/await.h"
#include "resources/durability/backup.h"
#include "resources/replication/shard_contents.h"
#include "server/cluster/membership/succession.h"
#include "server/cluster/replication/commit_coordinator.h"
#include "server/cluster/replication/floor_keeper.h"
#include "wire/conversion.h"

namespace tensoryard::cluster {
namespace {

void DropAbandonedDrafts(const Context& context) {
  DropDrafts(context.manager, [&](uint64_t commit) {
    return context.directory.view()->FindHold(commit) == nullptr;
  });
}

// Fails if the table has been created or deleted since the swap was planned.
absl::Status CheckTable(const Context& context, const AdmittedTask& admitted, bool has_draft) {
  const state::Hold& hold = admitted.hold;
  const Handle name = {hold.container(), hold.table(), std::string(Table::kKind)};
  const EntryPtr existing = context.manager.catalog().Find(name);
  const uint64_t expected = hold.only_adds() && has_draft ? 0 : hold.old_incarnation();
  // Usually only the shard of the table's name decides. Other shards may have lost their pieces in
  // a restart, at the durability `memory`.
  const bool decides = hold.only_adds() || admitted.hash_slots[HashSlotOfName(name)];
  if (!decides || (existing != nullptr ? existing->handle.incarnation : 0) == expected)
    return absl::OkStatus();
  return Error(existing == nullptr ? absl::StatusCode::kNotFound : absl::StatusCode::kAborted,
               "%s was %s meanwhile", name.ToString(), existing == nullptr ? "deleted" : "created");
}

absl::StatusOr<Attrs> AlterationsOf(const state::Hold& hold) {
  Attrs changes;
  for (const auto& [name, value] : hold.alterations()) {
    TY_ASSIGN_OR_RETURN(changes[name], FromProto(value));
  }
  return changes;
}

// Fails if the swap of a table would take a name that is in use, cannot alter the table, or would
// undo an alteration.
absl::Status CheckOutcome(const Context& context, const state::Hold& hold) {
  const Catalog& catalog = context.manager.catalog();
  Handle name = {hold.container(), hold.table(), std::string(Table::kKind)};
  const EntryPtr existing = catalog.Find(name);
  if (hold.has_new_table()) {
    const std::string old_name = name.ToString();
    name.name = hold.new_table();
    if (catalog.Find(name) == nullptr) return absl::OkStatus();
    return Error(absl::StatusCode::kAlreadyExists, "%s: it cannot be renamed, since %s exists",
                 old_name, name.ToString());
  }
  if (existing == nullptr) return absl::OkStatus();
  const auto& table = static_cast<const Table&>(*existing->resource);
  for (const EntryPtr& draft : catalog.EntriesOf(hold.id()))
    TY_RETURN_IF_ERROR(table.CheckImport(*draft->resource));
  TY_ASSIGN_OR_RETURN(const Attrs changes, AlterationsOf(hold));
  return changes.empty() ? absl::OkStatus() : table.CheckAlter(changes);
}

// Does this shard's part of a committed swap, unless an earlier primary has.
absl::Status ApplySwap(const Context& context, const state::Hold& hold) {
  TY_ASSIGN_OR_RETURN(Receipt receipt, ReceiptFromProto(hold.receipt()));
  const Swap swap = {hold.id(),
                     hold.container(),
                     hold.has_table() ? std::optional(hold.table()) : std::nullopt,
                     hold.new_incarnation(),
                     std::move(receipt),
                     {hold.incarnations().begin(), hold.incarnations().end()}};
  if (hold.only_adds() && AltersTable(hold)) {
    TY_ASSIGN_OR_RETURN(const Attrs changes, AlterationsOf(hold));
    return AlterPiece(context.manager, swap, changes,
                      hold.has_new_table() ? std::optional(hold.new_table()) : std::nullopt);
  }
  // The only sign of an earlier swap is that the drafts are gone. A swap without drafts is safe to
  // repeat, since nothing else has touched these names.
  const bool is_due = std::ranges::count(hold.with_drafts(), context.shard()) > 0
                          ? !context.manager.catalog().EntriesOf(hold.id()).empty()
                          : !hold.only_adds();
  return is_due ? SwapIn(context.manager, swap) : absl::OkStatus();
}

// Sets `reply.earlier` if the ledger shows that the task's request has already committed.
absl::Status FindEarlier(const Context& context, const peer::Task& task, peer::TaskReply& reply) {
  TY_ASSIGN_OR_RETURN(Receipt asked, ReceiptFromProto(task.request()));
  asked.id.retry_age =
      std::chrono::microseconds(std::min<uint64_t>(task.retry_age_micros(), 1LL << 50));
  RequestLedger& ledger = context.manager.ledger();
  const auto begin = [&](const auto& start) { ledger.Begin(asked.id, start); };
  TY_ASSIGN_OR_RETURN(const Receipt earlier, Await<absl::StatusOr<Receipt>>(begin));
  ledger.End(asked.id);
  if (earlier.ops_done < asked.ops_done) return absl::OkStatus();
  const uint32_t op = task.request().op();
  const auto kept = std::ranges::find(earlier.results, op, &Receipt::Result::op);
  return ReceiptToProto({asked.id, op}, kept != earlier.results.end() ? kept->outputs : Outputs(),
                        *reply.mutable_earlier());
}

// Runs `work` as the primary, makes its writes durable, and then applies `note` to etcd's state.
// Fails if the term of `view` has ended.
absl::Status DoAndNote(const Context& context, const View& view,
                       absl::FunctionRef<absl::Status(const Cancellation&)> work,
                       absl::FunctionRef<void(State&)> note) {
  const auto wait = std::make_shared<Cancellation>();
  const absl::StatusOr<Admission::PermitPtr> permit = context.admission.Enter({.wait = wait});
  const auto check_term = [&](const State& state) {
    const state::Member* primary = state.PrimaryOf(context.shard());
    const bool is_same = primary != nullptr && primary->session() == context.directory.session() &&
                         state.TermOf(context.shard()) == view.TermOf(context.shard());
    return is_same ? absl::OkStatus() : absl::UnavailableError("its term has ended");
  };
  TY_RETURN_IF_ERROR(permit.status());
  TY_RETURN_IF_ERROR(check_term(*context.directory.view()));
  // `work` drops data because this state says so. Save the state first, so that this daemon never
  // accepts an older one afterwards.
  TY_RETURN_IF_ERROR(context.directory.Save());
  TY_RETURN_IF_ERROR(work(*wait));
  TY_ASSIGN_OR_RETURN(const StreamPosition secured, MakeDurable(context.store));
  const auto note_done = [&](State& state) {
    TY_RETURN_IF_ERROR(check_term(state));
    note(state);
    RaiseFloor(state, context.shard(), ToPosition(secured));
    return absl::OkStatus();
  };
  return context.directory.Update(note_done).status();
}

}  // namespace

absl::StatusOr<AdmittedTask> AdmittedTask::Begin(const Context& context, const peer::Task& task) {
  TY_ASSIGN_OR_RETURN(const ViewPtr view, context.directory.ViewFrom(task.revision()));
  const state::Hold* hold = view->FindHold(task.hold());
  if (hold == nullptr)
    return absl::AbortedError("a shard failed over before all had committed; nothing has changed");
  AdmittedTask admitted = {context.directory, *hold, view->HashSlotsOf(context.shard()),
                           std::make_shared<Cancellation>()};
  TY_ASSIGN_OR_RETURN(admitted.permit, context.admission.Enter({.wait = admitted.wait}));
  return admitted;
}

absl::Status AdmittedTask::CheckWanted() const {
  if (directory.view()->FindHold(hold.id()) == nullptr)
    return absl::CancelledError("its hold has been dropped");
  return wait->Check().ok() ? absl::OkStatus()
                            : absl::UnavailableError("its primary has stepped down");
}

absl::Status AdmittedTask::End(const absl::Status& outcome) const {
  TY_RETURN_IF_ERROR(permit->Check(outcome));
  return outcome;
}

Handle DraftOf(uint64_t hold, const Handle& table) {
  return {table.container, absl::StrCat("draft ", absl::Hex(hold), SuffixBeside(table)),
          std::string(Table::kKind), 0, hold};
}

absl::Status MakeDraft(const Context& context, const peer::Task& task, peer::TaskReply&) {
  TY_ASSIGN_OR_RETURN(const AdmittedTask admitted, AdmittedTask::Begin(context, task));
  TY_ASSIGN_OR_RETURN(const std::shared_ptr<Table> piece,
                      FromDefinition(task.definition(), context.manager.budget()));
  const std::string name = DraftOf(task.hold(), piece->handle()).name;
  return admitted.End(context.manager.AddDraft(piece, task.hold(), name).status());
}

absl::Status FillDraft(const Context& context, const peer::Task& task, peer::TaskReply&) {
  TY_ASSIGN_OR_RETURN(const AdmittedTask admitted, AdmittedTask::Begin(context, task));
  return admitted.End(AddPage(context.manager, task.hold(), task.page()));
}

absl::Status Prepare(const Context& context, const peer::Task& task, peer::TaskReply& reply) {
  TY_ASSIGN_OR_RETURN(const AdmittedTask admitted, AdmittedTask::Begin(context, task));
  context.admission.Drain();
  reply.set_can_alter(true);
  TY_RETURN_IF_ERROR(FindEarlier(context, task, reply));
  if (reply.has_earlier()) return admitted.End(absl::OkStatus());
  reply.set_has_drafts(!context.manager.catalog().EntriesOf(task.hold()).empty());
  if (admitted.hold.has_table()) {
    TY_RETURN_IF_ERROR(CheckTable(context, admitted, reply.has_drafts()));
    TY_RETURN_IF_ERROR(CheckOutcome(context, admitted.hold));
  } else {
    reply.set_resource_count(
        DescribeIn(context.manager, admitted.hold.container(), admitted.hash_slots).resource_count);
    for (const PlannedIncarnation& planned : PlannedIncarnations(context.manager, task.hold())) {
      (*reply.mutable_incarnations())[planned.table] = planned.incarnation;
      if (planned.must_be_stored) reply.add_tables_to_store(planned.table);
    }
  }
  return admitted.End(MakeDurable(context.store).status());
}

absl::Status Finish(const Context& context, const peer::Task& task, peer::TaskReply&) {
  TY_RETURN_IF_ERROR(context.directory.ViewFrom(task.revision()).status());
  for (const Instant end = Now() + context.settings().lease(); Now() < end;) {
    const ViewPtr view = context.directory.view();
    const state::Hold* hold = view->FindHold(task.hold());
    if (hold == nullptr || !hold->shards().contains(context.shard())) break;
    context.directory.AwaitChange(view, end - Now());
  }
  return absl::OkStatus();
}

absl::Status Configure(const Context& context, const peer::Task& task, peer::TaskReply&) {
  TY_ASSIGN_OR_RETURN(const AdmittedTask admitted, AdmittedTask::Begin(context, task));
  TY_ASSIGN_OR_RETURN(const auto durability, FromProto(task.durability()));
  return admitted.End(context.store.SetDurability(admitted.hold.container(), durability));
}

absl::Status EmptyContainer(const Context& context, const peer::Task& task, peer::TaskReply&) {
  TY_ASSIGN_OR_RETURN(const AdmittedTask admitted, AdmittedTask::Begin(context, task));
  DropAbandonedDrafts(context);
  return admitted.End(context.manager.EmptyContainer(admitted.hold.container(), NewId()));
}

absl::Status ReceiveRestore(const Context& context, const peer::Task& task, BlockingCall& call) {
  TY_ASSIGN_OR_RETURN(const AdmittedTask admitted, AdmittedTask::Begin(context, task));
  admitted.wait->Watch([&call] { call.Cancel(); });
  const absl::Cleanup unwatch = [&] { admitted.wait->Watch(nullptr); };
  peer::TaskReply message;
  storage::FunctionSource records([&]() -> absl::StatusOr<absl::string_view> {
    TY_ASSIGN_OR_RETURN(const bool came, call.Read(message, /*is_timed=*/false));
    return came ? message.data() : absl::string_view();
  });
  const absl::StatusOr<int64_t> count = FillDrafts(
      context.manager, admitted.hold.container(), records, admitted.hash_slots, task.hold(),
      FoldersOf(task), task.is_undoing(), [&] { return admitted.CheckWanted(); });
  TY_RETURN_IF_ERROR(admitted.End(count.status()));
  message.Clear();
  message.set_resource_count(*count);
  return call.Write(message);
}

absl::Status SwapCommitted(const Context& context) {
  const ViewPtr view = context.directory.view();
  for (const state::Hold& hold : view->generation.holds()) {
    if (hold.stage() != state::Hold::COMMITTED || !hold.shards().contains(context.shard()))
      continue;
    const auto swap = [&](const Cancellation&) { return ApplySwap(context, hold); };
    TY_RETURN_IF_ERROR(DoAndNote(context, *view, swap, [&](State& state) {
      if (state::Hold* own = state.FindHold(hold.id()))
        own->mutable_shards()->erase(context.shard());
      state.EraseHolds(
          [&](const state::Hold& each) { return each.id() == hold.id() && each.shards().empty(); });
    }));
  }
  if (const auto permit = context.admission.Enter({}); permit.ok()) DropAbandonedDrafts(context);
  return absl::OkStatus();
}

absl::Status RemoveLeftovers(const Context& context) {
  const ViewPtr view = context.directory.view();
  const auto shard = view->shards.find(context.shard());
  if (shard == view->shards.end() || !shard->second.has_leftovers()) return absl::OkStatus();
  const auto remove = [&](const Cancellation& wait) {
    return RemoveAllBut(context.manager, view->HashSlotsOf(context.shard()),
                        [&] { return wait.Check(); });
  };
  return DoAndNote(context, *view, remove,
                   [&](State& state) { state.shards[context.shard()].set_has_leftovers(false); });
}

}  // namespace tensoryard::cluster
