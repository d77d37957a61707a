// The consumers' side of a staging map.
#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "base/text.h"
#include "resources/staging/staging_map.h"

namespace tensoryard {
namespace {

bool Picks(absl::Span<const int64_t> indices, const Component& component) {
  return indices.empty() || std::binary_search(indices.begin(), indices.end(), component.index);
}

// Collects tuples for as long as they fit one reply.
class Answer {
 public:
  Answer(const ReplyRoom& reply_room, int64_t width, absl::Span<const int64_t> indices = {})
      : reply_room_(reply_room), width_(width), indices_(indices) {}

  bool Add(const TuplePtr& tuple) {
    constexpr int64_t kBytesPerNumber = 18;  // The most that one number takes in any encoding.
    // Once any tuple has tags, the reply has those of all.
    bytes_ += kBytesPerNumber * (5 + width_);
    tensors_ += width_;
    for (const Component& component : tuple->components) {
      if (!Picks(indices_, component)) continue;
      bytes_ += reply_room_.bytes_of(component.value);
      tensors_ += static_cast<int64_t>(component.value.rank() / 4);
    }
    if (bytes_ > reply_room_.bytes || tensors_ > StagingMap::kMaxTensors) return false;
    tuples.push_back(tuple);
    return true;
  }

  // Adds all of `group`, or nothing.
  bool AddAll(absl::Span<const TuplePtr> group) {
    const size_t before = tuples.size();
    if (std::ranges::all_of(group, [this](const TuplePtr& tuple) { return Add(tuple); }))
      return true;
    tuples.resize(before);
    return false;
  }

  int64_t bytes() const { return bytes_; }

  // The error to return after Add has refused a tuple.
  absl::Status TooLarge(int64_t wanted) const {
    if (tensors_ > StagingMap::kMaxTensors) {
      return Error(absl::StatusCode::kResourceExhausted,
                   "%d tuples have more tensors than a reply can hold; ask for %d or fewer", wanted,
                   tuples.size());
    }
    return Error(absl::StatusCode::kResourceExhausted,
                 "a reply has room for %s, which holds %d of the %d tuples asked for; ask for "
                 "fewer, or raise the daemon's --max-message-size",
                 FormatBytes(reply_room_.bytes), tuples.size(), wanted);
  }

  std::vector<TuplePtr> tuples;

 private:
  const ReplyRoom& reply_room_;
  const int64_t width_;
  const absl::Span<const int64_t> indices_;
  int64_t bytes_ = 0;
  int64_t tensors_ = 0;
};

}  // namespace

absl::Status StagingMap::CheckTake(const TakeRequest& request) const {
  if (request.at_least < 1 || request.at_least > request.at_most) {
    return Reject("at_least must be from 1 to at_most, which is %d; got %d", request.at_most,
                  request.at_least);
  }
  if (request.key && request.at_most != 1) {
    return Reject("a key has one tuple, but at_most is %d", request.at_most);
  }
  if (request.to_fill != nullptr) {
    const auto& [having, lacking] = *request.to_fill;
    if (request.key || request.takes_groups || request.lease == Micros(0))
      return Reject("a take of tuples to fill needs a lease, and names neither a key nor groups");
    if (lacking.none() || (having & lacking).any())
      return Reject("`lacking` must name at least one component, and none that `having` names");
    return absl::OkStatus();
  }
  if (request.takes_groups && (spec_.group_size == 0 || request.key))
    return Reject("a take of groups needs a map with a group_size, and names no key");
  if (!request.takes_groups && spec_.group_size != 0 && !request.key)
    return Reject("its tuples come in groups of %d; take whole groups, or name a key",
                  spec_.group_size);
  const int64_t unit = request.takes_groups ? spec_.group_size : 1;
  if (spec_.capacity != 0 && request.at_least > spec_.capacity / unit && !request.within) {
    return Reject("%d %s can never be ready, since its capacity is %d", request.at_least,
                  request.takes_groups ? "groups" : "tuples", spec_.capacity);
  }
  return absl::OkStatus();
}

absl::StatusOr<Write> StagingMap::Take(TakeRequest request) {
  TY_RETURN_IF_ERROR(CheckTake(request));
  const int64_t held =
      totals().count(request.to_fill ? TupleState::kIncomplete : TupleState::kReady);
  const int64_t most =
      std::min(request.at_most, held) * (request.takes_groups ? spec_.group_size : 1);
  const int64_t cost = std::min(most, held) * kEditCostBytes;
  auto shared = std::make_shared<const TakeRequest>(std::move(request));
  auto planner = [this, shared](const TupleView& view, WritePlan& plan) {
    return PlanTake(*shared, view, plan);
  };
  auto awaited = [this, shared](const TupleView& view) { return AwaitedTuples(*shared, view); };
  return MakeWaiting(cost, std::move(planner), std::move(awaited));
}

absl::Status StagingMap::PlanTake(const TakeRequest& request, const TupleView& view,
                                  WritePlan& plan) {
  const StagingTotals& totals = view.totals();
  const TuplePtr keyed = request.key ? view.Find({*request.key, /*is_complete=*/true}) : nullptr;
  // The take counts in units, which are groups or single tuples.
  const int64_t unit = request.takes_groups ? spec_.group_size : 1;
  const int64_t ready = request.to_fill ? view.CountFree(*request.to_fill)
                        : request.key
                            ? (keyed != nullptr && keyed->state == TupleState::kReady ? 1 : 0)
                            : totals.takeable() / unit;
  if (totals.closed && ready == 0 &&
      !(request.to_fill ? view.MayBeFilled(*request.to_fill) : view.MayBecomeReady(request.key))) {
    if (!request.key) return Fail(absl::StatusCode::kOutOfRange, "it is closed and drained");
    return Fail(absl::StatusCode::kOutOfRange, "it is closed, and has no tuple for key %d",
                *request.key);
  }
  const bool takes_rest = totals.closed && request.takes_fewer_if_closed;
  if (totals.closed && !takes_rest && ready < request.at_least)
    return Fail(absl::StatusCode::kOutOfRange, "it is closed, and has only %d tuples", ready);
  const Instant until = request.within ? plan.ticket().since + *request.within : kNever;
  const bool will_do = ready >= request.at_least || (takes_rest && ready > 0);
  if (!will_do && (until == kNever || Now() < until)) {
    if (request.key) return Wait({Need::Type::kKey, *request.key}, plan, until);
    return Wait({.type = request.to_fill ? Need::Type::kToFill : Need::Type::kTuples,
                 .amount = std::min(request.at_least, INT64_MAX / unit) * unit,
                 .pattern = request.to_fill},
                plan, until);
  }

  Answer answer(request.reply_room, spec_.width(), request.indices);
  bool is_cut_short = false;
  const auto is_on_last_attempt = [&](const TuplePtr& tuple) {
    return tuple->attempts > 0 && tuple->attempts == spec_.max_attempts - 1;
  };
  // Returns whether to offer another unit.
  const auto offer = [&](absl::Span<const TuplePtr> tuples) {
    is_cut_short = request.isolates && std::ranges::any_of(tuples, is_on_last_attempt);
    if (is_cut_short && !answer.tuples.empty()) return false;
    return answer.AddAll(tuples) && !is_cut_short &&
           std::ssize(answer.tuples) / unit < request.at_most;
  };
  if (request.to_fill || request.takes_groups) {
    const int64_t most = std::min(request.at_most, kMaxTensors / unit + 1);
    const auto tuples =
        request.to_fill ? view.FirstFree(*request.to_fill, most) : view.WholeGroups(most);
    for (auto rest = absl::MakeConstSpan(tuples); !rest.empty() && offer(rest.first(unit));)
      rest.remove_prefix(unit);
  } else if (!request.key) {
    view.VisitReady([&](const TuplePtr& tuple) { return offer({&tuple, 1}); });
  } else if (ready > 0) {
    answer.Add(keyed);
  }
  const int64_t least = request.within || takes_rest || is_cut_short ? 1 : request.at_least;
  if (const int64_t wanted = std::min(ready, least) * unit; std::ssize(answer.tuples) < wanted) {
    return Named(answer.TooLarge(wanted));
  }
  return Grant(request, std::move(answer.tuples), view, plan);
}

absl::Status StagingMap::Grant(const TakeRequest& request, std::vector<TuplePtr> tuples,
                               const TupleView& view, WritePlan& plan) {
  auto effect = std::make_unique<StagingEffect>();
  int64_t lease = std::max(view.totals().next_lease, lowest_lease_);
  for (TuplePtr& tuple : tuples) {
    for (const int64_t index : request.indices) {
      if (tuple->Find(index) != nullptr) continue;
      return Reject("the component %s of key %d has been unstaged already",
                    spec_.ComponentNames({index}), tuple->key);
    }
    if (request.only_peek) continue;
    Edit& edit = effect->edits.emplace_back(Edit{tuple});
    if (request.lease != Micros(0)) {
      auto leased = std::make_shared<Tuple>(*tuple);
      if (!request.to_fill) leased->state = TupleState::kLeased;
      leased->lease = lease++;
      leased->lease_duration = request.lease;
      ++leased->attempts;
      tuple = edit.after = std::move(leased);
    } else if (!request.indices.empty() && request.indices.size() < tuple->components.size()) {
      auto rest = std::make_shared<Tuple>(*tuple);
      std::erase_if(rest->components,
                    [&](const Component& c) { return Picks(request.indices, c); });
      edit.after = std::move(rest);
    }
  }
  request.on_grant(tuples, plan);
  return Add(std::move(effect), plan);
}

std::string StagingMap::AwaitedTuples(const TakeRequest& request, const TupleView& view) const {
  const auto lacking = [this](const Tuple& tuple) {
    return absl::StrCat("still lacks ", spec_.ComponentNames(tuple.Missing(spec_.width())));
  };
  if (request.key) {
    const std::string start = absl::StrCat("key ", *request.key, ", which ");
    if (const TuplePtr tuple = view.Find({*request.key, /*is_complete=*/true})) {
      return absl::StrCat(start, tuple->state == TupleState::kFailed ? "has " : "is ",
                          TupleStateName(tuple->state));
    }
    const TuplePtr tuple = view.Find({*request.key, /*is_complete=*/false});
    return start + (tuple != nullptr ? lacking(*tuple) : "has no components");
  }
  const StagingTotals& totals = view.totals();
  const char* const unit = request.takes_groups ? "whole group" : "tuple";
  std::string wanted = request.at_least == 1 ? absl::StrCat("a ", unit)
                                             : absl::StrCat(request.at_least, " ", unit, "s");
  if (request.to_fill) absl::StrAppend(&wanted, " to fill");
  if (totals.in_short_groups > 0)
    absl::StrAppend(&wanted, " (", totals.in_short_groups,
                    " ready tuples wait for the rest of their group of ", spec_.group_size, ")");
  std::string text =
      absl::StrFormat("%s; it holds %d ready, %d leased, %d failed and %d incomplete", wanted,
                      totals.count(TupleState::kReady), totals.count(TupleState::kLeased),
                      totals.count(TupleState::kFailed), totals.count(TupleState::kIncomplete));
  if (spec_.memory_limit != 0 && request.at_least > 1) {
    absl::StrAppendFormat(&text, " (%d bytes, and its memory_limit is %d)", totals.bytes,
                          spec_.memory_limit);
  }
  if (const auto& incomplete = store_.with_state(TupleState::kIncomplete); !incomplete.empty()) {
    if (const TuplePtr first = view.Find({incomplete.begin()->first, /*is_complete=*/false})) {
      absl::StrAppend(&text, ", of which key ", first->key, " ", lacking(*first));
    }
  }
  return text;
}

absl::StatusOr<StagingMap::Page> StagingMap::Scan(TupleState state, std::optional<int64_t> after,
                                                  const ReplyRoom& reply_room,
                                                  int64_t page_bytes) const {
  const ReaderLock lock(mu_);
  const TupleStore::ByKey& tuples = store_.with_state(state);
  auto next = after ? tuples.upper_bound(*after) : tuples.begin();
  Answer answer(reply_room, spec_.width());
  while (next != tuples.end() && answer.bytes() < page_bytes && answer.Add(next->second)) ++next;
  if (next != tuples.end() && answer.tuples.empty()) return Named(answer.TooLarge(1));
  return Page{std::move(answer.tuples), next == tuples.end()};
}

}  // namespace tensoryard
