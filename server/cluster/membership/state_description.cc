// Implements Describe of state.h: the cluster's state as DescribeCluster shows it.
#include <algorithm>

#include "absl/strings/str_cat.h"
#include "server/cluster/membership/state.h"
#include "server/cluster/membership/succession.h"

namespace tensoryard::cluster {
namespace {

std::string ActivityOf(const View& view, const HashSlotSet& misplaced) {
  const std::string& failure = view.hash_slots.last_failure();
  const std::string after = failure.empty() ? "" : " (the last attempt failed: " + failure + ")";
  if (const state::Move& move = view.hash_slots.move(); view.hash_slots.has_move()) {
    return absl::StrCat("moving ", HashSlotsFromBytes(move.slots()).value_or(HashSlotSet()).count(),
                        " slots from shard ", move.from(), " to ", move.to(), after);
  }
  for (const auto& [name, shard] : view.shards) {
    const bool is_awaited = ((view.HashSlotsOf(name) | view.PlannedFor(name)) & misplaced).any();
    if (view.PrimaryOf(name) == nullptr) {
      if (is_awaited) return absl::StrCat("waiting for shard ", name, " to have a primary");
    } else if (shard.has_leftovers()) {
      return absl::StrCat("shard ", name, " is removing what it no longer owns", after);
    }
  }
  if (misplaced.none()) return "";
  return view.generation.holds().empty() ? "starting the next move" + after
                                         : "waiting for an import, a restore or a backup to end";
}

void AddDaemons(const View& view, const std::string& name, v1::ShardInfo& info) {
  const state::Shard& shard = view.shards.at(name);
  const auto add = [&](const std::string& address, v1::DaemonInfo::Role role) -> v1::DaemonInfo& {
    v1::DaemonInfo& daemon = *info.add_daemons();
    daemon.set_address(address);
    daemon.set_role(role);
    return daemon;
  };
  const state::Member* primary = view.PrimaryOf(name);
  for (const auto& [id, member] : view.members) {
    if (member.shard() != name) continue;
    v1::DaemonInfo& daemon =
        add(member.address(), &member == primary       ? v1::DaemonInfo::PRIMARY
                              : IsInSync(view, member) ? v1::DaemonInfo::IN_SYNC
                                                       : v1::DaemonInfo::CATCHING_UP);
    daemon.set_problem(member.problem());
    if (primary == nullptr && member.is_partial()) daemon.set_holds("an unfinished copy");
    if (member.has_position() && (primary == nullptr || member.holds_more()))
      daemon.set_holds(DescribeContents(view, member));
  }
  for (const state::Shard::Copy& copy : shard.in_sync()) {
    if (!view.members.contains(copy.id())) add(copy.address(), v1::DaemonInfo::DOWN);
  }
  std::sort(info.mutable_daemons()->pointer_begin(), info.mutable_daemons()->pointer_end(),
            [](const v1::DaemonInfo* a, const v1::DaemonInfo* b) {
              return std::pair(a->role(), a->address()) < std::pair(b->role(), b->address());
            });
}

}  // namespace

v1::ClusterInfo Describe(const View& view, const absl::Status& refusal) {
  v1::ClusterInfo info;
  info.set_etcd_problem(std::string((refusal.ok() ? CheckNoObjection(view) : refusal).message()));
  info.set_revision(view.revision);
  info.mutable_slot_shards()->Resize(view.hash_slots.owners_size(), 0);
  HashSlotSet misplaced;
  for (const auto& [name, shard] : view.shards) {
    const HashSlotSet owned = view.HashSlotsOf(name);
    const HashSlotSet planned = view.PlannedFor(name);
    for (int hash_slot = 0; hash_slot < kHashSlotCount; ++hash_slot) {
      if (owned[hash_slot]) info.set_slot_shards(hash_slot, info.shards_size());
    }
    misplaced |= owned & ~planned;
    v1::ShardInfo& proto = *info.add_shards();
    proto.set_name(name);
    proto.set_term(shard.term());
    proto.set_slot_count(owned.count());
    proto.set_planned_slot_count(planned.count());
    proto.set_drained(shard.drained());
    if (view.PrimaryOf(name) == nullptr) {
      proto.set_problem(refusal.ok() ? ExplainVacancy(view, name)
                                     : "no daemon can take over while etcd refuses writes");
    }
    AddDaemons(view, name, proto);
  }
  info.set_slots_to_move(misplaced.count());
  info.set_activity(ActivityOf(view, misplaced));
  return info;
}

}  // namespace tensoryard::cluster
