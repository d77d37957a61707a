// The producers' side of a staging map.
#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "resources/staging/staging_map.h"

namespace tensoryard {

absl::StatusOr<Write> StagingMap::Put(PutRequest request) {
  TY_ASSIGN_OR_RETURN(Tuple given, Named(MakeTuple(spec_, request.key, request.indices,
                                                   std::exchange(request.values, {}))));
  const int64_t bytes = given.bytes();
  auto awaited = [this, key = request.key, bytes](const TupleView& view) {
    return AwaitedRoom(key, bytes, view.totals());
  };
  return MakeWaiting(
      bytes,
      [this, request = std::move(request), given = std::move(given.components)](
          const TupleView& view, WritePlan& plan) { return PlanPut(request, given, view, plan); },
      std::move(awaited));
}

absl::Status StagingMap::PlanPut(const PutRequest& request, const std::vector<Component>& given,
                                 const TupleView& view, WritePlan& plan) {
  int64_t key = request.picks_key ? view.totals().last_order + 1 : request.key;
  while (request.picks_key && (view.Find({key, true}) || view.Find({key, false}))) ++key;
  if (request.lease != 0) {
    TY_ASSIGN_OR_RETURN(const auto held, Held({request.lease}, /*strict=*/true, view, plan));
    if (held.empty())
      return Fail(absl::StatusCode::kAborted, "lease %d has been acknowledged already",
                  request.lease);
    if (held.front()->tuple_key() != TupleKey{key, /*is_complete=*/false})
      return Reject("lease %d is not that of an incomplete tuple under key %d", request.lease, key);
  }
  const bool stands_alone =
      request.on_repeat == OnRepeat::kAsTensorFlow && std::ssize(given) == spec_.width();
  const TuplePtr before = stands_alone ? nullptr : view.Find({key, /*is_complete=*/false});
  const bool is_leased = before != nullptr && before->lease != 0;
  if (view.totals().closed && !is_leased) {
    return Fail(absl::StatusCode::kFailedPrecondition, "it is closed, so key %d was not put", key);
  }
  const TuplePtr complete = view.Find({key, /*is_complete=*/true});
  if (complete != nullptr && request.on_repeat == OnRepeat::kKeepOld) return absl::OkStatus();
  if (complete != nullptr && request.on_repeat == OnRepeat::kFail) {
    return Fail(absl::StatusCode::kAlreadyExists, "key %d has a tuple already, which is %s", key,
                TupleStateName(complete->state));
  }

  auto tuple = std::make_shared<Tuple>(before != nullptr ? *before : Tuple{.key = key});
  const size_t old_count = tuple->components.size();
  int64_t bytes = 0;
  for (const Component& component : given) {
    if (before == nullptr || before->Find(component.index) == nullptr) {
      tuple->components.push_back(component);
      bytes += component.bytes;
    } else if (request.on_repeat != OnRepeat::kKeepOld) {
      return Fail(request.on_repeat == OnRepeat::kFail ? absl::StatusCode::kAlreadyExists
                                                       : absl::StatusCode::kInvalidArgument,
                  "key %d has the component %s already", key,
                  spec_.ComponentNames({component.index}));
    }
  }
  if (tuple->components.size() == old_count && request.lease == 0) return absl::OkStatus();
  TY_RETURN_IF_ERROR(Tag(request, *tuple));
  std::inplace_merge(tuple->components.begin(), tuple->components.begin() + old_count,
                     tuple->components.end(),
                     [](const Component& a, const Component& b) { return a.index < b.index; });

  TY_RETURN_IF_ERROR(Named(CheckTupleFits(spec_, *tuple, request.max_reply_bytes)));
  const bool completes = std::ssize(tuple->components) == spec_.width();
  // Incomplete tuples may have filled the memory_limit, and only filling them can free any of it.
  if (is_leased) bytes = 0;
  if (auto need = RoomNeeded(key, bytes, completes, view.totals())) {
    if (plan.is_transaction()) TY_RETURN_IF_ERROR(CheckCanEverFit(key, bytes, completes, view));
    need->minds_repeats = request.on_repeat != OnRepeat::kAsTensorFlow;
    return Wait(*need, plan);
  }

  auto effect = std::make_unique<StagingEffect>(is_leased ? StagingEffect::Type::kFills
                                                          : StagingEffect::Type::kEdits);
  if (completes && complete != nullptr) {
    if (before != nullptr) effect->edits.push_back({before});
    return Add(std::move(effect), plan);
  }
  if (completes) tuple->state = TupleState::kReady;
  if (kind() == kUnorderedKind && (completes || before == nullptr))
    tuple->order = view.totals().last_order + 1;
  tuple->attempts = 0;
  if (completes || request.lease != 0) {
    tuple->lease = 0;
    tuple->lease_duration = {};
  }
  effect->edits.push_back({before, std::move(tuple)});
  return Add(std::move(effect), plan);
}

absl::Status StagingMap::Tag(const PutRequest& request, Tuple& tuple) const {
  if (tuple.group == kNoTag) tuple.group = request.group;
  if (request.group != kNoTag && request.group != tuple.group)
    return Reject("key %d is in group %d, not %d", tuple.key, tuple.group, request.group);
  if (spec_.group_size != 0 && tuple.group == kNoTag)
    return Reject("its tuples come in groups of %d, so the first put of key %d needs a group",
                  spec_.group_size, tuple.key);
  if (tuple.version == kNoTag || (request.version != kNoTag && request.version < tuple.version))
    tuple.version = request.version;
  return absl::OkStatus();
}

Write StagingMap::Requeue(int64_t key) {
  const auto plan = [this, key](const TupleView& view, WritePlan& plan) {
    const TuplePtr failed = view.Find({key, /*is_complete=*/true});
    if (failed == nullptr || failed->state != TupleState::kFailed) {
      return Fail(absl::StatusCode::kNotFound, "key %d has no failed tuple", key);
    }
    const bool completes = !failed->failed_incomplete;
    if (!completes && view.Find({key, /*is_complete=*/false}) != nullptr)
      return Fail(absl::StatusCode::kAlreadyExists, "key %d has another incomplete tuple", key);
    if (const auto need = RoomNeeded(key, failed->bytes(), completes, view.totals())) {
      if (plan.is_transaction())
        TY_RETURN_IF_ERROR(CheckCanEverFit(key, failed->bytes(), completes, view));
      return Wait(*need, plan);
    }
    auto ready = std::make_shared<Tuple>(*failed);
    ready->state = completes ? TupleState::kReady : TupleState::kIncomplete;
    ready->failed_incomplete = false;
    ready->attempts = 0;
    auto effect = std::make_unique<StagingEffect>();
    effect->edits.push_back({failed, std::move(ready)});
    return Add(std::move(effect), plan);
  };
  return MakeWaiting(0, plan, [this, key](const TupleView& view) {
    const TuplePtr failed = view.Find({key, /*is_complete=*/true});
    return AwaitedRoom(key, failed != nullptr ? failed->bytes() : 0, view.totals());
  });
}

std::optional<Need> StagingMap::RoomNeeded(int64_t key, int64_t bytes, bool completes,
                                           const StagingTotals& totals) const {
  if (spec_.memory_limit == 0) bytes = 0;
  const bool lacks_place = completes && spec_.capacity != 0 && totals.placed() >= spec_.capacity;
  const bool lacks_bytes = bytes > 0 && bytes > spec_.memory_limit - totals.limited_bytes();
  if (!lacks_place && !lacks_bytes) return std::nullopt;
  return Need{completes ? Need::Type::kPlace : Need::Type::kBytes, key, bytes};
}

absl::Status StagingMap::CheckCanEverFit(int64_t key, int64_t bytes, bool completes,
                                         const TupleView& view) const {
  const StagingTotals own = view.PendingTotals();
  if (!RoomNeeded(key, bytes, completes, own)) return absl::OkStatus();
  return Fail(absl::StatusCode::kResourceExhausted, "the transaction's own tuples leave no %s",
              AwaitedRoom(key, bytes, own));
}

std::string StagingMap::AwaitedRoom(int64_t key, int64_t bytes, const StagingTotals& totals) const {
  std::string text =
      absl::StrFormat("room for key %d; it holds %d ready, %d leased and %d incomplete tuples", key,
                      totals.count(TupleState::kReady), totals.count(TupleState::kLeased),
                      totals.count(TupleState::kIncomplete));
  if (spec_.capacity != 0) absl::StrAppend(&text, ", and its capacity is ", spec_.capacity);
  if (spec_.memory_limit != 0) {
    absl::StrAppendFormat(&text, "; this needs %d bytes, and %d of its memory_limit of %d are free",
                          bytes, spec_.memory_limit - totals.limited_bytes(), spec_.memory_limit);
  }
  return text;
}

}  // namespace tensoryard
