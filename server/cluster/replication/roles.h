#pragma once

#include <atomic>
#include <thread>

#include "server/cluster/replication/commit_coordinator.h"
#include "server/cluster/replication/floor_keeper.h"
#include "server/cluster/replication/follower.h"
#include "server/cluster/replication/moves.h"
#include "server/cluster/replication/standby_tracker.h"

namespace tensoryard::cluster {

// Makes this daemon its shard's primary or a standby, as etcd has it. Thread-safe.
class Roles {
 public:
  Roles(const Context& context, CommitCoordinator& holds)
      : context_(context), coordinator_(holds) {}

  absl::Status Start();
  // For a primary that is about to stop: lets its standbys get every write that it has taken.
  void FinishWrites();
  // Steps down. The lease may be given up afterwards.
  void Stop();

  StandbyTracker& standbys() { return standbys_; }
  Moves& moves() { return moves_; }

 private:
  void Run(const std::stop_token& stop);
  void Step(const View& view);
  void StandBy(const View& view);
  // For a primary that is no longer in its in-sync set, and has stepped down.
  void Resign();
  // Hands the shard to a standby if the disk refuses writes.
  void HandOverIfUnfit(const View& view);
  // While there is no lease, nobody can use a row.
  void HoldExpiries(bool holds);
  void UpdateProblem();
  // This daemon's entry in `state`, filled in with what it holds and how it fares. Null if it has
  // lost its lease.
  const state::Member* DescribeSelf(State& state) const;
  // Stores that entry, if it has changed.
  void Report(const View& view);
  void Lead(uint64_t term);
  void StepDown();
  // A primary's work that may take long.
  void DoChores(const std::stop_token& stop);

  const Context context_;
  CommitCoordinator& coordinator_;
  StandbyTracker standbys_{context_};
  Moves moves_{context_};
  Follower follower_{context_};
  FloorKeeper floor_{context_};
  // The thread's.
  uint64_t term_ = 0;          // In which it leads, if it does.
  bool had_standbys_ = false;  // Whether the shard had other daemons as that term began.
  absl::Status disk_problem_;
  absl::Status problem_;  // As the other daemons are told.
  std::optional<std::vector<std::shared_ptr<void>>> expiry_holds_;
  std::jthread chores_;
  std::jthread thread_;
};

}  // namespace tensoryard::cluster
