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

// This daemon's link to etcd: it registers the daemon as a member, keeps its lease alive, and keeps
// a view of the cluster's state. A *view* is an immutable copy of the state. A *session* is the id
// of one etcd lease; a daemon that loses its lease joins again under a new session.
//
// A background thread renews the lease and reads all of the cluster's keys five times a second.
// Views only move forward: a state that lacks one that this daemon has seen, as after etcd is
// restored from a snapshot, is refused.
//
// Thread-safe. Refresh, ViewFrom, Update, PutFloor and Stop block on etcd. The accessors never do.
class Directory {
 public:
  // Called with each new view before view() returns it. It must be quick, and must not call etcd.
  using Listener = std::function<void(const View&)>;

  // `settings` must outlive the directory.
  Directory(const Settings& settings, Listener listener)
      : settings_(settings), listener_(std::move(listener)) {}

  // Loads the saved state and starts the thread, which keeps trying to join. `file.cluster` is 0 if
  // the data folder has never been in a cluster.
  absl::Status Start(std::string data_dir, const MemberFile& file, std::string address);
  // Gives up the lease, so that a standby need not wait for it to run out.
  void Stop();

  // Writes the latest state to the data folder, if it has changed. Blocks on the disk.
  absl::Status Save() { return saved_.Save(); }

  const Settings& settings() const { return settings_; }
  // This daemon's member entry, without its `session`, which changes when a lease is lost.
  const state::Member& self() const { return self_; }
  uint64_t session() const { return session_; }
  // True while the lease is sure not to have expired in etcd, going by the local clock.
  bool HasLease() const;
  // True for a second after etcd's keys were restored, while running daemons may have yet to
  // rejoin.
  bool IsGathering() const { return Now() < gathered_at_.load(); }
  // Why the daemon has no lease or an outdated view. OK if neither is so.
  absl::Status problem() const;
  // Why etcd refuses writes although it answers. OK if it takes them.
  absl::Status refusal() const;

  // The latest view. Never null. Its revision is 0 until etcd has answered.
  ViewPtr view() const;
  // Reads etcd now, and returns the resulting view.
  absl::StatusOr<ViewPtr> Refresh();
  // Returns the current view if it has reached `revision`, and otherwise calls Refresh.
  absl::StatusOr<ViewPtr> ViewFrom(int64_t revision);
  // Asks for a refresh, without waiting for it.
  void Poke();
  // Blocks until the view is no longer `seen`, Wake is called, or `timeout` has passed.
  void AwaitChange(const ViewPtr& seen, Instant::duration timeout);
  void Wake();

  // Applies `change` to a copy of the latest state, and stores the result by compare-and-swap. If
  // `change` fails, nothing is written and its error is returned. `change` must be idempotent: it
  // runs again if another daemon wrote first, and after a lost reply it may see a state that
  // already has the change. A failed call to etcd may still take effect, but not after a later
  // Update has succeeded.
  absl::StatusOr<ViewPtr> Update(absl::FunctionRef<absl::Status(State&)> change);
  // Stores the floor of this daemon's shard (see succession.h). The write makes no new version of
  // the state, so it conflicts with no other daemon's Update.
  absl::Status PutFloor(const state::Position& floor);
  // The shard's floor as last read from etcd, which may be later than the one in the view.
  state::Position floor() const;

 private:
  void Run(const std::stop_token& stop);
  absl::Status Join();
  // Fails while another daemon has this one's member id. If that lasts for three leases, this data
  // folder is a copy of that daemon's, and gets a new id for the next start.
  absl::Status AwaitOwnId(const State& state);
  // For --restore-etcd: writes the saved state to etcd, if etcd has an older state or none.
  absl::Status Restore();
  absl::Status Renew();
  // Read, for a caller that does not hold `etcd_mu_`.
  absl::Status Poll();
  // Reads all keys and adopts them. Returns etcd's Raft term.
  absl::StatusOr<uint64_t> Read() ABSL_EXCLUSIVE_LOCKS_REQUIRED(etcd_mu_);
  // Publishes the keys in `reply` as the new view. Fails if they are older than the saved state.
  absl::Status Adopt(const etcd::RangeReply& reply, int64_t revision)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(etcd_mu_);

  // Replaces `seen` by `state` in etcd. Returns false if another daemon wrote first.
  absl::StatusOr<bool> Write(const View& seen, State state) ABSL_EXCLUSIVE_LOCKS_REQUIRED(etcd_mu_);
  // Makes a call that writes to etcd, and records in `refusal_` whether etcd refused it.
  absl::Status CallToWrite(const std::string& method, const google::protobuf::Message& request,
                           google::protobuf::Message& reply)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(etcd_mu_);
  absl::Status Transact(const etcd::Transaction& transaction)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(etcd_mu_);
  absl::StatusOr<int64_t> GrantLease(int64_t seconds) ABSL_EXCLUSIVE_LOCKS_REQUIRED(etcd_mu_);
  // Finds out whether etcd takes writes. If etcd is behind the saved state, writes an objection
  // instead, to warn the daemons that never saw the later state.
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

  // Callers take `queue_mu_` before `etcd_mu_`. The background thread skips that queue, so that a
  // renewal of the lease never waits behind many callers.
  Mutex queue_mu_;
  Mutex etcd_mu_;
  Etcd etcd_ ABSL_GUARDED_BY(etcd_mu_){settings_};
  std::atomic<bool> is_etcd_behind_ = false;
  std::atomic<Instant> gathered_at_ = Instant();
  // Only for the background thread: for how many polls in a row another daemon has had this one's
  // id, and whether this folder has therefore been given a new id.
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
