#include "server/cluster/membership/directory.h"

#include <ctime>

#include "absl/strings/ascii.h"
#include "base/log.h"
#include "base/small_file.h"
#include "base/text.h"
#include "resources/resource.h"
#include "server/cluster/membership/succession.h"
#include "server/cluster/membership/versions.h"

namespace tensoryard::cluster {
namespace {

using std::chrono::milliseconds;

// The keys are few and small. Reading them all, unlike a watch, cannot fall behind unnoticed.
constexpr milliseconds kPollPeriod(200);
constexpr milliseconds kShortestPoll(10);
// The share of a lease that the daemon relies on. The rest allows for clocks that run at different
// rates.
constexpr double kTrustedShare = 0.9;
constexpr milliseconds kGatheringTime = 5 * kPollPeriod;
constexpr int kMaxAttempts = 100;
constexpr std::chrono::seconds kProbePeriod(2);

// Unlike the steady clock, this clock keeps running while the machine is suspended.
int64_t BootNanos() {
  timespec now = {};
  clock_gettime(CLOCK_BOOTTIME, &now);
  return now.tv_sec * 1'000'000'000 + now.tv_nsec;
}

// Clients retry UNAVAILABLE, and should wait for a cluster that does not serve, whatever the cause.
absl::Status AsUnavailable(const absl::Status& status) {
  return absl::IsFailedPrecondition(status) ? absl::UnavailableError(status.message()) : status;
}

absl::Status CheckNoTwin(const State& state, const state::Member& self) {
  // A twin is a member with this daemon's id. One with the same boot id and address is a dead
  // predecessor, since this process holds the data folder's lock.
  const auto twin = state.members.find(self.id());
  if (twin == state.members.end() ||
      (twin->second.boot() == self.boot() && twin->second.address() == self.address())) {
    return absl::OkStatus();
  }
  return Error(absl::StatusCode::kAlreadyExists,
               "the daemon at %s had this data folder, or has a copy of it, and still has a lease",
               Printable(twin->second.address()));
}

}  // namespace

absl::Status Directory::Start(std::string data_dir, const MemberFile& file, std::string address) {
  TY_RETURN_IF_ERROR(saved_.Load(data_dir));
  data_dir_ = std::move(data_dir);
  cluster_id_ = file.cluster;
  self_.set_id(file.id);
  self_.set_run(NewId());
  self_.set_shard(settings_.shard);
  self_.set_address(std::move(address));
  self_.set_boot(std::string(absl::StripAsciiWhitespace(
      ReadSmallFile("/proc/sys/kernel/random/boot_id").value_or(std::to_string(NewId())))));
  thread_ = std::jthread(std::bind_front(&Directory::Run, this));
  return absl::OkStatus();
}

void Directory::Stop() {
  thread_ = {};
  saved_.Save(/*is_last=*/true).IgnoreError();
  const bool had_lease = HasLease();
  lease_end_ = 0;
  if (!had_lease) return;
  etcd::Lease lease;
  etcd::LeaseReply reply;
  lease.set_id(session_);
  const MutexLock lock(etcd_mu_);
  etcd_.Call("Lease/LeaseRevoke", lease, reply).IgnoreError();
}

bool Directory::HasLease() const { return BootNanos() < lease_end_; }

absl::Status Directory::problem() const {
  const MutexLock lock(mu_);
  return problem_.ok() && !HasLease() ? absl::UnavailableError("its lease has not been renewed")
                                      : AsUnavailable(problem_);
}

absl::Status Directory::refusal() const {
  const MutexLock lock(mu_);
  return refusal_;
}

void Directory::NoteProblem(const absl::Status& problem) {
  // A failed call matters only once it has cost the lease.
  if (!problem.ok() && HasLease()) return;
  const MutexLock lock(mu_);
  const absl::Status before = std::exchange(problem_, problem);
  if (problem.ok() && !before.ok()) LogInfo("has a lease in cluster %s", settings_.name);
  if (!problem.ok() && (before.code() != problem.code() || !std::exchange(has_warned_, true)))
    LogWarning("has no lease, and keeps trying: %s", problem.message());
}

void Directory::Run(const std::stop_token& stop) {
  for (Instant renewal_due, probe_due; !stop.stop_requested();) {
    const Instant began = Now();
    absl::Status status;
    if (session_ == 0 || view()->MemberWith(session_) == nullptr) {
      status = Join();
      if (status.ok()) status = Renew();
    } else if (began >= renewal_due || !HasLease()) {
      status = Renew();
      if (status.ok()) renewal_due = began + settings_.lease() / 5;
    } else {
      status = Poll();
    }
    NoteProblem(status);
    if ((status.ok() || is_etcd_behind_) && began >= probe_due) {
      probe_due = began + kProbePeriod;
      ProbeOrObject().IgnoreError();
    }
    std::this_thread::sleep_until(began + (status.ok() ? kShortestPoll : kPollPeriod));
    const MutexLock lock(mu_);
    poked_.wait_until(mu_, stop, began + kPollPeriod,
                      [this]() ABSL_NO_THREAD_SAFETY_ANALYSIS { return is_poked_; });
    is_poked_ = false;
  }
}

absl::Status Directory::Join() {
  lease_end_ = 0;
  if (settings_.restored_number != 0 && settings_.restored_number == saved_.version().number())
    TY_RETURN_IF_ERROR(Restore());
  const absl::Status polled = Poll();
  if (!polled.ok()) polls_with_twin_ = 0;  // etcd prolongs all leases when it comes back.
  TY_RETURN_IF_ERROR(polled);
  ViewPtr seen = view();
  if (cluster_id_ == 0) {
    TY_ASSIGN_OR_RETURN(seen, Update([](State& state) {
                          if (state.identity.id() != 0) return absl::OkStatus();
                          TY_RETURN_IF_ERROR(CheckNoObjection(state));
                          state.identity.set_id(NewId());
                          state.identity.set_format(EtcdKeys::kFormatVersion);
                          return absl::OkStatus();
                        }));
    TY_RETURN_IF_ERROR(
        (MemberFile{self_.id(), seen->identity.id(), self_.shard()}.Write(data_dir_)));
    cluster_id_ = seen->identity.id();
  }
  TY_RETURN_IF_ERROR(AwaitOwnId(*seen));

  {
    const MutexLock lock(etcd_mu_);
    TY_ASSIGN_OR_RETURN(session_, GrantLease(settings_.lease_seconds));
  }
  const auto join = [&](State& state) {
    TY_RETURN_IF_ERROR(CheckNoTwin(state, self_));
    (state.members[self_.id()] = self_).set_session(session_);
    if (state.shards.contains(self_.shard()) || state.HashSlotsOf(self_.shard()).any())
      return absl::OkStatus();
    state::Shard& shard = state.shards[self_.shard()];
    *shard.add_in_sync() = CopyOf(self_);
    // A shard of this name may have been drained and forgotten, and its folder may have old data.
    shard.set_has_leftovers(state.is_assigned());
    return absl::OkStatus();
  };
  return Update(join).status();
}

absl::Status Directory::AwaitOwnId(const State& state) {
  if (!is_renamed_) {
    const absl::Status status = CheckNoTwin(state, self_);
    polls_with_twin_ = status.ok() ? 0 : polls_with_twin_ + 1;
    // A dead daemon's lease would have run out long before.
    if (polls_with_twin_ * kPollPeriod < 3 * settings_.lease()) return status;
    TY_RETURN_IF_ERROR((MemberFile{NewId(), cluster_id_, self_.shard()}.Write(data_dir_)));
    is_renamed_ = true;
  }
  return absl::AbortedError(
      "another running daemon has a copy of this data folder, so this one has been given an id of "
      "its own; restart this daemon to have it join");
}

absl::Status Directory::Restore() {
  etcd::RangeReply reply;
  const MutexLock lock(etcd_mu_);
  TY_RETURN_IF_ERROR(etcd_.Call("KV/Range", keys_.All(), reply));
  TY_ASSIGN_OR_RETURN(const ViewPtr found, keys_.Decode(reply, 0));
  const bool is_same_cluster = found->identity.id() == cluster_id_;
  // If daemons with new folders have begun another cluster in etcd, it may be overwritten only
  // while it has no data, which is until its hash slots are assigned.
  if (is_same_cluster ? saved_.Advance(*found) : found->is_assigned()) return absl::OkStatus();
  // Refuse if another daemon has a later state, which the operator may have overlooked.
  const auto is_later = [this](const state::Objection& objection) {
    return objection.seen().number() > settings_.restored_number;
  };
  if (std::ranges::any_of(found->objections, is_later)) return CheckNoObjection(*found);
  gathered_at_ = Now() + kGatheringTime;
  State restored = saved_.Restored();
  if (is_same_cluster) NoteDivergence(*found, restored);
  // Merge the histories, so that daemons that have joined the older state accept the restored one.
  if (is_same_cluster) MergeHistory(restored.identity, found->identity);
  TY_ASSIGN_OR_RETURN(const bool is_written, Write(*found, std::move(restored)));
  if (is_written) LogWarning("has given etcd state %d", settings_.restored_number);
  return absl::OkStatus();
}

absl::StatusOr<int64_t> Directory::GrantLease(int64_t seconds) {
  etcd::Grant grant;
  etcd::LeaseReply lease;
  grant.set_seconds(seconds);
  TY_RETURN_IF_ERROR(CallToWrite("Lease/LeaseGrant", grant, lease));
  return lease.id();
}

absl::Status Directory::ProbeOrObject() {
  const MutexLock lock(etcd_mu_);
  if (!is_etcd_behind_) return Transact(keys_.Probe());
  state::Objection objection;
  objection.set_address(self_.address());
  *objection.mutable_seen() = saved_.version();
  TY_ASSIGN_OR_RETURN(const int64_t lease, GrantLease(3 * kProbePeriod.count()));
  return Transact(keys_.PutObjection(self_.id(), objection, lease));
}

absl::Status Directory::PutFloor(const state::Position& floor) {
  const MutexLock turn(queue_mu_);
  const MutexLock lock(etcd_mu_);
  return Transact(keys_.PutFloor(settings_.shard, floor));
}

state::Position Directory::floor() const {
  const MutexLock lock(mu_);
  return floor_;
}

absl::Status Directory::Transact(const etcd::Transaction& transaction) {
  etcd::TransactionReply reply;
  return CallToWrite("KV/Txn", transaction, reply);
}

absl::Status Directory::CallToWrite(const std::string& method,
                                    const google::protobuf::Message& request,
                                    google::protobuf::Message& reply) {
  absl::Status status = etcd_.Call(method, request, reply);
  if (!status.ok() && !etcd_.has_refused()) return status;
  const MutexLock lock(mu_);
  if (status.ok() == refusal_.ok()) return status;
  if (status.ok()) {
    refusal_ = status;
    LogWarning("etcd takes writes again");
  } else {
    refusal_ = Error(absl::StatusCode::kUnavailable,
                     "etcd refuses writes (%s), so there can be no failover, and a shard that "
                     "loses a standby stops. See `etcdctl alarm list`; for NOSPACE, run `etcdctl "
                     "compact`, `defrag` and `alarm disarm`",
                     status.message());
    LogError("%s", refusal_.message());
  }
  return status;
}

absl::Status Directory::Renew() {
  etcd::Lease lease;
  etcd::LeaseReply renewed;
  lease.set_id(session_);
  const MutexLock lock(etcd_mu_);
  const int64_t sent = BootNanos();
  TY_RETURN_IF_ERROR(etcd_.Call("Lease/LeaseKeepAlive", lease, renewed));
  // A deposed etcd leader can still renew a lease, so the renewal counts only if a linearizable
  // read then shows the same Raft term.
  TY_ASSIGN_OR_RETURN(const uint64_t term, Read());
  if (renewed.seconds() <= 0 || view()->MemberWith(lease.id()) == nullptr) {
    lease_end_ = 0;
    return absl::UnavailableError("its lease has run out");
  }
  if (term != renewed.header().raft_term())
    return absl::UnavailableError("etcd has changed its leader");
  lease_end_ = sent + std::min(renewed.seconds(), settings_.lease_seconds) * kTrustedShare * 1e9;
  return absl::OkStatus();
}

absl::Status Directory::Poll() {
  const MutexLock lock(etcd_mu_);
  return Read().status();
}

absl::StatusOr<uint64_t> Directory::Read() {
  etcd::RangeReply reply;
  TY_RETURN_IF_ERROR(etcd_.Call("KV/Range", keys_.All(), reply));
  TY_RETURN_IF_ERROR(Adopt(reply, reply.header().revision()));
  return reply.header().raft_term();
}

absl::Status Directory::Adopt(const etcd::RangeReply& reply, int64_t revision) {
  TY_ASSIGN_OR_RETURN(const ViewPtr next, keys_.Decode(reply, revision));
  const bool is_same_cluster = next->identity.id() == cluster_id_;
  if (cluster_id_ != 0 && !(is_same_cluster && saved_.Advance(*next))) {
    is_etcd_behind_ = is_same_cluster || next->identity.id() == 0;
    const std::string advice =
        is_etcd_behind_ && !next->objections.empty()
            ? AdviseToRestore(*next)
            : "the one with the highest can give it back with --restore-etcd";
    return Error(absl::StatusCode::kFailedPrecondition,
                 "etcd has lost the keys of this data folder's cluster or has older ones, or else "
                 "--etcd or --cluster has changed; this daemon has state %d; %s",
                 saved_.version().number(), advice);
  }
  if (is_etcd_behind_.exchange(false)) gathered_at_ = Now() + kGatheringTime;
  {
    const auto floor = next->floors.find(settings_.shard);
    const MutexLock lock(mu_);
    floor_ = floor != next->floors.end() ? floor->second : state::Position();
  }
  const ViewPtr before = view();
  // A floor matters only once the primary's key has gone, so a new floor alone makes no new view.
  const auto outline = [](const View& view) {
    return std::tuple(view.written_at, VersionOf(view.identity, 0).number(), view.members.size(),
                      view.objections.size());
  };
  if (before->revision != 0 && outline(*next) == outline(*before)) return absl::OkStatus();
  listener_(*next);
  const MutexLock lock(mu_);
  view_ = next;
  changed_.notify_all();
  return absl::OkStatus();
}

ViewPtr Directory::view() const {
  const MutexLock lock(mu_);
  return view_;
}

absl::StatusOr<ViewPtr> Directory::Refresh() {
  const MutexLock turn(queue_mu_);
  TY_RETURN_IF_ERROR(AsUnavailable(Poll()));
  return view();
}

absl::StatusOr<ViewPtr> Directory::ViewFrom(int64_t revision) {
  ViewPtr seen = view();
  return seen->revision >= revision ? seen : Refresh();
}

void Directory::Poke() {
  const MutexLock lock(mu_);
  is_poked_ = true;
  poked_.notify_one();
}

void Directory::AwaitChange(const ViewPtr& seen, Instant::duration timeout) {
  const MutexLock lock(mu_);
  changed_.wait_for(mu_, timeout, [&, wakes = wakes_]() ABSL_NO_THREAD_SAFETY_ANALYSIS {
    return view_ != seen || wakes_ != wakes;
  });
}

void Directory::Wake() {
  const MutexLock lock(mu_);
  ++wakes_;
  changed_.notify_all();
}

absl::StatusOr<bool> Directory::Write(const View& seen, State state) {
  const int64_t revision = RevisionOf(seen.identity, seen.written_at);
  AddVersion(state.identity, self_.run(),
             std::max(VersionOf(seen.identity, revision).number(), saved_.version().number()));
  etcd::TransactionReply reply;
  TY_RETURN_IF_ERROR(CallToWrite("KV/Txn", keys_.Replace(seen, state, self_.id()), reply));
  if (reply.steps().empty()) return absl::UnavailableError("etcd's reply has no keys");
  TY_RETURN_IF_ERROR(
      AsUnavailable(Adopt(reply.steps().rbegin()->read(), reply.header().revision())));
  return reply.were_met();
}

absl::StatusOr<ViewPtr> Directory::Update(absl::FunctionRef<absl::Status(State&)> change) {
  const MutexLock turn(queue_mu_);
  const MutexLock lock(etcd_mu_);
  for (int attempt = 0; attempt < kMaxAttempts; ++attempt) {
    const ViewPtr seen = view();
    State state = *seen;
    TY_RETURN_IF_ERROR(change(state));

    TY_ASSIGN_OR_RETURN(const bool is_written, Write(*seen, std::move(state)));
    if (is_written) return view();
  }
  return absl::UnavailableError("other daemons kept changing the cluster's keys in etcd");
}

}  // namespace tensoryard::cluster
