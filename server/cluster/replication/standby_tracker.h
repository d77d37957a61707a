#pragma once

#include <list>
#include <memory>

#include "server/cluster/core/context.h"
#include "server/cluster/replication/flow.h"

namespace tensoryard::cluster {

// The primary's side of replication: streams effects to the standbys, and keeps the shard's in-sync
// set in etcd up to date.
//
// Writes start to wait for a standby before etcd lists it as in sync, and stop only after etcd has
// stopped listing it. So under synchronous replication every listed standby has every acknowledged
// write. Thread-safe.
class StandbyTracker {
 public:
  explicit StandbyTracker(const Context& context) : context_(context) {}

  // Handles the peer service's Follow. Blocks, serving one standby, until either side ends the
  // call.
  absl::Status Serve(BlockingCall& call, const peer::Hello& hello);

  // Adds the standbys that have caught up to the in-sync set, and removes those that lag or have
  // gone. Blocks on etcd. Call it from one thread, several times a second.
  void Maintain(uint64_t term);
  // Forgets all standbys. Call it after the term, and every Serve call, has ended.
  void Clear();

 private:
  struct Standby : ReceiverProgress {
    // Whether writes should begin to wait for this standby, which is now `behind` the primary.
    bool HasCaughtUp(Instant::duration behind, Instant::duration patience);

    state::Shard::Copy copy;
    std::shared_ptr<Cancellation> call;
    // The sequence number through which its dump of `memory` containers has every item.
    uint64_t dump_through = 0;
    // Set while writes wait for this standby: the sequence number that it must acknowledge to be
    // listed as in sync. Guarded by `mu_`.
    std::optional<uint64_t> required_from;
    // The closest that it has come to the primary while catching up, and when. Guarded by `mu_`.
    Instant::duration least_behind = Instant::duration::max();
    Instant last_gain;
  };
  using StandbyPtr = std::shared_ptr<Standby>;

  // What a standby is sent before the stream's items.
  enum class Dump { kNone, kMemory, kEverything };

  // Opens `standby.reader`, at the standby's own position if possible. Returns the dump it
  // needs.
  absl::StatusOr<Dump> OpenReader(const peer::Hello& hello, Standby& standby);
  // Cancels any earlier call from the daemon `id`, and waits until it has left the in-sync set.
  absl::Status Replace(uint64_t id, const Cancellation& call);

  const Context context_;
  Mutex mu_;
  std::list<StandbyPtr> standbys_ ABSL_GUARDED_BY(mu_);
};

}  // namespace tensoryard::cluster
