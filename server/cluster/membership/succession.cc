#include "server/cluster/membership/succession.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "base/text.h"
#include "server/cluster/membership/versions.h"
#include "tensor/status.h"

namespace tensoryard::cluster {
namespace {

using Term = state::Shard::Term;

constexpr int kMostTerms = 32;

std::string ToString(const state::Position& position) {
  return absl::StrCat("write ", position.last_write(), " of term ", position.term());
}

// Null if `shard` no longer records that term.
const Term* FindTerm(const state::Shard& shard, uint64_t number) {
  const auto found = std::ranges::find(shard.terms(), number, &Term::number);
  return found == shard.terms().end() ? nullptr : &*found;
}

state::Position FloorOf(const State& state, const std::string& name) {
  const state::Shard& shard = state.shards.at(name);
  const Term* term = FindTerm(shard, shard.term());
  if (term == nullptr) return {};
  const auto noted = state.floors.find(name);
  const bool is_later = noted != state.floors.end() && noted->second.term() == shard.term() &&
                        PlaceOf(noted->second) > PlaceOf(term->floor());
  return is_later ? noted->second : term->floor();
}

// Whether a copy at position `holder` has every acknowledged write of a copy at `other`.
bool Covers(const state::Shard& shard, Place holder, Place other) {
  // A term in which `other` saw no write adds nothing to it.
  for (const Term* term = nullptr; (term = FindTerm(shard, other.first)) != nullptr &&
                                   other.second <= term->start().last_write();) {
    other.first = term->start().term();
  }
  bool is_takeover = false;
  while (holder.first > other.first) {
    const Term* term = FindTerm(shard, holder.first);
    // The term is too old to be recorded, so rely on the in-sync set alone.
    if (term == nullptr) return true;
    holder = {term->start().term(), std::min(holder.second, term->start().last_write())};
    is_takeover = term->is_takeover();
  }
  return holder.first == other.first && (is_takeover || holder.second >= other.second);
}

bool IsGivenUp(const state::Shard& shard, uint64_t id, const state::Position& position) {
  const auto given_up = shard.given_up().find(id);
  return given_up != shard.given_up().end() && position.term() <= given_up->second;
}

// Whether both have folders without a position (see state::Member::contents), and different data.
bool Differ(const state::Member& a, const state::Member& b) {
  return a.contents() != 0 && b.contents() != 0 && a.contents() != b.contents();
}

bool HasDiverged(const state::Shard& shard, uint64_t id) {
  return std::ranges::count(shard.diverged(), id) > 0;
}

std::vector<const state::Member*> MembersOf(const State& state, const std::string& shard) {
  std::vector<const state::Member*> members;
  for (const auto& [id, member] : state.members) {
    if (member.shard() == shard) members.push_back(&member);
  }
  return members;
}

// The first member with the highest position. Null if none has a whole copy.
const state::Member* MostComplete(const std::vector<const state::Member*>& members) {
  const state::Member* best = nullptr;
  for (const state::Member* member : members) {
    if (member->is_partial() || !member->has_position()) continue;
    if (best == nullptr || PlaceOf(member->position()) > PlaceOf(best->position())) best = member;
  }
  return best;
}

// The members that may take over without comparing positions, because they are in sync and have not
// restarted. If any of them are healthy, returns only the healthy ones.
std::vector<const state::Member*> RunningSuccessors(const State& state, const std::string& shard) {
  std::vector<const state::Member*> members = MembersOf(state, shard);
  std::erase_if(members, [&](const state::Member* member) {
    return member->is_partial() || !IsInSync(state, *member);
  });
  const std::vector<const state::Member*> healthy = HealthyStandbys(state, shard);
  return healthy.empty() ? members : healthy;
}

std::string AdviseToPromote(const State& state, const std::string& shard) {
  const state::Member* best = MostComplete(MembersOf(state, shard));
  if (best == nullptr)
    return "start a daemon on the best folder that is left, and `cluster promote` it";
  return absl::StrFormat("`cluster promote %s` goes on with what that daemon holds: %s",
                         Printable(best->address()), DescribeContents(state, *best));
}

// Fails if the shard has two histories (see NoteDivergence), between which an operator must choose.
absl::Status CheckUncontested(const State& state, const std::string& name) {
  const state::Shard& shard = state.shards.at(name);
  if (!shard.is_contested() || shard.is_promoted()) return absl::OkStatus();
  for (const uint64_t id : shard.diverged()) {
    const auto member = state.members.find(id);
    if (member != state.members.end() && member->second.has_position() &&
        member->second.resource_count() == 0) {
      continue;
    }
    return Error(
        absl::StatusCode::kUnavailable,
        "%s led the shard while etcd had an outdated state, so two histories may each have writes "
        "that the other lacks. `cluster promote` the daemon whose copy is to stay",
        member == state.members.end() ? "a daemon that is down"
                                      : "the daemon at " + Printable(member->second.address()));
  }
  return absl::OkStatus();
}

// Fails unless `best` is known to have every write that the shard's running daemons hold.
absl::Status CheckNoneHoldsMore(const State& state, const state::Member& best) {
  const state::Shard& shard = state.shards.at(best.shard());
  if (shard.is_promoted()) return absl::OkStatus();
  const Place place = PlaceOf(best.position());
  for (const state::Member* other : MembersOf(state, best.shard())) {
    if (other->is_partial() || HasDiverged(shard, other->id())) continue;
    if (!other->has_position())
      return absl::UnavailableError("its daemons are comparing what they hold");
    const bool is_listed =
        std::ranges::count(shard.in_sync(), other->id(), &state::Shard::Copy::id) > 0;
    if (is_listed && Differ(best, *other)) {
      return Error(absl::StatusCode::kUnavailable,
                   "the data folders of the daemons at %s and %s differ, and are from a release "
                   "that noted no positions. `cluster promote` the one that was written last",
                   Printable(best.address()), Printable(other->address()));
    }
    if (PlaceOf(other->position()) > place && other->resource_count() > 0 &&
        !IsGivenUp(shard, other->id(), other->position()) &&
        !Covers(shard, {shard.term(), place.second}, PlaceOf(other->position()))) {
      return Error(absl::StatusCode::kUnavailable,
                   "the data folder of the daemon at %s is an older copy, since the daemon at %s "
                   "holds more. Start the first on its latest folder. If that is gone for good, %s",
                   Printable(best.address()), Printable(other->address()),
                   AdviseToPromote(state, best.shard()));
    }
  }
  return absl::OkStatus();
}

// Chooses the next primary when every in-sync daemon has restarted or is down. A restarted daemon's
// folder may be an older copy, so the whole in-sync set must be running to compare positions.
absl::StatusOr<const state::Member*> RestartedSuccessor(const State& state,
                                                        const std::string& shard) {
  TY_RETURN_IF_ERROR(CheckNoObjection(state));
  TY_RETURN_IF_ERROR(CheckUncontested(state, shard));
  std::vector<const state::Member*> listed;
  for (const state::Shard::Copy& copy : state.shards.at(shard).in_sync()) {
    const auto member = state.members.find(copy.id());
    if (member == state.members.end()) {
      return Error(absl::StatusCode::kUnavailable,
                   "the daemon at %s is down, and may have writes that the others lack. Start it "
                   "on the data folder that it had. If that is gone for good, %s",
                   Printable(copy.address()), AdviseToPromote(state, shard));
    }
    if (!member->second.is_partial() && !member->second.has_position())
      return absl::UnavailableError("its daemons are comparing what they hold");
    listed.push_back(&member->second);
  }
  const state::Member* best = MostComplete(listed);
  const state::Position floor = FloorOf(state, shard);
  if (best != nullptr && PlaceOf(best->position()) >= PlaceOf(floor)) {
    TY_RETURN_IF_ERROR(CheckNoneHoldsMore(state, *best));
    return best;
  }
  return Error(absl::StatusCode::kUnavailable,
               "the data folder of the daemon at %s is an older copy, since the shard had reached "
               "%s. Start that daemon on its latest folder. If that is gone for good, %s",
               Printable((best != nullptr ? best : listed.front())->address()), ToString(floor),
               AdviseToPromote(state, shard));
}

// The writes that promoting a daemon would lose.
struct Loss {
  // The code for --accept-loss: a hash of `lines`, so it changes whenever the loss does.
  std::string Code() const {
    uint64_t hash = 0;
    for (const char c : absl::StrJoin(lines, "")) hash = MixBits(hash ^ static_cast<uint8_t>(c));
    return absl::StrCat(absl::Hex(hash >> 40, absl::kZeroPad6));
  }

  std::vector<std::string> lines;
  std::map<uint64_t, uint64_t> given_up;  // As in state::Shard.
};

Loss LossOfPromoting(const State& state, const state::Member& chosen) {
  const state::Shard& shard = state.shards.at(chosen.shard());
  const state::Member* primary = state.PrimaryOf(chosen.shard());
  Loss loss;
  for (const state::Member* other : MembersOf(state, chosen.shard())) {
    if (other == &chosen || other->is_partial()) continue;
    if (!other->has_position()) {  // The primary, or a standby that follows it.
      if (primary == &chosen) continue;
      loss.given_up[other->id()] = shard.term();
      if (other != primary) continue;
      loss.lines.push_back(absl::StrFormat(
          "the primary at %s would drop every write that it has taken since the two parted",
          Printable(other->address())));
    } else if (primary == &chosen || Differ(chosen, *other) ||
               HasDiverged(shard, chosen.id()) != HasDiverged(shard, other->id()) ||
               !Covers(shard, PlaceOf(chosen.position()), PlaceOf(other->position()))) {
      if (other->resource_count() == 0) continue;
      loss.given_up[other->id()] = other->position().term();
      loss.lines.push_back(absl::StrFormat("the daemon at %s would drop its %s",
                                           Printable(other->address()),
                                           DescribeContents(state, *other)));
    }
  }
  const state::Position floor = FloorOf(state, chosen.shard());
  if (primary == nullptr && chosen.position().last_write() == 0 && floor.last_write() > 0)
    loss.lines.push_back("the shard would start empty, though it had reached " + ToString(floor));
  return loss;
}

absl::Status CheckMayPromote(const State& state, const state::Member& chosen) {
  TY_RETURN_IF_ERROR(CheckNoObjection(state));
  const state::Member* primary = state.PrimaryOf(chosen.shard());
  if (primary == &chosen) return absl::OkStatus();
  if (chosen.is_partial()) {
    return Error(absl::StatusCode::kFailedPrecondition,
                 "the daemon at %s was still copying shard %s, and has none of its data; to go on "
                 "with an empty shard, restart it with an empty --data-dir and promote it then",
                 Printable(chosen.address()), chosen.shard());
  }
  for (const state::Member* member : MembersOf(state, chosen.shard())) {
    if (member->is_partial()) continue;
    if (member != &chosen && IsInSync(state, *member) && !chosen.holds_more()) {
      return Error(absl::StatusCode::kFailedPrecondition,
                   "shard %s has every write at %s, which is running; stop a primary to have a "
                   "standby that is in sync take over",
                   chosen.shard(), Printable(member->address()));
    }
    if (primary == nullptr && !member->has_position()) {
      return Error(absl::StatusCode::kUnavailable, "the daemon at %s has yet to say what it holds",
                   Printable(member->address()));
    }
  }
  return absl::OkStatus();
}

}  // namespace

bool IsInSync(const State& state, const state::Member& member) {
  const auto shard = state.shards.find(member.shard());
  return shard != state.shards.end() &&
         std::ranges::count(shard->second.in_sync(), member.run(), &state::Shard::Copy::run) > 0;
}

bool MayLead(const State& state, const state::Member& member) {
  if (!state.shards.contains(member.shard()) || state.PrimaryOf(member.shard()) != nullptr)
    return false;
  const auto running = RunningSuccessors(state, member.shard());
  if (!running.empty()) return std::ranges::count(running, member.id(), &state::Member::id) > 0;
  const absl::StatusOr<const state::Member*> best = RestartedSuccessor(state, member.shard());
  return best.ok() && (*best)->id() == member.id();
}

void BeginTerm(State& state, const state::Member& member) {
  state::Shard& shard = state.shards[member.shard()];
  Term term;
  term.set_number(std::max(shard.term(), member.position().term()) + 1);
  term.set_is_takeover(IsInSync(state, member) && !shard.is_promoted());
  if (!term.is_takeover()) term.set_contents(member.contents());
  *term.mutable_floor() = *term.mutable_start() = member.position();
  // A term that ended before it stored anything leaves no trace in a folder.
  if (const Term* last = FindTerm(shard, shard.term());
      last != nullptr && PlaceOf(last->floor()) == PlaceOf(member.position()) &&
      last->start().last_write() == member.position().last_write()) {
    term.mutable_start()->set_term(shard.term());
  }
  *shard.add_terms() = term;
  // Keep old terms while any daemon `holds_more`. Without the term in which its history parted from
  // the primary's, MayDrop would let it drop those writes.
  if (shard.terms_size() > kMostTerms &&
      std::ranges::none_of(MembersOf(state, member.shard()), &state::Member::holds_more)) {
    shard.mutable_terms()->DeleteSubrange(0, shard.terms_size() - kMostTerms);
  }
  // The other daemons may differ from `member` in unacknowledged writes, so they must catch up
  // again.
  shard.clear_in_sync();
  *shard.add_in_sync() = CopyOf(member);
  shard.set_term(term.number());
  shard.set_primary(member.session());
  shard.set_is_promoted(false);
  shard.set_is_contested(false);
}

std::string ExplainVacancy(const State& state, const std::string& shard) {
  if (!RunningSuccessors(state, shard).empty()) return "a standby is about to take over";
  const absl::StatusOr<const state::Member*> best = RestartedSuccessor(state, shard);
  if (!best.ok()) return std::string(best.status().message());
  return absl::StrFormat("the daemon at %s is about to take over", Printable((*best)->address()));
}

void RaiseFloor(State& state, const std::string& shard, const state::Position& position) {
  for (Term& term : *state.shards[shard].mutable_terms()) {
    if (term.number() == position.term() && PlaceOf(position) > PlaceOf(term.floor()))
      *term.mutable_floor() = position;
  }
}

bool MayDrop(const state::Shard& shard, uint64_t id, const state::Position& position,
             uint64_t contents) {
  if (IsGivenUp(shard, id, position)) return true;
  // Of two folders of unknown age that differ, either may be the later one.
  const auto differs = [&](const Term& term) {
    return term.contents() != 0 && term.contents() != contents;
  };
  if (position.term() == 0 && contents != 0 && std::ranges::any_of(shard.terms(), differs))
    return false;
  return !HasDiverged(shard, id) && Covers(shard, {shard.term(), UINT64_MAX}, PlaceOf(position));
}

void NoteDivergence(const View& outdated, State& restored) {
  const auto has_written_since = [&](const state::Shard::Copy& copy) {
    return std::ranges::any_of(outdated.identity.history(), [&](const state::Version& version) {
      return version.run() == copy.run() && !Includes(restored.identity, 0, version);
    });
  };
  for (auto& [name, shard] : restored.shards) {
    const auto other = outdated.shards.find(name);
    if (other == outdated.shards.end()) continue;
    const auto& others = other->second.in_sync();
    const auto is_among_others = [&](const state::Shard::Copy& copy) {
      return std::ranges::count(others, copy.id(), &state::Shard::Copy::id) > 0;
    };
    if (std::ranges::none_of(others, has_written_since) ||
        std::ranges::all_of(shard.in_sync(), is_among_others)) {
      continue;
    }
    for (const state::Shard::Copy& copy : others) {
      if (!HasDiverged(shard, copy.id())) shard.add_diverged(copy.id());
    }
    for (state::Shard::Copy& copy : *shard.mutable_in_sync()) copy.clear_run();
    shard.clear_primary();
    shard.clear_given_up();
    shard.set_is_contested(true);
  }
}

std::vector<const state::Member*> HealthyStandbys(const State& state, const std::string& shard) {
  std::vector<const state::Member*> members = MembersOf(state, shard);
  std::erase_if(members, [&](const state::Member* member) {
    return member == state.PrimaryOf(shard) || !IsInSync(state, *member) || member->is_partial() ||
           !member->problem().empty();
  });
  return members;
}

absl::Status HandOver(State& state, const std::string& shard) {
  const std::vector<const state::Member*> standbys = HealthyStandbys(state, shard);
  if (standbys.empty()) return absl::AbortedError("no standby is fit to take over");
  auto& in_sync = *state.shards[shard].mutable_in_sync();
  in_sync.Clear();
  for (const state::Member* standby : standbys) *in_sync.Add() = CopyOf(*standby);
  return absl::OkStatus();
}

absl::Status Promote(const v1::PromoteRequest& request, State& state) {
  const auto found = std::ranges::find_if(state.members, [&](const auto& member) {
    return member.second.address() == request.address();
  });
  if (found == state.members.end() || !state.shards.contains(found->second.shard())) {
    return Error(absl::StatusCode::kNotFound, "no daemon of the cluster runs at %s",
                 Quote(request.address()));
  }
  const state::Member& chosen = found->second;
  TY_RETURN_IF_ERROR(CheckMayPromote(state, chosen));
  const bool is_primary = state.PrimaryOf(chosen.shard()) == &chosen;
  const Loss loss = LossOfPromoting(state, chosen);
  if (!loss.lines.empty() && request.accept_loss() != loss.Code()) {
    return Error(absl::StatusCode::kFailedPrecondition,
                 "this would lose acknowledged writes of shard %s, so nothing has changed. The "
                 "daemon at %s %s, and %s. To go ahead, add --accept-loss %s",
                 chosen.shard(), Printable(chosen.address()),
                 is_primary ? "is the primary" : "holds " + DescribeContents(state, chosen),
                 absl::StrJoin(loss.lines, ", and "), loss.Code());
  }
  state::Shard& shard = state.shards[chosen.shard()];
  for (const auto& [id, term] : loss.given_up) (*shard.mutable_given_up())[id] = term;
  if (is_primary) return absl::OkStatus();
  if (HasDiverged(shard, chosen.id())) {
    // The chosen daemon's history becomes the shard's, so the former in-sync set has now diverged.
    const auto with_it = std::exchange(*shard.mutable_diverged(), {});
    for (const state::Shard::Copy& copy : shard.in_sync()) {
      if (std::ranges::count(with_it, copy.id()) == 0) shard.add_diverged(copy.id());
    }
  }
  shard.clear_in_sync();
  *shard.add_in_sync() = CopyOf(chosen);
  shard.set_is_promoted(true);
  // The chosen daemon's copy may be from before a move.
  shard.set_has_leftovers(state.is_assigned());
  return absl::OkStatus();
}

std::string DescribeContents(const State& state, const state::Member& member) {
  const state::Position& position = member.position();
  if (position.last_write() == 0 && member.resource_count() == 0) return "nothing";
  std::string text = absl::StrCat(
      member.resource_count(), member.resource_count() == 1 ? " resource" : " resources",
      position.term() == 0 ? " of unknown age" : " up to " + ToString(position));
  const state::Position floor = FloorOf(state, member.shard());
  if (!member.holds_more() && position.last_write() < floor.last_write())
    absl::StrAppend(&text, ", without the writes from there to ", floor.last_write(), " at least");
  return text;
}

}  // namespace tensoryard::cluster
