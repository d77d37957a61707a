#pragma once

#include <atomic>
#include <condition_variable>
#include <functional>
#include <string>
#include <thread>

#include "absl/functional/function_ref.h"
#include "server/cluster/membership/etcd.h"
#include "server/cluster/membership/etcd_keys.h"
#include "server/cluster/membership/member_file.h"
#include "server/cluster/membership/saved_state.h"

namespace tensoryard::cluster {

// This daemon's membership, its lease, and its view of the cluster's keys in etcd. Thread-safe.
// Whatever gives a status blocks.
class Directory {
 public:
  // Sees each view before anyone else does. It must be quick, and must not call etcd.
  using Listener = std::function<void(const View&)>;

  // `settings` must outlive it.
  Directory(const Settings& settings, Listener listener)
      : settings_(settings), listener_(std::move(listener)) {}

  // Starts to join, and keeps at it. `file` has no cluster if the folder is new to one.
  absl::Status Start(std::string data_dir, const MemberFile& file, std::string address);
  // Gives up the lease, so that a standby need not wait for it to run out.
  void Stop();

  // Keeps the data folder's copy of the cluster's state up to date. It may be slow.
  absl::Status Save() { return saved_.Save(); }

  const Settings& settings() const { return settings_; }
  // All but `session`, which changes when a lease has been lost.
  const state::Member& self() const { return self_; }
  uint64_t session() const { return session_; }
  // Whether etcd cannot have ended the session yet.
  bool HasLease() const;
  // Whether etcd's keys have only just been restored, so that running daemons may have yet to join.
  bool IsGathering() const { return Now() < gathered_at_.load(); }
  // Why it has no lease or its view is old, if so.
  absl::Status problem() const;
  // Why etcd, though it answers, takes no writes, if so.
  absl::Status refusal() const;

  // Never null. Its revision is 0 until etcd has answered.
  ViewPtr view() const;
  absl::StatusOr<ViewPtr> Refresh();
  absl::StatusOr<ViewPtr> ViewFrom(int64_t revision);
  // Asks for a refresh, without waiting for it.
  void Poke();
  // Returns early if the view is no longer `seen`, or on Wake.
  void AwaitChange(const ViewPtr& seen, Instant::duration timeout);
  void Wake();

  // Stores what `change` makes of the latest state, unless it fails. It runs again if another
  // daemon comes first, and even on a state that has its change, if a reply was lost. A success
  // voids every earlier transaction that is still on its way.
  absl::StatusOr<ViewPtr> Update(absl::FunctionRef<absl::Status(State&)> change);
  // Notes its shard's floor. That is no change of the state, so it disturbs no other daemon.
  absl::Status PutFloor(const state::Position& floor);
  // That floor as it was last read, which may be later than the view's.
  state::Position floor() const;

 private:
  void Run(const std::stop_token& stop);
  absl::Status Join();
  // Fails while another daemon has this one's id. If that lasts, this folder is a copy of that
  // daemon's, and gets an id of its own for the next start.
  absl::Status AwaitOwnId(const State& state);
  // Gives etcd the saved state, if it has an older one or none.
  absl::Status Restore();
  absl::Status Renew();
  // Gives the term of etcd's own leader.
  absl::StatusOr<uint64_t> Read() ABSL_EXCLUSIVE_LOCKS_REQUIRED(etcd_mu_);
  absl::Status Adopt(const etcd::RangeReply& reply, int64_t revision)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(etcd_mu_);

  // Gives whether `seen` was still the latest.
  absl::StatusOr<bool> Write(const View& seen, State state) ABSL_EXCLUSIVE_LOCKS_REQUIRED(etcd_mu_);
  // For a call that writes. It notes whether etcd refuses those.
  absl::Status CallToWrite(const std::string& method, const google::protobuf::Message& request,
                           google::protobuf::Message& reply)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(etcd_mu_);
  absl::Status Transact(const etcd::Transaction& transaction)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(etcd_mu_);
  absl::StatusOr<int64_t> GrantLease(int64_t seconds) ABSL_EXCLUSIVE_LOCKS_REQUIRED(etcd_mu_);
  // Finds out whether etcd takes writes. If etcd is behind the saved state, it says so there, for
  // the daemons that cannot know.
  absl::Status ProbeOrObject();
  void NoteProblem(const absl::Status& problem);

  const Settings& settings_;
  const Listener listener_;
  const EtcdKeys keys_{settings_.name};
  // Set by Start.
  std::string data_dir_;
  state::Member self_;

  SavedState saved_;
  std::atomic<uint64_t> cluster_id_ = 0;
  std::atomic<uint64_t> session_ = 0;
  std::atomic<int64_t> lease_end_ = 0;  // In nanoseconds since the boot.

  // All but the thread that renews the lease queue here first, so that it never waits for many.
  Mutex queue_mu_;
  Mutex etcd_mu_;
  Etcd etcd_ ABSL_GUARDED_BY(etcd_mu_){settings_};
  std::atomic<bool> is_etcd_behind_ = false;
  std::atomic<Instant> gathered_at_ = Instant();
  // The thread's: for how many polls in a row another daemon has had this one's id, and whether
  // this folder has been given a new id for that.
  int polls_with_twin_ = 0;
  bool is_renamed_ = false;

  mutable Mutex mu_;
  std::condition_variable_any changed_;
  std::condition_variable_any poked_;
  ViewPtr view_ ABSL_GUARDED_BY(mu_) = std::make_shared<View>();
  absl::Status problem_ ABSL_GUARDED_BY(mu_) = absl::UnavailableError("it has not joined yet");
  absl::Status refusal_ ABSL_GUARDED_BY(mu_);
  state::Position floor_ ABSL_GUARDED_BY(mu_);
  bool has_warned_ ABSL_GUARDED_BY(mu_) = false;
  bool is_poked_ ABSL_GUARDED_BY(mu_) = false;
  uint64_t wakes_ ABSL_GUARDED_BY(mu_) = 0;
  std::jthread thread_;
};

}  // namespace tensoryard::cluster
