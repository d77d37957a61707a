#pragma once

#include <atomic>
#include <memory>
#include <thread>

#include "resources/replication/replica.h"
#include "server/cluster/core/context.h"
#include "server/cluster/replication/flow.h"

namespace tensoryard::cluster {

// The standby's side of replication. Its thread calls the shard's current primary, fetches a
// dump if it cannot resume from its own position, and applies the primary's effects. It
// reconnects after any failure. It refuses to follow a primary that lacks acknowledged writes held
// here.
//
// While a copy is incomplete, the data folder has a file PARTIAL, so that the copy is not mistaken
// for a whole one after a restart. Only the thread of Roles calls the methods, once that has
// started.
class Follower {
 public:
  explicit Follower(const Context& context);

  // See state::Member::contents. Set it before Start.
  void SetContents(uint64_t contents) { contents_ = contents; }
  uint64_t contents() const { return contents_; }

  // Start and stop the thread; Stop waits for it. Both do nothing if that is already done.
  void Start();
  void Stop();

  // False from when this daemon drops its data until it has a whole copy, even across restarts.
  bool is_whole() const { return is_whole_; }
  // Whether this daemon refuses to follow, because the primary lacks writes that are held here.
  bool holds_more() const { return holds_more_; }
  // Why this daemon fails to get in sync, and what to do about it. OK if nothing is wrong.
  absl::Status problem() const;
  // Discards the standby's state when this daemon becomes the primary. Call Stop first.
  void Reset();

 private:
  void Run(const std::stop_token& stop);
  absl::Status Follow(const View& view, const state::Member& primary, const std::stop_token& stop);
  // ABORTED if following the primary would lose writes that only this daemon holds.
  absl::Status CheckMayFollow(const View& view, const state::Member& primary);
  peer::Hello MakeHello(const View& view) const;
  absl::Status ReceiveDump(FlowReceiver& receiver, const FlowReceiver::Delivery& announcement,
                           const state::Member& primary);
  // Updates problem() from the outcome of a call to the primary.
  void NoteEnd(const absl::Status& outcome);
  void SetProblem(const absl::Status& problem);
  // Creates or removes the file PARTIAL.
  absl::Status SetMarked(bool is_marked);

  const Context context_;
  std::unique_ptr<Replica> replica_;  // Only `thread_` uses it while that thread runs.
  // The path of PARTIAL, which exists until the copy is whole on the disk too.
  const std::string marker_;
  bool is_marked_;
  std::atomic<bool> is_whole_;
  std::atomic<bool> holds_more_ = false;
  int unfinished_copies_ = 0;  // Dumps begun since the copy was last ready.
  mutable Mutex mu_;
  absl::Status problem_ ABSL_GUARDED_BY(mu_);
  uint64_t contents_ = 0;
  std::jthread thread_;
};

}  // namespace tensoryard::cluster
