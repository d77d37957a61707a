#pragma once

#include <map>

#include "resources/table/table_spec.h"
#include "server/cluster/replication/commit_coordinator.h"
#include "server/cluster/routing/relay.h"
#include "server/cluster/routing/surveys.h"

namespace tensoryard::cluster {

// Runs the ops that create, change or delete a sharded table, and the renames that take another
// table to a new hash slot. Each is a swap, which the CommitCoordinator commits on all shards or
// none. They run on the primary that owns the hash slot of the table's name. Thread-safe.
class TableSwaps {
 public:
  TableSwaps(const Context& context, CommitCoordinator& coordinator, Surveys& surveys, Relay& relay)
      : context_(context), coordinator_(coordinator), surveys_(surveys), relay_(relay) {}

  // Runs an op that is placed as kSwap. Blocks. After UNAVAILABLE, the op may be sent again.
  absl::StatusOr<Outputs> Run(const Router::ForwardedOp& forwarded);

  // Abandons the imports whose scopes have closed or whose holds have been dropped.
  void Sweep();

 private:
  // An import in progress, which has a draft on every shard.
  struct Import {
    CommitCoordinator::HoldPtr hold;
    Handle table;  // With the incarnation that it will have.
    bool existed = false;
    uint64_t scope = 0;
  };

  absl::StatusOr<Outputs> Open(const Router::ForwardedOp& forwarded, const Handle& name);
  absl::StatusOr<Import> Begin(const Handle& name, const EntryPtr& existing, TableSpec spec);
  absl::StatusOr<Outputs> StartDraft(const Router::ForwardedOp& forwarded, const Handle& name,
                                     const EntryPtr& existing);
  absl::StatusOr<Outputs> EndDraft(const Router::ForwardedOp& forwarded, const Handle& draft);
  absl::StatusOr<Outputs> ImportAtOnce(const Router::ForwardedOp& forwarded,
                                       const EntryPtr& existing);
  absl::StatusOr<Outputs> Delete(const Router::ForwardedOp& forwarded, const Entry& existing);
  // Fails if the draft's rows on all shards together exceed the table's cap.
  absl::Status CheckFitsCap(const Handle& draft);

  // These are in table_alterations.cc.
  absl::StatusOr<Outputs> Alter(const Router::ForwardedOp& forwarded, const Entry& existing);
  absl::StatusOr<Outputs> Rename(const Router::ForwardedOp& forwarded, const Entry& existing);
  // Copies the table `from`, which is not sharded, into a draft on the shard of the name `to`.
  absl::Status Copy(const CommitCoordinator::Hold& hold, const Handle& from, const Handle& to);

  static state::Hold SwapOf(const Handle& table, uint64_t old_incarnation,
                            uint64_t new_incarnation);
  static CommitCoordinator::Request RequestOf(const Router::ForwardedOp& forwarded);
  absl::StatusOr<std::string> DefinitionOf(const Handle& name, const TableSpec& spec) const;

  const Context context_;
  CommitCoordinator& coordinator_;
  Surveys& surveys_;
  Relay& relay_;

  Mutex mu_;
  std::map<uint64_t, Import> imports_ ABSL_GUARDED_BY(mu_);  // By hold.
};

}  // namespace tensoryard::cluster
