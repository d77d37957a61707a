#include "server/cluster/directory.h"

#include <ctime>

#include "absl/strings/ascii.h"
#include "absl/strings/strip.h"
#include "cluster/etcd.pb.h"
#include "resources/resource.h"
#include "tensor/log.h"
#include "tensor/small_file.h"
#include "tensor/text.h"

namespace tensoryard::cluster {
namespace {

using std::chrono::milliseconds;

constexpr uint32_t kFormatVersion = 1;
// The keys are few and small. Reading them all, unlike a watch, cannot fall behind unnoticed.
constexpr milliseconds kPollPeriod(200);
constexpr milliseconds kShortestPoll(10);
// Of a lease. The rest allows for clocks that run at different rates.
constexpr double kTrustedShare = 0.9;
constexpr int kMaxAttempts = 100;

// Unlike the steady clock, it goes on while the machine is suspended.
int64_t BootNanos() {
  timespec now = {};
  clock_gettime(CLOCK_BOOTTIME, &now);
  return now.tv_sec * 1'000'000'000 + now.tv_nsec;
}

void SetPrefix(const std::string& prefix, etcd::Range& range) {
  range.set_key(prefix);
  range.set_end(prefix);
  ++range.mutable_end()->back();
}

bool IsSound(const state::Slots& slots) {
  const auto is_shard = [&](uint32_t place) {
    return place < static_cast<uint32_t>(slots.shards_size());
  };
  return (slots.owners().empty() || slots.owners_size() == kSlotCount) &&
         slots.planned_size() == slots.owners_size() &&
         std::ranges::all_of(slots.owners(), is_shard) &&
         std::ranges::all_of(slots.planned(), is_shard);
}

// Keys that it does not know are a later release's.
bool Decode(absl::string_view key, const std::string& value, State& state) {
  if (key == "cluster") return state.identity.ParseFromString(value);
  if (key == "slots") return state.slots.ParseFromString(value) && IsSound(state.slots);
  if (key == "generation") return state.generation.ParseFromString(value);
  if (absl::ConsumePrefix(&key, "shards/"))
    return state.shards[std::string(key)].ParseFromString(value);
  if (!absl::ConsumePrefix(&key, "members/")) return true;
  state::Member member;
  if (!member.ParseFromString(value)) return false;
  state.members[member.id()] = member;
  return true;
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
  Save();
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
                                      : problem_;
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
  for (Instant renewal_due; !stop.stop_requested();) {
    const Instant began = Now();
    absl::Status status;
    if (session_ == 0 || view()->MemberWith(session_) == nullptr) {
      status = Join();
      if (status.ok()) status = Renew();
    } else if (began >= renewal_due || !HasLease()) {
      status = Renew();
      if (status.ok()) renewal_due = began + settings_.lease() / 5;
    } else {
      const MutexLock lock(etcd_mu_);
      status = Read().status();
    }
    NoteProblem(status);
    std::this_thread::sleep_until(began + (status.ok() ? kShortestPoll : kPollPeriod));
    const MutexLock lock(mu_);
    poked_.wait_until(mu_, stop, began + kPollPeriod,
                      [this]() ABSL_NO_THREAD_SAFETY_ANALYSIS { return is_poked_; });
    is_poked_ = false;
  }
}

absl::Status Directory::Join() {
  lease_end_ = 0;
  if (settings_.restored_number != 0 && settings_.restored_number == saved_.number())
    TY_RETURN_IF_ERROR(Restore());
  TY_ASSIGN_OR_RETURN(ViewPtr seen, Refresh());
  if (cluster_id_ == 0) {
    TY_ASSIGN_OR_RETURN(seen, Update([](State& state) {
                          if (state.identity.id() != 0) return absl::OkStatus();
                          state.identity.set_id(NewId());
                          state.identity.set_format(kFormatVersion);
                          return absl::OkStatus();
                        }));
    TY_RETURN_IF_ERROR(
        (MemberFile{self_.id(), seen->identity.id(), self_.shard()}.Write(data_dir_)));
    cluster_id_ = seen->identity.id();
  }
  const auto check_no_twin = [this](const State& state) {
    // This process has the folder's lock, so one that had it on this kernel is dead.
    const auto twin = state.members.find(self_.id());
    if (twin == state.members.end() ||
        (twin->second.boot() == self_.boot() && twin->second.address() == self_.address())) {
      return absl::OkStatus();
    }
    return Error(
        absl::StatusCode::kAlreadyExists,
        "the daemon at %s had this data folder, or has a copy of it, and still has a lease",
        Printable(twin->second.address()));
  };
  TY_RETURN_IF_ERROR(check_no_twin(*seen));

  etcd::Grant grant;
  etcd::LeaseReply lease;
  grant.set_seconds(settings_.lease_seconds);
  {
    const MutexLock lock(etcd_mu_);
    TY_RETURN_IF_ERROR(etcd_.Call("Lease/LeaseGrant", grant, lease));
  }
  session_ = lease.id();
  return Update([&](State& state) {
           TY_RETURN_IF_ERROR(check_no_twin(state));
           (state.members[self_.id()] = self_).set_session(lease.id());
           if (state.shards.contains(self_.shard()) || state.SlotsOf(self_.shard()).any())
             return absl::OkStatus();
           state::Shard& shard = state.shards[self_.shard()];
           *shard.add_in_sync() = CopyOf(self_);
           shard.set_has_leftovers(state.is_assigned());  // From before it was drained, perhaps.
           return absl::OkStatus();
         })
      .status();
}

absl::Status Directory::Restore() {
  etcd::Range range;
  etcd::RangeReply reply;
  SetPrefix(prefix_, range);
  const MutexLock lock(etcd_mu_);
  TY_RETURN_IF_ERROR(etcd_.Call("KV/Range", range, reply));
  TY_ASSIGN_OR_RETURN(const ViewPtr found, ViewOf(reply, 0));
  // Daemons with new folders may have begun a cluster there, which has nothing to lose yet.
  if (found->identity.id() == cluster_id_ ? saved_.Advance(*found, found->written_at)
                                          : found->is_assigned()) {
    return absl::OkStatus();
  }
  TY_ASSIGN_OR_RETURN(const bool is_written, Write(*found, saved_.Restored()));
  if (is_written) LogWarning("has given etcd state %d", settings_.restored_number);
  return absl::OkStatus();
}

absl::Status Directory::Renew() {
  etcd::Lease lease;
  etcd::LeaseReply renewed;
  lease.set_id(session_);
  const MutexLock lock(etcd_mu_);
  const int64_t sent = BootNanos();
  TY_RETURN_IF_ERROR(etcd_.Call("Lease/LeaseKeepAlive", lease, renewed));
  // A leader that has been deposed can still renew, so the renewal counts only if a quorum then
  // confirms its term.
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

absl::StatusOr<uint64_t> Directory::Read() {
  etcd::Range range;
  etcd::RangeReply reply;
  SetPrefix(prefix_, range);
  TY_RETURN_IF_ERROR(etcd_.Call("KV/Range", range, reply));
  TY_RETURN_IF_ERROR(Adopt(reply, reply.header().revision()));
  return reply.header().raft_term();
}

absl::StatusOr<ViewPtr> Directory::ViewOf(const etcd::RangeReply& reply, int64_t revision) const {
  State state;
  int64_t written_at = 0;
  for (const etcd::Item& item : reply.items()) {
    const absl::string_view key = absl::StripPrefix(item.key(), prefix_);
    if (!Decode(key, item.value(), state))
      return Error(absl::StatusCode::kDataLoss, "etcd's key %s is damaged", Quote(item.key()));
    if (key == "cluster") written_at = item.written_at();
  }
  if (state.identity.format() > kFormatVersion) {
    return Error(absl::StatusCode::kFailedPrecondition,
                 "cluster %s is in format %d; use a newer tensoryard-server", settings_.name,
                 state.identity.format());
  }
  revision += SavedState::OffsetOf(state);
  return std::make_shared<const View>(std::move(state), revision, written_at);
}

absl::Status Directory::Adopt(const etcd::RangeReply& reply, int64_t revision) {
  TY_ASSIGN_OR_RETURN(const ViewPtr next, ViewOf(reply, revision));
  if (cluster_id_ != 0 &&
      (next->identity.id() != cluster_id_ || !saved_.Advance(*next, next->written_at))) {
    return Error(absl::StatusCode::kFailedPrecondition,
                 "etcd has lost the keys of this data folder's cluster or has older ones, or else "
                 "--etcd or --cluster has changed; this daemon has state %d, and the one with the "
                 "highest can give it back with --restore-etcd",
                 saved_.number());
  }
  const ViewPtr before = view();
  if (before->revision != 0 && next->written_at == before->written_at &&
      next->identity.restored_from() == before->identity.restored_from() &&
      next->members.size() == before->members.size()) {
    return absl::OkStatus();
  }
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
  const MutexLock lock(etcd_mu_);
  TY_RETURN_IF_ERROR(Read().status());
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

std::map<std::string, std::string> Directory::Encode(const State& state) const {
  std::map<std::string, std::string> values = {
      {"slots", state.slots.SerializeAsString()},
      {"generation", state.generation.SerializeAsString()}};
  for (const auto& [name, shard] : state.shards)
    values["shards/" + name] = shard.SerializeAsString();
  if (const auto own = state.members.find(self_.id()); own != state.members.end())
    values[absl::StrFormat("members/%016x", own->first)] = own->second.SerializeAsString();
  return values;
}

absl::StatusOr<bool> Directory::Write(const View& seen, const State& state) {
  etcd::Transaction transaction;
  etcd::Transaction::Condition& unchanged = *transaction.add_conditions();
  unchanged.set_target(etcd::Transaction::Condition::WRITTEN_AT);
  unchanged.set_key(prefix_ + "cluster");
  unchanged.set_written_at(seen.written_at);
  std::map<std::string, std::string> before = Encode(seen);
  std::map<std::string, std::string> after = Encode(state);
  after["cluster"] = state.identity.SerializeAsString();
  for (const auto& [key, value] : after) {
    if (const auto old = before.extract(key); old && old.mapped() == value) continue;
    etcd::Transaction::Put& put = *transaction.add_if_met()->mutable_put();
    put.set_key(prefix_ + key);
    put.set_value(value);
    if (key.starts_with("members/")) put.set_lease(state.members.at(self_.id()).session());
  }
  for (const auto& [key, value] : before)
    transaction.add_if_met()->mutable_erase()->set_key(prefix_ + key);
  SetPrefix(prefix_, *transaction.add_if_met()->mutable_read());
  SetPrefix(prefix_, *transaction.add_otherwise()->mutable_read());

  etcd::TransactionReply reply;
  TY_RETURN_IF_ERROR(etcd_.Call("KV/Txn", transaction, reply));
  if (reply.steps().empty()) return absl::UnavailableError("etcd's reply has no keys");
  TY_RETURN_IF_ERROR(Adopt(reply.steps().rbegin()->read(), reply.header().revision()));
  return reply.were_met();
}

absl::StatusOr<ViewPtr> Directory::Update(absl::FunctionRef<absl::Status(State&)> change) {
  const MutexLock turn(queue_mu_);
  const MutexLock lock(etcd_mu_);
  for (int attempt = 0; attempt < kMaxAttempts; ++attempt) {
    const ViewPtr seen = view();
    State state = *seen;
    TY_RETURN_IF_ERROR(change(state));

    TY_ASSIGN_OR_RETURN(const bool is_written, Write(*seen, state));
    if (is_written) return view();
  }
  return absl::UnavailableError("other daemons kept changing the cluster's keys in etcd");
}

}  // namespace tensoryard::cluster
