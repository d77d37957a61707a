#pragma once

#include <atomic>

#include "server/cluster/core/context.h"
#include "server/cluster/replication/flow.h"

namespace tensoryard::cluster {

// Hands slots from one shard's primary to another's. Thread-safe.
//
// The new owner fetches a snapshot and the stream while the old one serves. That then stops
// serving the slots and sends the rest, and the new owner takes them by one transaction in etcd.
// Until a transaction has ended the move, one way or the other, neither serves them.
class Moves {
 public:
  explicit Moves(const Context& context) : context_(context) {}

  // Makes the next move that the plan has for this shard, if one can start. For one thread.
  void FetchNext();
  absl::Status Serve(BlockingCall& call, const peer::Hello& hello);

  // Aborts a move that this daemon has given up, or that has kept slots frozen for too long. For
  // several times a second.
  void Maintain();

 private:
  absl::Status Fetch(const View& view, const state::Move& move, const Cancellation& wait);
  absl::Status HandOver(BlockingCall& call, const state::Move& move);
  absl::Status CheckUnderWay(uint64_t move) const;
  void GiveUp(uint64_t move, const absl::Status& cause);

  const Context context_;
  int hash_slots_per_move_ = 4;  // FetchNext's.
  std::atomic<uint64_t> fetching_ = 0;

  Mutex mu_;
  uint64_t given_up_ ABSL_GUARDED_BY(mu_) = 0;
  absl::Status cause_ ABSL_GUARDED_BY(mu_);
  // Of the move that it is serving.
  uint64_t serving_ ABSL_GUARDED_BY(mu_) = 0;
  std::shared_ptr<Cancellation> call_ ABSL_GUARDED_BY(mu_);
  Instant frozen_since_ ABSL_GUARDED_BY(mu_) = kNever;
};

}  // namespace tensoryard::cluster
