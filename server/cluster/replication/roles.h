#pragma once

#include <thread>

#include "server/cluster/replication/commit_coordinator.h"
#include "server/cluster/replication/floor_keeper.h"
#include "server/cluster/replication/follower.h"
#include "server/cluster/replication/moves.h"
#include "server/cluster/replication/standby_tracker.h"

namespace tensoryard::cluster {

// Makes this daemon act as its shard's primary or as a standby, according to the state in etcd.
//
// One thread takes a step at each new view, and at least every 50 ms. As a standby it runs the
// Follower, and tries to begin a term when the shard has no primary. As the primary it opens
// Admission, and maintains the in-sync set, the moves and the floor. A primary has a second thread
// for long chores: committed swaps, removing leftovers and fetching hash slots. A third thread
// holds expiry while the daemon has no lease.
//
// Thread-safe. Failed steps are simply repeated.
class Roles {
 public:
  Roles(const Context& context, CommitCoordinator& coordinator)
      : context_(context), coordinator_(coordinator) {}

  absl::Status Start();
  // Steps down and joins the threads. The lease may be given up afterwards.
  void Stop();

  StandbyTracker& standbys() { return standbys_; }
  Moves& moves() { return moves_; }

 private:
  void Run(const std::stop_token& stop);
  void Step(const View& view);
  void StandBy(const View& view);
  // Gives up the primary's place in etcd, after it has left the in-sync set and stepped down.
  void Resign();
  // Hands the shard to a standby if the disk refuses writes.
  void HandOverIfUnfit(const View& view);
  // The loop of `lease_watcher_`. Without a lease no client can use a row, so rows must not expire
  // for lack of use. This has a thread of its own, because `thread_` then tends to wait for etcd.
  void HoldExpiryWithoutLease(const std::stop_token& stop);
  void UpdateProblem();
  // Updates this daemon's member entry in `state` with its position and problem, and returns the
  // entry. Null if the daemon has lost its lease.
  const state::Member* DescribeSelf(State& state) const;
  // Writes this daemon's member entry to etcd, if it has changed.
  void Report(const View& view);
  void Lead(uint64_t term);
  // Waits up to a fifth of a lease for the standbys to get every write so far. Later writes hang
  // until StepDown, which must follow on the same thread with no write in between.
  void FinishWrites();
  void StepDown();
  // The loop of `chores_`: a primary's work that may take long.
  void DoChores(const std::stop_token& stop);

  const Context context_;
  CommitCoordinator& coordinator_;
  StandbyTracker standbys_{context_};
  Moves moves_{context_};
  Follower follower_{context_};
  FloorKeeper floor_{context_};
  // Only `thread_` uses the fields from here to `chores_`.
  uint64_t term_ = 0;          // The term in which this daemon leads, or 0.
  bool had_standbys_ = false;  // Whether the shard had other daemons as that term began.
  absl::Status disk_problem_;
  absl::Status problem_;  // As reported in the member entry.
  std::jthread chores_;
  std::jthread lease_watcher_;
  std::jthread thread_;
};

}  // namespace tensoryard::cluster
