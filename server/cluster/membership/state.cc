#include "server/cluster/membership/state.h"

#include <algorithm>

#include "absl/strings/str_join.h"
#include "base/text.h"
#include "tensor/status.h"

namespace tensoryard::cluster {
namespace {

using Places = google::protobuf::RepeatedField<uint32_t>;

HashSlotSet HashSlotsAt(const state::Slots& hash_slots, const Places& places,
                        const std::string& shard) {
  const auto place = std::ranges::find(hash_slots.shards(), shard) - hash_slots.shards().begin();
  HashSlotSet found;
  for (int hash_slot = 0; hash_slot < places.size(); ++hash_slot)
    found[hash_slot] = places[hash_slot] == place;
  return found;
}

uint32_t ShardIndex(state::Slots& hash_slots, const std::string& shard) {
  const auto place = std::ranges::find(hash_slots.shards(), shard) - hash_slots.shards().begin();
  if (place == hash_slots.shards_size()) hash_slots.add_shards(shard);
  return place;
}

bool HasMember(const State& state, const std::string& shard) {
  return std::ranges::any_of(state.members,
                             [&](const auto& member) { return member.second.shard() == shard; });
}

absl::Status Plan(State& state) {
  // The shards that own the most hash slots keep the remainder of an uneven division.
  std::vector<std::pair<std::string, HashSlotSet>> takers;
  for (const auto& [name, shard] : state.shards) {
    const HashSlotSet owned = state.HashSlotsOf(name);
    if (!shard.drained() && (owned.any() || HasMember(state, name)))
      takers.emplace_back(name, owned);
  }
  if (takers.empty()) {
    return absl::FailedPreconditionError(
        "no shard would be left to hold the slots; start one that is not drained");
  }
  std::ranges::stable_sort(takers, std::greater(),
                           [](const auto& one) { return one.second.count(); });

  state.hash_slots.mutable_planned()->Resize(kHashSlotCount, 0);
  std::vector<size_t> lacking;
  HashSlotSet kept;
  for (const auto& [name, owned] : takers) {
    size_t share =
        kHashSlotCount / takers.size() + (lacking.size() < kHashSlotCount % takers.size());
    for (int hash_slot = 0; hash_slot < kHashSlotCount && share > 0; ++hash_slot) {
      if (!owned[hash_slot]) continue;
      state.hash_slots.set_planned(hash_slot, ShardIndex(state.hash_slots, name));
      kept[hash_slot] = true;
      --share;
    }
    lacking.push_back(share);
  }
  for (int hash_slot = 0, taker = 0; hash_slot < kHashSlotCount; ++hash_slot) {
    if (kept[hash_slot]) continue;
    while (lacking[taker] == 0) ++taker;
    --lacking[taker];
    state.hash_slots.set_planned(hash_slot, ShardIndex(state.hash_slots, takers[taker].first));
  }
  return absl::OkStatus();
}

bool LeadsIn(const State& state, const std::string& shard, uint64_t term) {
  return state.PrimaryOf(shard) != nullptr && state.TermOf(shard) == term;
}

void EndMove(State& state, const std::string& with_leftovers) {
  state.shards[with_leftovers].set_has_leftovers(true);
  state.hash_slots.clear_move();
}

}  // namespace

const state::Member* State::MemberWith(uint64_t session) const {
  for (const auto& [id, member] : members) {
    if (member.session() == session) return &member;
  }
  return nullptr;
}

const state::Member* State::PrimaryOf(const std::string& shard) const {
  const auto found = shards.find(shard);
  return found == shards.end() ? nullptr : MemberWith(found->second.primary());
}

uint64_t State::TermOf(const std::string& shard) const {
  const auto found = shards.find(shard);
  return found == shards.end() ? 0 : found->second.term();
}

HashSlotSet State::HashSlotsOf(const std::string& shard) const {
  return HashSlotsAt(hash_slots, hash_slots.owners(), shard);
}

HashSlotSet State::PlannedFor(const std::string& shard) const {
  return HashSlotsAt(hash_slots, hash_slots.planned(), shard);
}

bool State::IsSettled() const {
  return !hash_slots.has_move() && std::ranges::none_of(shards, [this](const auto& shard) {
    return shard.second.has_leftovers() && HashSlotsOf(shard.first).any();
  });
}

const state::Hold* State::FindHold(uint64_t id) const {
  const auto found = std::ranges::find(generation.holds(), id, &state::Hold::id);
  return found == generation.holds().end() ? nullptr : &*found;
}

state::Hold* State::FindHold(uint64_t id) {
  return const_cast<state::Hold*>(std::as_const(*this).FindHold(id));
}

void State::EraseHolds(const std::function<bool(const state::Hold&)>& matches) {
  auto& holds = *generation.mutable_holds();
  holds.erase(std::remove_if(holds.begin(), holds.end(), matches), holds.end());
}

View::View(State state, int64_t revision, int64_t written_at)
    : State(std::move(state)), revision(revision), written_at(written_at) {
  for (const std::string& shard : hash_slots.shards()) {
    if (const HashSlotSet owned = HashSlotsOf(shard); owned.any())
      owners.push_back({shard, owned, PrimaryOf(shard)});
  }
}

state::Shard::Copy CopyOf(const state::Member& member) {
  state::Shard::Copy copy;
  copy.set_id(member.id());
  copy.set_run(member.run());
  copy.set_address(member.address());
  return copy;
}

absl::Status Assign(State& state) {
  if (state.is_assigned()) return absl::OkStatus();
  if (const absl::Status status = CheckNoObjection(state); !status.ok())
    return absl::UnavailableError(status.message());
  TY_RETURN_IF_ERROR(Plan(state));
  *state.hash_slots.mutable_owners() = state.hash_slots.planned();
  return absl::OkStatus();
}

absl::Status Rebalance(const v1::RebalanceRequest& request, State& state) {
  for (const bool drains : {false, true}) {
    for (const std::string& name : drains ? request.drain() : request.include()) {
      const auto shard = state.shards.find(name);
      if (shard == state.shards.end()) {
        const auto print_name = [](std::string* out, const auto& each) { *out += each.first; };
        return Error(absl::StatusCode::kNotFound, "there is no shard %s; there are %s", Quote(name),
                     absl::StrJoin(state.shards, ", ", print_name));
      }
      shard->second.set_drained(drains);
    }
  }
  TY_RETURN_IF_ERROR(Plan(state));
  // The first assignment waits until the hash slots are needed, so drop the plan.
  if (!state.is_assigned()) state.hash_slots.Clear();
  state.hash_slots.clear_last_failure();
  return absl::OkStatus();
}

absl::Status CheckNoObjection(const State& state) {
  if (state.objections.empty()) return absl::OkStatus();
  return Error(absl::StatusCode::kFailedPrecondition,
               "etcd has lost the cluster's latest keys, as after a restore from a snapshot; %s",
               AdviseToRestore(state));
}

std::string AdviseToRestore(const State& state) {
  const state::Objection& latest = *std::ranges::max_element(
      state.objections, {}, [](const state::Objection& each) { return each.seen().number(); });
  return absl::StrFormat("once all daemons run, restart the daemon at %s with --restore-etcd %d",
                         Printable(latest.address()), latest.seen().number());
}

state::Move NextMove(const State& state, const std::string& shard, int most) {
  const auto is_free = [&](const std::string& name) {
    return state.PrimaryOf(name) != nullptr && !state.shards.at(name).has_leftovers();
  };
  // A restore in place takes several holds in turn, and its container takes no rows in between.
  const auto is_restoring = [](const storage::Snapshot& snapshot) {
    return snapshot.is_undo() && !snapshot.is_lost();
  };
  state::Move move;
  if (state.hash_slots.has_move() || !state.generation.holds().empty() || !is_free(shard) ||
      std::ranges::any_of(state.generation.snapshots().snapshots(), is_restoring))
    return move;
  for (const std::string& from : state.hash_slots.shards()) {
    HashSlotSet hash_slots = state.PlannedFor(shard) & state.HashSlotsOf(from);
    if (from == shard || hash_slots.none() || !is_free(from)) continue;
    for (int hash_slot = 0; hash_slot < kHashSlotCount; ++hash_slot)
      hash_slots[hash_slot] = hash_slots[hash_slot] && most-- > 0;
    move.set_from(from);
    move.set_to(shard);
    move.set_from_term(state.TermOf(from));
    move.set_to_term(state.TermOf(shard));
    move.set_slots(HashSlotsToBytes(hash_slots));
    break;
  }
  return move;
}

void CompleteMove(State& state) {
  const state::Move move = state.hash_slots.move();
  const HashSlotSet hash_slots = HashSlotsFromBytes(move.slots()).value_or(HashSlotSet());
  for (int hash_slot = 0; hash_slot < kHashSlotCount; ++hash_slot) {
    if (hash_slots[hash_slot])
      state.hash_slots.set_owners(hash_slot, ShardIndex(state.hash_slots, move.to()));
  }
  state.hash_slots.clear_last_failure();
  EndMove(state, move.from());
}

void AbortMove(State& state, absl::string_view reason) {
  state.hash_slots.set_last_failure(Printable(Truncate(reason, 500)));
  EndMove(state, std::string(state.hash_slots.move().to()));
}

bool Tidy(State& state) {
  const auto sizes = [&] {
    return std::tuple(state.hash_slots.has_move(), state.generation.holds_size(),
                      state.shards.size());
  };
  const auto before = sizes();
  if (const state::Move& move = state.hash_slots.move();
      state.hash_slots.has_move() && !(LeadsIn(state, move.from(), move.from_term()) &&
                                       LeadsIn(state, move.to(), move.to_term()))) {
    AbortMove(state, "one of its shards lost its primary");
  }
  state.EraseHolds([&](const state::Hold& hold) {
    const auto stands = [&](const auto& shard) {
      return LeadsIn(state, shard.first, shard.second);
    };
    return hold.stage() != state::Hold::COMMITTED && (state.MemberWith(hold.session()) == nullptr ||
                                                      !std::ranges::all_of(hold.shards(), stands));
  });
  // A daemon that has joined the in-sync set again has the shard's history.
  bool has_rejoined = false;
  for (auto& [name, shard] : state.shards) {
    for (const state::Shard::Copy& copy : shard.in_sync()) {
      const auto diverged = std::ranges::find(shard.diverged(), copy.id());
      if (shard.is_contested() || diverged == shard.diverged().end()) continue;
      shard.mutable_diverged()->erase(diverged);
      has_rejoined = true;
    }
  }
  std::erase_if(state.shards, [&](const auto& shard) {
    const std::string& name = shard.first;
    return shard.second.drained() && !HasMember(state, name) && state.HashSlotsOf(name).none() &&
           state.PlannedFor(name).none();
  });
  return has_rejoined || sizes() != before;
}

}  // namespace tensoryard::cluster
