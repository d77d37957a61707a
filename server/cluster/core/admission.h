#pragma once

#include <condition_variable>
#include <list>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "kernels/router.h"
#include "server/cluster/membership/directory.h"

namespace tensoryard::cluster {

// Decides what this daemon serves now, and knows what is under way. Thread-safe.
//
// All that reads or changes shared state holds a pass. It is checked again afterwards, since the
// process may have been paused in between, and so no answer leaves without an unexpired lease.
class Admission {
 public:
  using PermitPtr = std::unique_ptr<Router::Permit>;

  struct Claim {
    HashSlotSet slots;
    // Without a name, it reads the whole container. With neither, it is the cluster's own work.
    absl::string_view container;
    std::optional<absl::string_view> name;
    bool reads_feed = false;
    // It gets every slot that can be served, which the pass then lists.
    bool takes_all_slots = false;
    // If set, the claim is void unless this is still the epoch.
    std::optional<uint64_t> epoch;
    // For work that may last. It is cancelled when the pass is wanted back.
    std::shared_ptr<Cancellation> wait;
  };

  explicit Admission(const Directory& directory) : directory_(directory) {}

  // As the directory's listener.
  void Adopt(const View& view);
  // It serves from here until the view shows another term, or Close.
  void Open(uint64_t term);
  void Close();
  // For after Close.
  void AwaitAllPasses();

  // UNAVAILABLE, saying why, if it is not served here now.
  absl::StatusOr<PermitPtr> Enter(const Claim& claim);
  // Rises when slots or sharded tables come or go.
  uint64_t epoch() const { return epoch_; }
  // Whether it is a primary that has slots, and so a piece of every sharded table.
  bool HasSlots() const;

  // Waits for the passes that there are now, other than those for work that may last.
  void Drain();
  // Refuses the slots of `move` until the view shows that it has ended, or Thaw, and waits until no
  // pass has any of them.
  void Freeze(const state::Move& move);
  void Thaw();

 private:
  class Permit;
  struct Closed {
    std::string container;
    std::optional<std::string> table;
    bool operator==(const Closed&) const = default;
  };

  absl::Status Check(const Claim& claim) const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  bool is_leading() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_) {
    return open_term_ != 0 && open_term_ == own_term_;
  }
  // Asks for the passes back that `matches`.
  void Recall(const std::function<bool(const Permit&)>& matches) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  void AwaitNone(const std::function<bool(const Permit&)>& matches)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);

  const Directory& directory_;
  std::atomic<uint64_t> epoch_ = 1;
  std::atomic<uint64_t> serving_term_ = 0;  // 0 unless it leads.

  mutable Mutex mu_;
  std::condition_variable_any returned_;
  int awaiting_ ABSL_GUARDED_BY(mu_) = 0;
  uint64_t open_term_ ABSL_GUARDED_BY(mu_) = 0;
  // From the view.
  uint64_t own_term_ ABSL_GUARDED_BY(mu_) = 0;
  uint64_t move_ ABSL_GUARDED_BY(mu_) = 0;
  HashSlotSet owned_ ABSL_GUARDED_BY(mu_);
  bool has_leftovers_ ABSL_GUARDED_BY(mu_) = false;
  std::vector<Closed> closed_ ABSL_GUARDED_BY(mu_);

  HashSlotSet frozen_ ABSL_GUARDED_BY(mu_);
  std::list<Permit*> permits_ ABSL_GUARDED_BY(mu_);
  uint64_t passes_issued_ ABSL_GUARDED_BY(mu_) = 0;
};

}  // namespace tensoryard::cluster
