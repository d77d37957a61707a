#pragma once

#include <list>
#include <memory>

#include "server/cluster/core/context.h"
#include "server/cluster/replication/flow.h"

namespace tensoryard::cluster {

// A primary's standbys, and its shard's in-sync set. Thread-safe.
//
// Writes wait for a standby from before etcd lists it, until after etcd has stopped doing so.
class StandbyTracker {
 public:
  explicit StandbyTracker(const Context& context) : context_(context) {}

  // Serves one standby until either side gives up.
  absl::Status Serve(BlockingCall& call, const peer::Hello& hello);

  // Brings the in-sync set up to date. For one thread, several times a second.
  void Maintain(uint64_t term);
  // For when the term has ended, and every call with it.
  void Clear();

 private:
  struct Standby : ReceiverProgress {
    state::Shard::Copy copy;
    std::shared_ptr<Cancellation> call;
    uint64_t snapshot_through = 0;  // The number up to which its snapshot has every item.
    // Set while writes wait for it: what it must have to be listed. Guarded by the lock.
    std::optional<uint64_t> required_from;
  };
  using StandbyPtr = std::shared_ptr<Standby>;

  // What a standby is sent before the stream's items.
  enum class Snapshot { kNone, kMemory, kEverything };

  // Gives it a reader, from where it is if that is possible.
  absl::StatusOr<Snapshot> OpenReader(const peer::Hello& hello, Standby& standby);
  // Ends the earlier calls from that daemon, and waits until it is out of the in-sync set.
  absl::Status Replace(uint64_t id, const Cancellation& call);

  const Context context_;
  Mutex mu_;
  std::list<StandbyPtr> standbys_ ABSL_GUARDED_BY(mu_);
};

}  // namespace tensoryard::cluster
