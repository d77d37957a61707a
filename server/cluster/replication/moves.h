#pragma once

#include <atomic>

#include "server/cluster/core/context.h"
#include "server/cluster/replication/flow.h"

namespace tensoryard::cluster {

// Moves hash slots, with their data, from one shard's primary to another's. It plays both sides.
//
// The new owner fetches a dump and the stream of effects while the old owner keeps serving.
// When the new owner is close behind, the old one *freezes* the hash slots, which stops serving
// them, and sends the last effects and the receipts. The new owner then takes them by one
// transaction in etcd. From the freeze until a transaction has completed or aborted the move,
// neither serves them.
//
// Thread-safe. FetchNext and Serve block for a whole move. A failed move is aborted and tried
// again.
class Moves {
 public:
  explicit Moves(const Context& context) : context_(context) {}

  // The new owner's side: runs the next move planned for this shard, if one can start. Only one
  // thread may call it.
  void FetchNext();
  // The old owner's side: handles the peer service's Move.
  absl::Status Serve(BlockingCall& call, const peer::Hello& hello);

  // Aborts in etcd a move that this daemon has given up, or that has kept hash slots frozen for
  // longer than a lease. Call it several times a second.
  void Maintain();

 private:
  absl::Status Fetch(const View& view, const state::Move& move, const Cancellation& wait);
  absl::Status SendHashSlots(BlockingCall& call, const state::Move& move);
  absl::Status CheckUnderWay(uint64_t move) const;
  void GiveUp(uint64_t move, const absl::Status& cause);

  const Context context_;
  int hash_slots_per_move_ = 4;  // Adapted by FetchNext to how long moves take.
  // The id of the move that FetchNext is running, or 0.
  std::atomic<uint64_t> fetching_ = 0;

  Mutex mu_;
  uint64_t given_up_ ABSL_GUARDED_BY(mu_) = 0;
  absl::Status cause_ ABSL_GUARDED_BY(mu_);
  // The move that Serve is running: its id or 0, its cancellation, and when it froze the hash
  // slots.
  uint64_t serving_ ABSL_GUARDED_BY(mu_) = 0;
  std::shared_ptr<Cancellation> call_ ABSL_GUARDED_BY(mu_);
  Instant frozen_since_ ABSL_GUARDED_BY(mu_) = kNever;
};

}  // namespace tensoryard::cluster
