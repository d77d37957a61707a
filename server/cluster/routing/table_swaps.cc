#include "server/cluster/routing/table_swaps.h"

#include "base/await.h"
#include "kernels/ops/table_kernel.h"
#include "resources/names.h"
#include "resources/replication/shard_contents.h"
#include "server/cluster/replication/tasks.h"

namespace tensoryard::cluster {
namespace {

// Turns the errors of a lost race into UNAVAILABLE, so that the op is retried.
template <typename T>
absl::StatusOr<T> OrTryAgain(absl::StatusOr<T> result) {
  const bool has_lost = absl::IsAborted(result.status()) || absl::IsNotFound(result.status());
  if (has_lost) return absl::UnavailableError(result.status().message());
  return result;
}

}  // namespace

state::Hold TableSwaps::SwapOf(const Handle& table, uint64_t old_incarnation,
                               uint64_t new_incarnation) {
  state::Hold hold;
  hold.set_purpose(state::Hold::SWAP);
  hold.set_container(table.container);
  hold.set_table(table.name);
  hold.set_old_incarnation(old_incarnation);
  hold.set_new_incarnation(new_incarnation);
  return hold;
}

CommitCoordinator::Request TableSwaps::RequestOf(const Router::ForwardedOp& forwarded) {
  return {forwarded.id, forwarded.number, [cancellation = forwarded.cancellation] {
            return tensoryard::CheckWanted(cancellation.get());
          }};
}

absl::StatusOr<Outputs> TableSwaps::Run(const Router::ForwardedOp& forwarded) {
  const OnShards role = forwarded.call->def->on_shards;
  Placement placement;
  absl::StatusOr<EntryPtr> found;
  {
    const uint64_t epoch = context_.admission.epoch();
    placement = Placement::Of(*forwarded.call, context_.manager);
    const Handle& name = placement.subject;
    TY_ASSIGN_OR_RETURN(const Admission::PermitPtr permit,
                        context_.admission.Enter({.hash_slots = placement.hash_slots,
                                                  .container = name.container,
                                                  .name = name.name,
                                                  .epoch = epoch}));
    found = context_.manager.FindEntry(name, role == OnShards::kDelete ? "" : Table::kKind);
    if (placement.kind != Placement::Kind::kSwap ||
        (found.ok() && (*found)->resource->sharded() == nullptr && role != OnShards::kRename)) {
      return absl::UnavailableError("the table has just changed");
    }
    TY_RETURN_IF_ERROR(permit->Check(absl::OkStatus()));
  }
  TY_ASSIGN_OR_RETURN(const Handle name, Canonical(placement.subject, Table::kKind));
  if (role == OnShards::kOpen) return OrTryAgain(Open(forwarded, name));
  if (role == OnShards::kCommitDraft || name.scope != 0) return EndDraft(forwarded, name);
  if (role == OnShards::kStartDraft && absl::IsNotFound(found.status()) && name.incarnation == 0)
    return StartDraft(forwarded, name, nullptr);
  if (role == OnShards::kDelete && absl::IsNotFound(found.status()) &&
      forwarded.call->attr<bool>("ignore_lookup_error"))
    return Outputs();
  TY_RETURN_IF_ERROR(found.status());
  if (role == OnShards::kStartDraft) return StartDraft(forwarded, name, *found);
  if (role == OnShards::kAlter) return OrTryAgain(Alter(forwarded, **found));
  if (role == OnShards::kRename) return OrTryAgain(Rename(forwarded, **found));
  return OrTryAgain(role == OnShards::kDelete ? Delete(forwarded, **found)
                                              : ImportAtOnce(forwarded, *found));
}

absl::StatusOr<std::string> TableSwaps::DefinitionOf(const Handle& name,
                                                     const TableSpec& spec) const {
  TY_ASSIGN_OR_RETURN(const auto table,
                      Table::Create(name, spec, context_.manager.budget().For(name.container)));
  return EncodeDefinition({name, table}, context_.manager.budget());
}

absl::StatusOr<Outputs> TableSwaps::Open(const Router::ForwardedOp& forwarded, const Handle& name) {
  TY_ASSIGN_OR_RETURN(const TableSpec wanted,
                      TableSpecOf(*forwarded.call, name, context_.max_message_bytes));
  TY_ASSIGN_OR_RETURN(Surveys::Pieces pieces, surveys_.FindPieces(name));
  Handle table = name;
  if (pieces.infos.empty()) {
    table.incarnation = NewId();
    TY_ASSIGN_OR_RETURN(pieces.definition, DefinitionOf(name, wanted));
  } else {
    table = pieces.infos.front().handle;
    TY_ASSIGN_OR_RETURN(const auto existing,
                        FromDefinition(pieces.definition, context_.manager.budget()));
    TY_RETURN_IF_ERROR(existing->Named(
        existing->CurrentSpec().CheckSameLayout(wanted, GivenSettings(*forwarded.call))));
  }
  if (pieces.lacking.none()) return Outputs{table};
  TY_RETURN_IF_ERROR(Annotate(forwarded.access->Check(Right::kWrite, name.container),
                              name.ToString() + " does not exist"));

  state::Hold swap = SwapOf(name, pieces.infos.empty() ? 0 : table.incarnation, table.incarnation);
  swap.set_only_adds(true);
  TY_ASSIGN_OR_RETURN(const CommitCoordinator::HoldPtr hold, coordinator_.Take(swap));
  peer::Task task = hold->task();
  task.set_definition(pieces.definition);
  TY_RETURN_IF_ERROR(coordinator_.RunTask("Draft", pieces.lacking, task));
  // No receipt is needed: a retry finds that the table exists.
  return coordinator_.Commit(*hold, {}, [&](int64_t) { return Outputs{table}; });
}

absl::StatusOr<TableSwaps::Import> TableSwaps::Begin(const Handle& name, const EntryPtr& existing,
                                                     TableSpec spec) {
  Import import = {.table = existing != nullptr ? existing->handle : name,
                   .existed = existing != nullptr};
  if (!import.existed) import.table.incarnation = NewId();
  spec.edition = NewId();
  TY_ASSIGN_OR_RETURN(const std::string definition, DefinitionOf(name, spec));
  TY_ASSIGN_OR_RETURN(import.hold,
                      coordinator_.Take(SwapOf(name, import.existed ? import.table.incarnation : 0,
                                               import.table.incarnation)));
  peer::Task task = import.hold->task();
  task.set_definition(definition);
  TY_RETURN_IF_ERROR(coordinator_.RunTask("Draft", AllHashSlots(), task));
  return import;
}

absl::StatusOr<Outputs> TableSwaps::StartDraft(const Router::ForwardedOp& forwarded,
                                               const Handle& name, const EntryPtr& existing) {
  if (!context_.manager.IsOpen(forwarded.scope))
    return absl::FailedPreconditionError(
        "a draft needs an owner: set the request's scope from OpenScope");
  TY_ASSIGN_OR_RETURN(TableSpec spec,
                      TableSpecOf(*forwarded.call, name, context_.max_message_bytes));
  if (existing != nullptr) {
    TableSpec current = TableOf(*existing).CurrentSpec();
    TY_RETURN_IF_ERROR(
        existing->resource->Named(current.CheckSameLayout(spec, GivenSettings(*forwarded.call))));
    spec = std::move(current);
  }
  TY_ASSIGN_OR_RETURN(Import import, OrTryAgain(Begin(name, existing, spec)));
  // The op that ends the import goes to the primary of the table's name, which must know of it.
  // That may have become another daemon while Begin waited for its hold.
  const auto is_ours = [&](const View::Owner& owner) {
    return owner.hash_slots[HashSlotOfName(name)] &&
           owner.primary->session() == context_.directory.session();
  };
  if (std::ranges::none_of(import.hold->view().owners, is_ours))
    return absl::UnavailableError("this daemon no longer serves the table's name");
  import.scope = forwarded.scope;
  const MutexLock lock(mu_);
  return Outputs{DraftOf(imports_.emplace(import.hold->id(), import).first->first, name)};
}

absl::StatusOr<Outputs> TableSwaps::EndDraft(const Router::ForwardedOp& forwarded,
                                             const Handle& draft) {
  const OnShards role = forwarded.call->def->on_shards;
  if (draft.scope == 0) return Invalid("expected a draft, got %s", draft.ToString());
  if (role != OnShards::kCommitDraft && role != OnShards::kDelete)
    return Invalid("%s is a draft of a sharded table, which takes rows by TableDraftAppend",
                   draft.ToString());
  std::optional<Import> import;
  {
    const MutexLock lock(mu_);
    if (auto found = imports_.extract(draft.scope)) import = std::move(found.mapped());
  }
  // A retry will find the draft gone, and a receipt if the draft was committed.
  if (!import) return absl::UnavailableError("its draft is being committed or dropped");
  if (role == OnShards::kDelete) return Outputs();
  if (import->existed && forwarded.call->attr<bool>("keep_existing")) return Outputs{import->table};
  TY_RETURN_IF_ERROR(CheckFitsCap(draft));
  return coordinator_.Commit(*import->hold, RequestOf(forwarded),
                             [&](int64_t) { return Outputs{import->table}; });
}

absl::StatusOr<Outputs> TableSwaps::ImportAtOnce(const Router::ForwardedOp& forwarded,
                                                 const EntryPtr& existing) {
  const Tensor& keys = *forwarded.call->FindTensor("keys");
  const Tensor& values = *forwarded.call->FindTensor("values");
  TY_RETURN_IF_ERROR(
      existing->resource->Named(SpecOf(*existing).BatchShape(keys, values).status()));
  TY_ASSIGN_OR_RETURN(const Import import, Begin(existing->resource->handle(), existing,
                                                 TableOf(*existing).CurrentSpec()));
  TY_ASSIGN_OR_RETURN(const OpDef* def, FindOp("TableDraftAppend"));
  OpCall append(*def, def->name);
  append.inputs = {DraftOf(import.hold->id(), import.table), keys, values, std::monostate()};
  Placement placement = Placement::Of(append, context_.manager);
  if (!placement.keys) return absl::UnavailableError("a shard failed over; nothing has changed");
  const auto split = [&](const auto& done) {
    relay_.Split({.call = &append, .access = forwarded.access}, std::move(placement), done);
  };
  TY_RETURN_IF_ERROR(Await<absl::StatusOr<Outputs>>(split).status());
  TY_RETURN_IF_ERROR(CheckFitsCap(DraftOf(import.hold->id(), import.table)));
  return coordinator_.Commit(*import.hold, RequestOf(forwarded), [](int64_t) { return Outputs(); });
}

absl::Status TableSwaps::CheckFitsCap(const Handle& draft) {
  const EntryPtr own = FindPiece(context_.manager, draft);
  if (own == nullptr) return absl::OkStatus();  // Its hold has been dropped, so the commit fails.
  const TableSettings settings = TableOf(*own).CurrentSpec().settings;
  if (!settings.is_capped() || settings.cap_scope == CapScope::kShard) return absl::OkStatus();
  TY_ASSIGN_OR_RETURN(const Surveys::Pieces pieces, surveys_.FindPieces(draft));
  RowStore::Load load;
  for (const ResourceInfo& piece : pieces.infos) {
    load.rows += piece.size;
    if (piece.state.contains("capped_bytes"))
      load.bytes += std::get<int64_t>(piece.state.at("capped_bytes"));
  }
  return own->resource->Named(Table::CheckImportFits(settings, load));
}

absl::StatusOr<Outputs> TableSwaps::Delete(const Router::ForwardedOp& forwarded,
                                           const Entry& existing) {
  TY_ASSIGN_OR_RETURN(const CommitCoordinator::HoldPtr hold,
                      coordinator_.Take(SwapOf(existing.handle, existing.handle.incarnation, 0)));
  return coordinator_.Commit(*hold, RequestOf(forwarded), [](int64_t) { return Outputs(); });
}

void TableSwaps::Sweep() {
  const ViewPtr view = context_.directory.view();
  const MutexLock lock(mu_);
  std::erase_if(imports_, [&](const auto& each) {
    const Import& import = each.second;
    return !context_.manager.IsOpen(import.scope) ||
           (view->revision >= import.hold->view().revision &&
            view->FindHold(each.first) == nullptr);
  });
}

}  // namespace tensoryard::cluster
