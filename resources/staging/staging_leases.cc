// A staging map's leases, and the expiry of tuples that never complete.
#include <algorithm>
#include <utility>

#include "base/log.h"
#include "resources/staging/staging_map.h"

namespace tensoryard {
namespace {

// The most leases, and the most incomplete tuples, that one effect ends. The rest follow in further
// effects, so that other writes can come between.
constexpr size_t kMaxExpiries = 1024;

}  // namespace

std::vector<TuplePtr> StagingMap::Leased(absl::Span<const int64_t> leases) const {
  const ReaderLock lock(mu_);
  std::vector<TuplePtr> tuples;
  for (const int64_t lease : leases) {
    if (TuplePtr tuple = store_.FindLease(lease)) tuples.push_back(std::move(tuple));
  }
  return tuples;
}

absl::StatusOr<std::vector<TuplePtr>> StagingMap::Held(const std::vector<int64_t>& leases,
                                                       bool strict, const TupleView& view,
                                                       WritePlan& plan) const {
  const Instant now = Now();
  std::vector<TuplePtr> tuples;
  for (const int64_t lease : leases) {
    TuplePtr tuple = view.FindLease(lease);
    if (!plan.is_transaction() && tuple != store_.FindLease(lease)) return plan.Postpone();
    // A transaction may complete the tuple that it has leased to fill, and then acknowledge it.
    const TuplePtr stored = tuple == nullptr ? store_.FindLease(lease) : nullptr;
    if (stored != nullptr && stored->state == TupleState::kIncomplete &&
        now < lease_ends_.Of(lease))
      continue;
    if (tuple != nullptr && (!strict || now < lease_ends_.Of(lease))) {
      tuples.push_back(std::move(tuple));
    } else if (strict && (tuple != nullptr || !store_.WasAcknowledged(lease))) {
      return Fail(absl::StatusCode::kAborted,
                  "lease %d is not held: it ran out or was released, and its tuple has gone back, "
                  "or the map was cleared or restored",
                  lease);
    } else if (strict && plan.is_transaction()) {
      return Fail(absl::StatusCode::kAborted, "lease %d has been acknowledged already", lease);
    }
  }
  std::ranges::sort(tuples, {}, &Tuple::lease);
  tuples.erase(std::unique(tuples.begin(), tuples.end()), tuples.end());
  return tuples;
}

Write StagingMap::Acknowledge(std::vector<int64_t> leases) {
  const int64_t cost = std::ssize(leases) * kEditCostBytes;
  return MakePlanned(
      cost, [this, leases = std::move(leases)](const TupleView& view, WritePlan& plan) {
        TY_ASSIGN_OR_RETURN(const auto tuples, Held(leases, /*strict=*/true, view, plan));
        auto effect = std::make_unique<StagingEffect>();
        for (const TuplePtr& tuple : tuples) {
          if (tuple->state == TupleState::kLeased) {
            effect->edits.push_back({tuple});
            continue;
          }
          // It is a failed attempt if the tuple has gained nothing, but a transaction may yet fill
          // it.
          effect->type = StagingEffect::Type::kFills;
          effect->edits.push_back(GiveBack(tuple, view, /*counts_attempt=*/!plan.is_transaction()));
        }
        return AddEndOfLeases(std::move(effect), plan);
      });
}

Write StagingMap::Renew(std::vector<int64_t> leases) {
  const int64_t cost = std::ssize(leases) * kEditCostBytes;
  return MakePlanned(
      cost, [this, leases = std::move(leases)](const TupleView& view, WritePlan& plan) {
        TY_ASSIGN_OR_RETURN(const auto tuples, Held(leases, /*strict=*/true, view, plan));
        plan.IfKept([this, tuples] {
          for (const TuplePtr& tuple : tuples) {
            // A lease that a pending effect grants gets its deadline when that effect is applied.
            if (store_.FindLease(tuple->lease) != nullptr) Time({.after = tuple}, Now());
          }
        });
        return absl::OkStatus();
      });
}

Write StagingMap::Release(std::vector<int64_t> leases, bool counts_attempt) {
  const int64_t cost = std::ssize(leases) * kEditCostBytes;
  return MakePlanned(cost, [this, counts_attempt, leases = std::move(leases)](const TupleView& view,
                                                                              WritePlan& plan) {
    TY_ASSIGN_OR_RETURN(const auto tuples, Held(leases, /*strict=*/false, view, plan));
    auto effect = std::make_unique<StagingEffect>();
    for (const TuplePtr& tuple : tuples)
      effect->edits.push_back(GiveBack(tuple, view, counts_attempt));
    return AddEndOfLeases(std::move(effect), plan);
  });
}

std::optional<Write> StagingMap::VoidLeases() {
  const int64_t cost = totals().count(TupleState::kLeased) * kEditCostBytes;
  return MakePlanned(cost, [this](const TupleView& view, WritePlan& plan) {
    if (!plan.pending(*this).empty()) return plan.Postpone();
    auto effect = std::make_unique<StagingEffect>();
    for (const auto& [lease, leased] : store_.by_lease())
      effect->edits.push_back(GiveBack(leased, view, /*counts_attempt=*/false));
    return Add(std::move(effect), plan);
  });
}

Edit StagingMap::GiveBack(const TuplePtr& leased, const TupleView& view,
                          bool counts_attempt) const {
  auto tuple = std::make_shared<Tuple>(*leased);
  if (!counts_attempt) tuple->attempts = std::max<int64_t>(tuple->attempts - 1, 0);
  const bool is_spent = spec_.max_attempts != 0 && tuple->attempts >= spec_.max_attempts;
  if (leased->state == TupleState::kLeased) {
    tuple->state = is_spent ? TupleState::kFailed : TupleState::kReady;
  } else if (is_spent && view.Find({leased->key, /*is_complete=*/true}) == nullptr) {
    tuple->state = TupleState::kFailed;
    tuple->failed_incomplete = true;
  }
  tuple->lease = 0;
  tuple->lease_duration = {};
  return {leased, std::move(tuple)};
}

absl::Status StagingMap::AddEndOfLeases(EffectPtr effect, WritePlan& plan) {
  const auto fails = [](const Edit& edit) {
    return edit.after != nullptr && edit.after->state == TupleState::kFailed;
  };
  // Only a map's first failure is logged until all are dealt with, so that the log cannot flood.
  const auto first = std::ranges::find_if(effect->edits, fails);
  if (first != effect->edits.end() && store_.totals().count(TupleState::kFailed) == 0) {
    plan.IfKept([this, key = first->after->key] {
      LogWarning("%s has set key %d aside after %d attempts; `tensoryard failed` lists such tuples",
                 handle().ToString(), key, spec_.max_attempts);
    });
  }
  return Add(std::move(effect), plan);
}

void StagingMap::Time(const Edit& edit, Instant now) {
  if (!is_in_service_) return;
  const auto is = [](const TuplePtr& tuple, TupleState state) {
    return tuple != nullptr && tuple->state == state;
  };
  const auto& [before, after] = edit;
  if (before != nullptr && before->lease != 0) lease_ends_.Erase(before->lease);
  if (after != nullptr && after->lease != 0)
    lease_ends_.Set(after->lease, now + after->lease_duration);
  if (spec_.expire_after == Micros(0)) return;
  const bool was_incomplete = is(before, TupleState::kIncomplete);
  const bool is_incomplete = is(after, TupleState::kIncomplete);
  if (was_incomplete && !is_incomplete) expiries_.Erase(before->key);
  if (is_incomplete && !was_incomplete) expiries_.Set(after->key, now + spec_.expire_after);
}

Instant StagingMap::UpkeepDue() const { return std::min(lease_ends_.First(), expiries_.First()); }

void StagingMap::EndUpkeep() {
  is_in_service_ = false;
  lease_ends_ = expiries_ = {};
}

absl::Status StagingMap::PlanUpkeep(WritePlan& plan) {
  const Instant now = Now();
  if (!std::exchange(is_in_service_, true)) {
    for (const TupleState state : {TupleState::kLeased, TupleState::kIncomplete}) {
      for (const auto& [key, tuple] : store_.with_state(state)) Time({.after = tuple}, now);
    }
  }
  const TupleView view(*this, store_, plan);
  auto effect = std::make_unique<StagingEffect>(StagingEffect::Type::kExpiry);
  for (const int64_t lease : lease_ends_.Due(now, kMaxExpiries)) {
    effect->edits.push_back(GiveBack(store_.FindLease(lease), view));
  }
  const bool consumers_can_make_room = store_.totals().placed() > 0;
  for (const int64_t key : expiries_.Due(now, kMaxExpiries)) {
    const TuplePtr tuple = store_.Find({key, /*is_complete=*/false});
    // Do not expire a tuple that a worker is filling, or whose next component is only waiting for
    // consumers to make room.
    if (tuple->lease != 0 || (waiters_.HasProducerFor(key) && consumers_can_make_room)) {
      expiries_.Set(key,
                    now + std::max<Micros>(spec_.expire_after, std::chrono::milliseconds(100)));
    } else {
      effect->edits.push_back({tuple});
    }
  }
  return AddEndOfLeases(std::move(effect), plan);
}

}  // namespace tensoryard
