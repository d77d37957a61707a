#include "client/cpp/internal/cluster_map.h"

#include <algorithm>

#include "absl/time/clock.h"
#include "tensor/status.h"

namespace tensoryard::client {
namespace {

// After a call has waited for a second, its daemon is probed and has this long to answer. The sum
// is below the default etcd lease, so the call is being retried by the time a standby takes over.
constexpr absl::Duration kSignOfLife = absl::Seconds(3);
constexpr absl::Duration kFirstContact = absl::Milliseconds(500);
// The longest back-off for a primary that this process cannot reach, as from outside Kubernetes.
constexpr absl::Duration kLongestShun = absl::Seconds(30);
// How far a daemon's map may lag etcd.
constexpr absl::Duration kViewLag = absl::Milliseconds(250);
// A map older than this is refreshed, so that the client knows of a new standby before it needs
// one.
constexpr absl::Duration kMapLife = absl::Seconds(3);

bool HasPrimary(const v1::ShardInfo& shard) {
  return !shard.daemons().empty() && shard.daemons(0).role() == v1::DaemonInfo::PRIMARY;
}

}  // namespace

ClusterMap::ClusterMap(std::vector<std::string> addresses, Credentials credentials,
                       const DaemonPtr& first)
    : given_(std::move(addresses)),
      credentials_(std::move(credentials)),
      addresses_(given_),
      home_(first) {
  Watch(*first);
}

DaemonPtr ClusterMap::home() const {
  const std::lock_guard lock(mu_);
  return home_;
}

std::shared_ptr<const Routes> ClusterMap::routes() const {
  const std::lock_guard lock(mu_);
  return routes_;
}

void ClusterMap::Watch(DaemonConnection& daemon) {
  daemon.channel().is_worth_waiting = [this, &daemon] {
    if (daemon.is_dropped) return false;
    const absl::StatusOr<v1::ClusterInfo> info = daemon.AskForCluster(absl::Now() + kSignOfLife);
    if (!info.ok()) daemon.is_dropped = true;
    // The daemon has no lease. If it is the home, Refresh drops it when another daemon has a lease.
    if (info.ok() && !info->problem().empty()) Refresh(absl::Now() + kSignOfLife).IgnoreError();
    return !daemon.is_dropped;
  };
}

absl::StatusOr<DaemonPtr> ClusterMap::Connect(const std::string& address) {
  TY_ASSIGN_OR_RETURN(DaemonPtr daemon, DaemonConnection::Open(address, credentials_));
  Watch(*daemon);
  return daemon;
}

absl::Status ClusterMap::Refresh(absl::Time deadline) {
  const absl::Time asked = absl::Now();
  const std::unique_lock lock(refresh_mu_,
                              absl::ToChronoTime(std::min(deadline, asked + kLongestShun)));
  if (!lock) return absl::UnavailableError("no daemon answers");
  if (refreshed_ > asked) return absl::OkStatus();
  absl::Status status = RefreshLocked(deadline);
  if (!status.ok()) absl::SleepFor(std::min(absl::Milliseconds(100), deadline - absl::Now()));
  return status;
}

void ClusterMap::RefreshIfDue() {
  const std::unique_lock lock(refresh_mu_, std::try_to_lock);
  if (!lock || absl::Now() < next_refresh_) return;
  RefreshLocked(absl::Now() + kSignOfLife).IgnoreError();
}

bool Routes::IsCutOffFrom(const HashSlotSet& wanted) const {
  return std::ranges::any_of(shards, [&](const Shard& shard) {
    return (shard.hash_slots & wanted).any() &&
           (shard.primary == nullptr || shard.primary->is_dropped);
  });
}

std::shared_ptr<const Routes> ClusterMap::RoutesFor(const HashSlotSet& wanted,
                                                    absl::Time deadline) {
  std::shared_ptr<const Routes> map = routes();
  const absl::Time now = absl::Now();
  const bool is_old = now > map->fetched + kMapLife && deadline - now > 2 * kSignOfLife;
  if (!is_old && !map->shards.empty() && !map->IsCutOffFrom(wanted)) return map;
  RefreshIfDue();
  return routes();
}

absl::Status ClusterMap::RefreshLocked(absl::Time deadline) {
  const absl::Time began = absl::Now();
  next_refresh_ = began + (info_.slot_shards().empty() ? absl::ZeroDuration() : kFirstContact);
  const DaemonPtr old_home = home();
  std::vector<std::string> candidates = addresses_;
  std::erase(candidates, old_home->address());
  // Try the old home first, or last if it has been dropped.
  candidates.insert(old_home->is_dropped ? candidates.end() : candidates.begin(),
                    old_home->address());
  absl::Status status = absl::UnavailableError("no daemon answers");
  for (const std::string& address : candidates) {
    if (absl::Now() >= deadline) break;
    const bool is_home = address == old_home->address() && !old_home->is_dropped;
    TY_ASSIGN_OR_RETURN(const DaemonPtr daemon, is_home ? old_home : Connect(address));
    const auto info = daemon->AskForCluster(
        std::min(deadline, absl::Now() + (is_home ? kSignOfLife : 2 * kFirstContact)));
    if (absl::IsUnauthenticated(info.status())) return info.status();
    if (info.ok() && info->problem().empty()) {
      if (!is_home) old_home->is_dropped = true;
      {
        const std::lock_guard lock(mu_);
        home_ = daemon;
      }
      Adopt(*info);
      refreshed_ = began;
      return absl::OkStatus();
    }
    if (info.ok())
      status = Error(absl::StatusCode::kFailedPrecondition, "the daemon at %s has no lease: %s",
                     address, info->problem());
    daemon->is_dropped = !info.ok();
    std::stable_partition(addresses_.begin(), addresses_.end(),
                          [&](const auto& each) { return each != address; });
  }
  return status;
}

void ClusterMap::Adopt(const v1::ClusterInfo& info) {
  if (info.revision() >= info_.revision()) {
    changes_ += !std::ranges::equal(info.slot_shards(), info_.slot_shards()) ||
                !std::ranges::equal(info.shards(), info_.shards(), {}, &v1::ShardInfo::term,
                                    &v1::ShardInfo::term);
    info_ = info;
  }
  std::vector<std::string> members = given_;
  const auto next = std::make_shared<Routes>(Routes{info_.revision()});
  const absl::Time deadline = absl::Now() + kFirstContact;
  for (int place = 0; place < info_.shards_size(); ++place) {
    const v1::ShardInfo& shard = info_.shards(place);
    for (const v1::DaemonInfo& daemon : shard.daemons()) members.push_back(daemon.address());
    if (shard.slot_count() == 0 || info_.slot_shards_size() != kHashSlotCount) continue;
    Routes::Shard& route = next->shards.emplace_back();
    for (int hash_slot = 0; hash_slot < kHashSlotCount; ++hash_slot)
      route.hash_slots[hash_slot] = std::cmp_equal(info_.slot_shards(hash_slot), place);
    if (HasPrimary(shard)) route.primary = PrimaryAt(shard.daemons(0).address(), deadline);
  }
  std::erase_if(addresses_, [&](const std::string& address) {
    return std::ranges::count(members, address) == 0;
  });
  for (const std::string& address : members) {
    if (std::ranges::count(addresses_, address) == 0) addresses_.push_back(address);
  }
  const std::lock_guard lock(mu_);
  routes_ = next;
}

DaemonPtr ClusterMap::PrimaryAt(const std::string& address, absl::Time deadline) {
  const std::shared_ptr<const Routes> known = routes();
  for (const Routes::Shard& shard : known->shards) {
    if (shard.primary != nullptr && shard.primary->address() == address &&
        !shard.primary->is_dropped)
      return shard.primary;
  }
  const auto shun = shunned_.find(address);
  if (absl::Now() >= deadline || (shun != shunned_.end() && absl::Now() < shun->second.until))
    return nullptr;
  const absl::StatusOr<DaemonPtr> daemon = Connect(address);
  const auto info = daemon.ok() ? (*daemon)->AskForCluster(deadline) : daemon.status();
  // Check who answered: from this process's network, the address may lead to a different daemon.
  if (info.ok() && info->address() == address && info->name() == info_.name()) {
    shunned_.erase(address);
    (*daemon)->streams().AllowSockets();
    return *daemon;
  }
  const absl::Duration length =
      std::clamp(2 * shunned_[address].length, kFirstContact, kLongestShun);
  shunned_[address] = {absl::Now() + length, length};
  return nullptr;
}

int64_t ClusterMap::CountChanges(bool looks_again) {
  if (looks_again) {
    absl::SleepFor(kViewLag);
    Refresh(absl::Now() + 2 * kSignOfLife).IgnoreError();
  }
  return changes_;
}

std::string ClusterMap::DescribeProblem() {
  const absl::StatusOr<v1::ClusterInfo> info = home()->AskForCluster(absl::Now() + kViewLag);
  if (!info.ok()) return "";
  if (!info->problem().empty())
    return "the daemon at " + info->address() + " has no lease: " + info->problem();
  for (const v1::ShardInfo& shard : info->shards()) {
    if (shard.slot_count() > 0 && !HasPrimary(shard))
      return "shard " + shard.name() + " has no primary";
  }
  return "";
}

}  // namespace tensoryard::client
