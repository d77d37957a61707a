#pragma once

#include <condition_variable>
#include <list>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "kernels/router.h"
#include "server/cluster/membership/directory.h"

namespace tensoryard::cluster {

// Decides which ops this daemon may run now, and tracks the ones that are running.
//
// All work on shared resources holds a *permit*. Enter grants one only while this daemon is its
// shard's primary, has a lease, and owns the hash slots concerned, and while no move or swap has
// closed them. The holder calls Permit::Check when the work ends, since the process may have been
// paused meanwhile. So no answer leaves without an unexpired lease.
//
// Thread-safe. AwaitAllPermits, Drain and Freeze block until permits are destroyed; Enter never
// waits. The Admission must outlive its permits.
class Admission {
 public:
  using PermitPtr = std::unique_ptr<Router::Permit>;

  // Describes the work that a permit is wanted for.
  struct Claim {
    HashSlotSet hash_slots;
    // The resource concerned. Without `name`, the work reads the whole container. With neither, it
    // is the cluster's own work, such as replication.
    absl::string_view container;
    std::optional<absl::string_view> name;
    bool reads_feed = false;
    // The op follows others of its request, all of which ran here. A Pause lets it through.
    bool continues_request = false;
    // The permit covers every hash slot that can be served now, and lists them in its `hash_slots`.
    bool takes_all_hash_slots = false;
    // If set, the claim is refused unless epoch() still has this value.
    std::optional<uint64_t> epoch;
    // Set for work that may take long. Close and Freeze cancel it to get the permit back.
    std::shared_ptr<Cancellation> wait;
  };

  explicit Admission(const Directory& directory) : directory_(directory) {}

  // Takes the shard's term, hash slots and holds from a new view. The directory's listener calls
  // it.
  void Adopt(const View& view);
  // Starts granting permits as the primary of `term`, until a view shows another term, or Close.
  void Open(uint64_t term);
  // Stops granting permits, and cancels the long work that holds any.
  void Close();
  // Blocks until no permit is left. Call Close first.
  void AwaitAllPermits();

  // Grants a permit, or fails with UNAVAILABLE and the reason.
  absl::StatusOr<PermitPtr> Enter(const Claim& claim);
  // A counter that rises when a term opens, the shard's hash slots change, or a swap closes or
  // reopens a table or container. A Placement computed under an older epoch may be wrong.
  uint64_t epoch() const { return epoch_; }
  // Whether this daemon is a primary that owns hash slots, and so a piece of every sharded table.
  bool HasHashSlots() const;

  // Blocks until the permits that exist now are gone, except those with a Claim::wait.
  void Drain();
  // Cancels long work on `hash_slots`, and blocks until no permit issued before the call covers
  // any.
  void Clear(const HashSlotSet& hash_slots);
  // Refuses the hash slots of `move` until a view shows that the move has ended, or Thaw. Cancels
  // long work on them, and blocks until no permit covers any. Does nothing if the move has already
  // ended.
  void Freeze(const state::Move& move);
  void Thaw();
  // Refuses new requests on `container` until Resume with the same arguments, or until `until`.
  void Pause(const std::string& container, Instant until);
  void Resume(const std::string& container, Instant until);

 private:
  class Permit;
  // A table, or a whole container, that is refused while a swap replaces it.
  struct Closed {
    std::string container;
    std::optional<std::string> table;
    HashSlotSet hash_slots = {};  // In these, all of the container is closed, and not only `table`.
    bool operator==(const Closed&) const = default;
  };

  void RecallAndAwait(const HashSlotSet& hash_slots) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  absl::Status Check(const Claim& claim) const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  bool is_leading() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_) {
    return open_term_ != 0 && open_term_ == own_term_;
  }
  // Cancels the long work of the permits that satisfy `matches`. Releases `mu_` meanwhile.
  void Recall(const std::function<bool(const Permit&)>& matches) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  void AwaitNone(const std::function<bool(const Permit&)>& matches)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);

  const Directory& directory_;
  std::atomic<uint64_t> epoch_ = 1;
  std::atomic<uint64_t> serving_term_ = 0;  // 0 unless this daemon serves as the primary.

  mutable Mutex mu_;
  std::condition_variable_any returned_;
  int awaiting_ ABSL_GUARDED_BY(mu_) = 0;
  uint64_t open_term_ ABSL_GUARDED_BY(mu_) = 0;
  // The next five are copied from the latest view.
  uint64_t own_term_ ABSL_GUARDED_BY(mu_) = 0;
  uint64_t move_ ABSL_GUARDED_BY(mu_) = 0;
  HashSlotSet owned_ ABSL_GUARDED_BY(mu_);
  bool has_leftovers_ ABSL_GUARDED_BY(mu_) = false;
  std::vector<Closed> closed_ ABSL_GUARDED_BY(mu_);

  std::set<std::pair<std::string, Instant>> pauses_ ABSL_GUARDED_BY(mu_);
  HashSlotSet frozen_ ABSL_GUARDED_BY(mu_);
  std::list<Permit*> permits_ ABSL_GUARDED_BY(mu_);
  uint64_t permits_issued_ ABSL_GUARDED_BY(mu_) = 0;
};

}  // namespace tensoryard::cluster
