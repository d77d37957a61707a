#include "resources/staging/staging_map.h"

#include <algorithm>
#include <utility>

#include "absl/time/clock.h"
#include "resources/names.h"

namespace tensoryard {

absl::StatusOr<std::shared_ptr<StagingMap>> StagingMap::Create(const Handle& handle,
                                                               StagingSpec spec,
                                                               const Allocator& allocator) {
  TY_RETURN_IF_ERROR(spec.Complete());
  int64_t spec_bytes = 0;
  for (const std::string& name : spec.names) spec_bytes += sizeof(std::string) + name.size();
  TY_ASSIGN_OR_RETURN(Reservation memory, allocator.Reserve(spec_bytes));
  return std::shared_ptr<StagingMap>(
      new StagingMap(handle, std::move(spec), std::move(memory), allocator.budget));
}

StagingMap::StagingMap(const Handle& handle, StagingSpec spec, Reservation spec_memory,
                       MemoryBudget* budget)
    : Resource(handle),
      spec_(std::move(spec)),
      spec_memory_(std::move(spec_memory)),
      overhead_(budget),
      // Lease ids start at the clock, above every id that this map can have given out before, even
      // in writes that a power cut or a restore has undone.
      lowest_lease_(absl::GetCurrentTimeNanos()) {}

StagingTotals StagingMap::totals() const {
  const ReaderLock lock(mu_);
  return store_.totals();
}

Write StagingMap::MakePlanned(int64_t cost_bytes, Planner planner) {
  return MakeWrite(cost_bytes, [this, planner = std::move(planner)](WritePlan& plan) {
    waiters_.Remove(plan.ticket());
    return planner(TupleView(*this, store_, plan), plan);
  });
}

Write StagingMap::MakeWaiting(int64_t cost_bytes, Planner planner,
                              std::function<std::string(const TupleView&)> awaited) {
  Write write = MakePlanned(cost_bytes, std::move(planner));
  LetWait(
      write,
      [this, awaited = std::move(awaited)](WritePlan& plan) {
        return awaited(TupleView(*this, store_, plan));
      },
      [this](const WritePlan& plan) { waiters_.Remove(plan.ticket()); });
  return write;
}

absl::Status StagingMap::Wait(const Need& need, WritePlan& plan, Instant until) {
  if (plan.is_transaction() && !plan.pending(*this).empty()) return plan.ParkUntilChange(until);
  waiters_.Add(plan.ticket(), need);
  return plan.Park(until);
}

std::optional<Ticket> StagingMap::NextToWake(WritePlan& plan) {
  return waiters_.size() == 0 ? std::nullopt : waiters_.Next(TupleView(*this, store_, plan));
}

absl::Status StagingMap::AddAsItIs(EffectPtr effect, WritePlan& plan) {
  if (StagingEffect::HasEdits(effect->type) && effect->edits.empty()) return absl::OkStatus();
  int64_t growth = 0;
  for (const auto& [before, after] : effect->edits) {
    growth +=
        (after != nullptr ? after->overhead() : 0) - (before != nullptr ? before->overhead() : 0);
  }
  // Consumers must be able to drain the map when the disk or the memory is full. So every effect
  // that does not grow the map, a lease included, counts as a removal.
  effect->only_removes = growth <= 0;
  if (growth > 0) {
    TY_ASSIGN_OR_RETURN(effect->room, Named(plan.allocator().Reserve(growth)));
  }
  plan.IfKept([this, planned = effect.get()] { waiters_.Notice(*planned); });
  plan.Add(shared_from_this(), std::move(effect));
  return absl::OkStatus();
}

void StagingMap::Apply(Effect& any) {
  auto& effect = static_cast<StagingEffect&>(any);
  store_.Apply(effect);
  overhead_.Resize(store_.overhead());
  if (effect.type == StagingEffect::Type::kClear) lease_ends_ = expiries_ = {};
  const Instant now = Now();
  for (const Edit& edit : effect.edits) Time(edit, now);
}

Write StagingMap::Discard(std::vector<int64_t> keys) {
  std::sort(keys.begin(), keys.end());
  keys.erase(std::unique(keys.begin(), keys.end()), keys.end());
  const int64_t cost = std::ssize(keys) * kEditCostBytes;
  return MakePlanned(cost, [this, keys = std::move(keys)](const TupleView& view, WritePlan& plan) {
    auto effect = std::make_unique<StagingEffect>();
    for (const int64_t key : keys) {
      if (TuplePtr tuple = view.Find({key, false})) effect->edits.push_back({std::move(tuple)});
      if (TuplePtr tuple = view.Find({key, true}); tuple && tuple->state == TupleState::kFailed) {
        effect->edits.push_back({std::move(tuple)});
      }
    }
    return Add(std::move(effect), plan);
  });
}

Write StagingMap::Clear() {
  return MakePlanned(totals().overhead, [this](const TupleView&, WritePlan& plan) {
    return Add(std::make_unique<StagingEffect>(StagingEffect::Type::kClear), plan);
  });
}

Write StagingMap::Close() {
  return MakePlanned(0, [this](const TupleView& view, WritePlan& plan) {
    if (view.totals().closed) return absl::OkStatus();
    return Add(std::make_unique<StagingEffect>(StagingEffect::Type::kClose), plan);
  });
}

ResourceInfo StagingMap::Describe() const {
  const StagingTotals now = totals();
  ResourceInfo info = {.spec = spec_.ToAttrs(),
                       .size = now.count(TupleState::kReady),
                       .bytes = now.bytes + now.failed_bytes + now.overhead,
                       .state = {{"tuple_bytes", now.bytes},
                                 {"failed_bytes", now.failed_bytes},
                                 {"expired", now.expired},
                                 {"waiting", waiters_.size()},
                                 {"closed", now.closed}}};
  for (const TupleState state :
       {TupleState::kIncomplete, TupleState::kReady, TupleState::kLeased, TupleState::kFailed}) {
    info.state.emplace(TupleStateName(state), now.count(state));
  }
  if (spec_.group_size != 0) info.state["in_short_groups"] = now.in_short_groups;
  if (now.min_version != kNoTag)
    info.state.insert({{"min_version", now.min_version}, {"stale", now.stale}});
  return info;
}

absl::Status StagingMap::CheckReplacement(const Resource& draft) const {
  return Named(
      CheckSameSpec(spec_.ToAttrs(), static_cast<const StagingMap&>(draft).spec_.ToAttrs()));
}

}  // namespace tensoryard
