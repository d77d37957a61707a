// The methods of TableSwaps that alter and rename tables.
#include "kernels/ops/table_kernel.h"
#include "resources/names.h"
#include "resources/replication/shard_contents.h"
#include "server/cluster/routing/table_swaps.h"
#include "wire/conversion.h"

namespace tensoryard::cluster {

absl::StatusOr<Outputs> TableSwaps::Alter(const Router::ForwardedOp& forwarded,
                                          const Entry& existing) {
  const Attrs changes = GivenSettings(*forwarded.call);
  if (changes.empty()) return Outputs();
  TY_RETURN_IF_ERROR(TableOf(existing).CheckAlter(changes));
  state::Hold swap =
      SwapOf(existing.handle, existing.handle.incarnation, existing.handle.incarnation);
  swap.set_only_adds(true);
  for (const auto& [name, value] : changes) ToProto(value, (*swap.mutable_alterations())[name]);
  TY_ASSIGN_OR_RETURN(const CommitCoordinator::HoldPtr hold, coordinator_.Take(swap));
  return coordinator_.Commit(*hold, RequestOf(forwarded), [](int64_t) { return Outputs(); });
}

absl::StatusOr<Outputs> TableSwaps::Rename(const Router::ForwardedOp& forwarded,
                                           const Entry& existing) {
  Handle renamed = existing.handle;
  renamed.name = forwarded.call->attr<std::string>("new_name");
  if (renamed == existing.handle) return Outputs{renamed};
  TY_RETURN_IF_ERROR(CheckTableName(renamed));
  TY_RETURN_IF_ERROR(Canonical(renamed, "").status());
  // Old handles lead to the old name's shard, so they cannot follow a table that leaves it.
  const bool moves = existing.resource->sharded() == nullptr;
  if (moves) renamed.incarnation = NewId();
  state::Hold swap = SwapOf(existing.handle, existing.handle.incarnation, renamed.incarnation);
  swap.set_new_table(renamed.name);
  swap.set_only_adds(!moves);
  TY_ASSIGN_OR_RETURN(const CommitCoordinator::HoldPtr hold, coordinator_.Take(swap));
  std::function<absl::Status()> fill;
  if (moves) fill = [&] { return Copy(*hold, existing.handle, renamed); };
  return coordinator_.Commit(
      *hold, RequestOf(forwarded), [&](int64_t) { return Outputs{renamed}; }, fill);
}

absl::Status TableSwaps::Copy(const CommitCoordinator::Hold& hold, const Handle& from,
                              const Handle& to) {
  MemoryBudget& budget = context_.manager.budget();
  const HashSlotSet owner = OneHashSlot(HashSlotOfName(to));
  context_.admission.Clear(OneHashSlot(HashSlotOfName(from)));  // Of transactions that can wait.
  // Find the table again, since an import may have replaced it until it was closed.
  TY_ASSIGN_OR_RETURN(const EntryPtr table, context_.manager.FindEntry(from));
  peer::Task task = hold.task();
  TY_ASSIGN_OR_RETURN(*task.mutable_definition(), EncodeDefinition({to, table->resource}, budget));
  TY_RETURN_IF_ERROR(coordinator_.RunTask("Draft", owner, task));
  task.clear_definition();
  const int64_t page_bytes = std::min<int64_t>(4 << 20, context_.max_message_bytes / 16);
  for (const Resource::PageReader next_page = table->resource->StartDump().next_page;;) {
    TY_ASSIGN_OR_RETURN(const std::optional<Encoded> page,
                        next_page(page_bytes, {.budget = &budget, .share_of_spare = 1}));
    if (!page) return absl::OkStatus();
    TY_ASSIGN_OR_RETURN(*task.mutable_page(), EncodePage(*page, budget));
    TY_RETURN_IF_ERROR(coordinator_.RunTask("Fill", owner, task));
  }
}

}  // namespace tensoryard::cluster
