#pragma once

#include <atomic>
#include <memory>
#include <thread>

#include "resources/replication/replica.h"
#include "server/cluster/core/context.h"
#include "server/cluster/replication/flow.h"

namespace tensoryard::cluster {

// Keeps this daemon a copy of its shard's primary, whichever that is, unless that would lose
// writes. For one thread.
class Follower {
 public:
  explicit Follower(const Context& context);

  // Both do nothing the second time.
  // As in state::Member. For before Start.
  void SetContents(uint64_t contents) { contents_ = contents; }
  uint64_t contents() const { return contents_; }

  void Start();
  void Stop();

  // False from when it drops its state until it has a whole copy, through restarts too.
  bool is_whole() const { return is_whole_; }
  // Whether it has stopped following, because the primary lacks writes that it holds.
  bool holds_more() const { return holds_more_; }
  // Why it does not get in sync, and what to do, if it has tried in vain.
  absl::Status problem() const;
  // For after Stop, when it is promoted.
  void Forget();

 private:
  void Run(const std::stop_token& stop);
  absl::Status Follow(const View& view, const state::Member& primary, const std::stop_token& stop);
  // FAILED_PRECONDITION if following the primary would lose what only this daemon holds.
  absl::Status CheckMayFollow(const View& view, const state::Member& primary);
  peer::Hello MakeHello(const View& view) const;
  absl::Status ReceiveSnapshot(FlowReceiver& receiver, const FlowReceiver::Delivery& announcement,
                               const state::Member& primary);
  // Takes the outcome of a call to the primary that has ended.
  void NoteEnd(const absl::Status& outcome);
  void SetProblem(const absl::Status& problem);
  absl::Status SetMarked(bool is_marked);

  const Context context_;
  std::unique_ptr<Replica> replica_;  // The thread's, while that runs.
  const std::string marker_;          // Exists until the copy is whole on the disk too.
  bool is_marked_;
  std::atomic<bool> is_whole_;
  std::atomic<bool> holds_more_ = false;
  int unfinished_copies_ = 0;  // In a row.
  mutable Mutex mu_;
  absl::Status problem_ ABSL_GUARDED_BY(mu_);
  uint64_t contents_ = 0;
  std::jthread thread_;
};

}  // namespace tensoryard::cluster
