#pragma once

#include <memory>
#include <set>

#include "cluster/peer.pb.h"
#include "server/cluster/core/context.h"

namespace tensoryard::cluster {

// Coordinates operations that span all shards, on the daemon that runs the operation.
//
// Each operation takes a *hold*, an entry in etcd that keeps hash slots from moving, and sends
// *tasks* (tasks.h) to the shards' primaries. A *swap* replaces a sharded table or a whole
// container by drafts, in a two-phase commit. Every shard stops serving what is to be replaced, and
// makes its drafts durable. One write of etcd's generation key then decides, and each shard serves
// again once it has swapped. If anything fails before that write, the hold is dropped, and its
// drafts with it.
//
// Thread-safe. All methods but EraseReleased block on etcd or the shards. After UNAVAILABLE, either
// nothing has changed, or a retry with the same request id will learn the outcome.
class CommitCoordinator {
 public:
  // Owns one hold in etcd. After the destructor, Roles erases the hold unless it was committed.
  class Hold {
   public:
    Hold(const Hold&) = delete;
    ~Hold();

    uint64_t id() const { return id_; }
    // The view in which the hold was taken. Hash slots keep these owners while it lasts.
    const View& view() const { return *view_; }
    // A task with this hold's id and revision filled in.
    peer::Task task() const;

   private:
    friend class CommitCoordinator;
    Hold(CommitCoordinator& coordinator, uint64_t id) : coordinator_(coordinator), id_(id) {}

    CommitCoordinator& coordinator_;
    const uint64_t id_;
    ViewPtr view_;
  };
  using HoldPtr = std::shared_ptr<const Hold>;

  // The client's request that a swap is for, by which a retry is recognized.
  struct Request {
    RequestId id;
    uint32_t op = 0;
    // Called just before the commit, so that it does not happen long after the client has given up.
    std::function<absl::Status()> check_wanted = absl::OkStatus;
  };

  explicit CommitCoordinator(const Context& context) : context_(context) {}

  // Divides the hash slots among the shards, if they have no owners yet.
  absl::Status AssignHashSlots();
  // Adds `hold` to etcd, and waits until no move is under way and every shard has a primary. Fills
  // in the hold's id, session and shards.
  absl::StatusOr<HoldPtr> Take(state::Hold hold);
  // Sends `task` to the peer method `method` on each primary that owns any of `hash_slots`, and
  // passes each reply to `take`.
  absl::Status RunTask(
      const std::string& method, const HashSlotSet& hash_slots, const peer::Task& task,
      const std::function<void(const std::string& shard, peer::TaskReply&)>& take = nullptr);
  // Commits the swap of `hold`. `outputs` is given the number of resources that a container's swap
  // replaces, and returns the request's answer. A retry of a committed request gets the first
  // answer. `fill`, if given, makes the drafts once no op can change what they replace.
  absl::StatusOr<Outputs> Commit(const Hold& hold, const Request& request,
                                 const std::function<Outputs(int64_t replaced)>& outputs,
                                 const std::function<absl::Status()>& fill = nullptr);

  // Erases from `state` this daemon's uncommitted holds whose Hold objects are gone. Returns
  // whether there were any.
  bool EraseReleased(State& state);

 private:
  // Directory::Update, retried on UNAVAILABLE for up to kLongestOutage, unless the hold was
  // dropped.
  absl::StatusOr<ViewPtr> UpdateWhenFree(absl::FunctionRef<absl::Status(State&)> change);

  const Context context_;
  Mutex mu_;
  std::set<uint64_t> held_ ABSL_GUARDED_BY(mu_);
};

// Whether the hold is a swap that alters or renames a table.
inline bool AltersTable(const state::Hold& hold) {
  return !hold.alterations().empty() || hold.has_new_table();
}

// Convert the outcome of a swap's request from and to the form that its hold stores.
absl::StatusOr<Receipt> ReceiptFromProto(const state::Hold::Receipt& proto);
absl::Status ReceiptToProto(const CommitCoordinator::Request& request, const Outputs& outputs,
                            state::Hold::Receipt& proto);

}  // namespace tensoryard::cluster
