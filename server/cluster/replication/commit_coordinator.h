#pragma once

#include <memory>
#include <set>

#include "cluster/peer.pb.h"
#include "server/cluster/core/context.h"

namespace tensoryard::cluster {

// Work on all shards at once, as the daemon that leads it sees it. Thread-safe. It blocks, and
// UNAVAILABLE means that nothing has changed, or that the same request will find out what has.
//
// A swap is a commit in two phases. Every shard stops serving what is to be replaced, and makes its
// drafts safe. One write of the generation key then decides, and each shard serves again once it
// has swapped. Whatever fails before that write, the hold is dropped, and its drafts with it.
class CommitCoordinator {
 public:
  // No slot moves while it exists.
  class Hold {
   public:
    Hold(const Hold&) = delete;
    ~Hold();

    uint64_t id() const { return id_; }
    // In which it began. Its owners stay as they are.
    const View& view() const { return *view_; }
    peer::Task task() const;

   private:
    friend class CommitCoordinator;
    Hold(CommitCoordinator& holds, uint64_t id) : coordinator_(holds), id_(id) {}

    CommitCoordinator& coordinator_;
    const uint64_t id_;
    ViewPtr view_;
  };
  using HoldPtr = std::shared_ptr<const Hold>;

  struct Request {
    RequestId id;
    uint32_t op = 0;
    // Asked up to the commit, which must not come long after its caller has given up.
    std::function<absl::Status()> check_wanted = absl::OkStatus;
  };

  explicit CommitCoordinator(const Context& context) : context_(context) {}

  // Shares the slots out, if they have no owners yet.
  absl::Status AssignHashSlots();
  // Waits for the move that is under way. It fills in the id, the session and the shards.
  absl::StatusOr<HoldPtr> Take(state::Hold hold);
  // Has the primary of each of `slots` do `method`, one of the peer service's tasks.
  absl::Status RunTask(
      const std::string& method, const HashSlotSet& slots, const peer::Task& task,
      const std::function<void(const std::string& shard, peer::TaskReply&)>& take = nullptr);
  // Swaps the drafts in. `outputs` gets the number of resources that go, and gives what the request
  // is to be answered with. A request that has committed before gets what it got then.
  absl::StatusOr<Outputs> Commit(const Hold& hold, const Request& request,
                                 const std::function<Outputs(int64_t replaced)>& outputs);

  // Erases this daemon's holds that have been let go of. Gives whether there were any.
  bool EraseReleased(State& state);

 private:
  // Tries `change` again while it gives UNAVAILABLE because of other work.
  absl::StatusOr<ViewPtr> UpdateWhenFree(absl::FunctionRef<absl::Status(State&)> change);

  const Context context_;
  Mutex mu_;
  std::set<uint64_t> held_ ABSL_GUARDED_BY(mu_);
};

absl::StatusOr<Receipt> ReceiptFromProto(const state::Hold::Receipt& proto);
absl::Status ReceiptToProto(const CommitCoordinator::Request& request, const Outputs& outputs,
                            state::Hold::Receipt& proto);

}  // namespace tensoryard::cluster
