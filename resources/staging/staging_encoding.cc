// How a staging map is stored.
#include <utility>

#include "absl/container/btree_set.h"
#include "resources/staging/staging_map.h"

namespace tensoryard {
namespace {

using Type = StagingEffect::Type;

constexpr uint32_t kSpecType = 1;
constexpr uint32_t kGroupedSpecType = 2;
// Added to the new state of an edit whose tuple has tags, or has failed while incomplete.
constexpr int64_t kExtended = 8;
// Far above any counter or clock, and far below overflow.
constexpr int64_t kMaxCounter = INT64_MAX - (int64_t{1} << 60);

[[maybe_unused]] const bool kRegistered =
    Resource::RegisterKind(StagingMap::kOrderedKind, StagingMap::Decode) &&
    Resource::RegisterKind(StagingMap::kUnorderedKind, StagingMap::Decode);

int64_t StateNumber(const TuplePtr& tuple) {
  return tuple != nullptr ? static_cast<int64_t>(tuple->state) : 0;
}

// An edit stores only the tensors of components that its `before` lacks.
Encoded EncodeEdits(Type type, absl::Span<const Edit> edits) {
  Encoded encoded = {static_cast<uint32_t>(type), {Tensor()}};
  std::vector<int64_t> numbers;
  for (const auto& [before, after] : edits) {
    const int64_t key = (before != nullptr ? before : after)->key;
    const bool is_extended = after != nullptr && (after->has_tags() || after->failed_incomplete);
    numbers.insert(numbers.end(),
                   {key, StateNumber(before), StateNumber(after) + (is_extended ? kExtended : 0)});
    if (after == nullptr) continue;
    if (is_extended)
      numbers.insert(numbers.end(),
                     {after->group, after->version, after->failed_incomplete ? 1 : 0});
    numbers.insert(numbers.end(), {after->order, after->attempts, after->lease,
                                   after->lease_duration.count(), std::ssize(after->components)});
    for (const Component& component : after->components) {
      numbers.push_back(component.index);
      if (before == nullptr || before->Find(component.index) == nullptr) {
        encoded.tensors.push_back(component.value);
      }
    }
  }
  encoded.tensors[0] = Tensor::Vector<int64_t>(numbers);
  return encoded;
}

Encoded EncodeCounters(const StagingCounters& counters, const LeaseRanges& revoked) {
  std::vector<int64_t> numbers = {counters.last_order, counters.next_lease, counters.expired,
                                  counters.closed ? 1 : 0};
  for (const auto& [first, end] : revoked) numbers.insert(numbers.end(), {first, end});
  return {static_cast<uint32_t>(Type::kCounters), {Tensor::Vector<int64_t>(numbers)}};
}

absl::Status DecodeCounters(const Encoded& encoded, const StagingTotals& totals,
                            StagingEffect& effect) {
  TY_ASSIGN_OR_RETURN(const Dims numbers,
                      encoded.Numbers(0, 4 + 2 * TupleStore::kMaxRevokedRanges));
  NumberReader reader(numbers);
  effect.counters = {.last_order = reader.Next(totals.last_order, kMaxCounter),
                     .next_lease = reader.Next(totals.next_lease, kMaxCounter),
                     .expired = reader.Next(0, kMaxCounter),
                     .closed = reader.Next(0, 1) == 1};
  for (int64_t end = 0; reader.HasMore();) {
    const int64_t first = reader.Next(end, kMaxCounter);
    end = reader.Next(first + 1, kMaxCounter);
    effect.revoked.emplace_back(first, end);
  }
  return reader.status();
}

Encoded EncodeRollouts(const RolloutCounters& counters, int64_t width) {
  std::vector<int64_t> numbers = {counters.min_version, counters.stale};
  for (int64_t index = 0; index < width; ++index) {
    if (counters.fillable[index]) numbers.push_back(index);
  }
  return {static_cast<uint32_t>(Type::kRollouts), {Tensor::Vector<int64_t>(numbers)}};
}

absl::Status DecodeRollouts(const Encoded& encoded, int64_t width, RolloutCounters& counters) {
  TY_ASSIGN_OR_RETURN(const Dims numbers, encoded.Numbers(0, 2 + width));
  NumberReader reader(numbers);
  counters = {.min_version = reader.Next(INT64_MIN, INT64_MAX),
              .stale = reader.Next(0, kMaxCounter)};
  if (reader.HasMore()) counters.fillable = ComponentSet().set() << width;
  while (reader.HasMore()) counters.fillable.set(reader.Next(0, width - 1));
  return reader.status();
}

// Reads what follows an edit's states, taking the new components off the front of `tensors`.
absl::StatusOr<TuplePtr> DecodeTuple(Tuple tuple, const TuplePtr& before, const StagingSpec& spec,
                                     NumberReader& reader, absl::Span<const Tensor>& tensors) {
  const int64_t leased = tuple.state == TupleState::kLeased ? 1 : 0;
  tuple.order = reader.Next(0, kMaxCounter);
  tuple.attempts = reader.Next(0, kMaxCounter);
  const bool is_incomplete = tuple.state == TupleState::kIncomplete;
  tuple.lease = reader.Next(leased, leased != 0 || is_incomplete ? kMaxCounter : 0);
  const int64_t has_lease = tuple.lease != 0 ? 1 : 0;
  tuple.lease_duration = Micros(reader.Next(has_lease, has_lease * kLongestDuration.count()));
  const int64_t most = spec.width() - (is_incomplete || tuple.failed_incomplete ? 1 : 0);
  for (int64_t left = reader.Next(1, most), index = -1; left > 0; --left) {
    index = reader.Next(index + 1, spec.width() - 1);
    TY_RETURN_IF_ERROR(reader.status());
    if (const Component* kept = before != nullptr ? before->Find(index) : nullptr) {
      tuple.components.push_back(*kept);
      continue;
    }
    if (tensors.empty()) return Invalid("key %d lacks a tensor", tuple.key);
    TY_RETURN_IF_ERROR(spec.CheckSelection({index}, {tensors.front().dtype()}));
    tuple.components.emplace_back(index, tensors.front());
    tensors.remove_prefix(1);
  }
  return std::make_shared<const Tuple>(std::move(tuple));
}

}  // namespace

Encoded StagingMap::EncodeSpec() const {
  std::vector<int64_t> numbers = {spec_.capacity, spec_.memory_limit, spec_.max_attempts,
                                  spec_.expire_after.count()};
  if (spec_.group_size != 0) numbers.push_back(spec_.group_size);
  for (const DType dtype : spec_.dtypes) numbers.push_back(static_cast<int64_t>(dtype));
  return {spec_.group_size != 0 ? kGroupedSpecType : kSpecType,
          {Tensor::Vector<int64_t>(numbers), EncodeTexts(spec_.names)}};
}

absl::StatusOr<std::shared_ptr<Resource>> StagingMap::Decode(const Handle& handle,
                                                             const Encoded& spec,
                                                             const Allocator& allocator) {
  if (spec.type != kSpecType && spec.type != kGroupedSpecType) return spec.UnknownType();
  TY_ASSIGN_OR_RETURN(const Dims numbers, spec.Numbers(0, 5 + StagingSpec::kMaxComponents));
  NumberReader reader(numbers);
  StagingSpec decoded = {.capacity = reader.Next(0, INT64_MAX),
                         .memory_limit = reader.Next(0, INT64_MAX),
                         .max_attempts = reader.Next(0, INT64_MAX),
                         .expire_after = Micros(reader.Next(0, kLongestDuration.count()))};
  if (spec.type == kGroupedSpecType) decoded.group_size = reader.Next(1, INT64_MAX);
  while (reader.HasMore()) {
    TY_ASSIGN_OR_RETURN(decoded.dtypes.emplace_back(),
                        DTypeFromNumber(static_cast<int>(reader.Next(0, 255))));
  }
  TY_RETURN_IF_ERROR(reader.status());
  TY_ASSIGN_OR_RETURN(decoded.names, spec.Texts(1, StagingSpec::kMaxComponents));
  return Create(handle, std::move(decoded), allocator);
}

Encoded StagingMap::EncodeEffect(const Effect& any) const {
  const auto& effect = static_cast<const StagingEffect&>(any);
  if (StagingEffect::HasEdits(effect.type)) return EncodeEdits(effect.type, effect.edits);
  if (effect.type == Type::kRollouts) return EncodeRollouts(effect.rollouts, spec_.width());
  if (effect.type == Type::kCounters) return EncodeCounters(effect.counters, effect.revoked);
  return {static_cast<uint32_t>(effect.type)};
}

absl::Status StagingMap::PlanEncoded(const Encoded& encoded, WritePlan& plan) {
  if (!plan.pending(*this).empty()) return plan.Postpone();
  const auto type = static_cast<Type>(encoded.type);
  if (type < Type::kEdits || type > Type::kRollouts) return Named(encoded.UnknownType());
  auto effect = std::make_unique<StagingEffect>(type);
  if (type == Type::kRollouts)
    TY_RETURN_IF_ERROR(Named(DecodeRollouts(encoded, spec_.width(), effect->rollouts)));
  if (StagingEffect::HasEdits(type)) TY_RETURN_IF_ERROR(Named(DecodeEdits(encoded, effect->edits)));
  if (type == Type::kCounters)
    TY_RETURN_IF_ERROR(Named(DecodeCounters(encoded, store_.totals(), *effect)));
  return AddAsItIs(std::move(effect), plan);
}

absl::Status StagingMap::DecodeEdits(const Encoded& encoded, std::vector<Edit>& edits) const {
  TY_ASSIGN_OR_RETURN(const Dims numbers, encoded.Numbers(0, INT64_MAX));
  auto tensors = absl::MakeConstSpan(encoded.tensors).subspan(1);
  absl::btree_set<TupleKey> changed;
  absl::btree_set<int64_t> leases;
  NumberReader reader(numbers);
  while (reader.HasMore()) {
    const int64_t key = reader.Next(INT64_MIN, INT64_MAX);
    const int64_t from = reader.Next(0, 4);
    const int64_t marked = reader.Next(from == 0 ? 1 : 0, kExtended + 4);
    const int64_t to = marked % kExtended;
    Tuple tuple = {key, static_cast<TupleState>(to)};
    if (marked >= kExtended) {
      tuple.group = reader.Next(INT64_MIN, INT64_MAX);
      tuple.version = reader.Next(INT64_MIN, INT64_MAX);
      tuple.failed_incomplete = reader.Next(0, tuple.state == TupleState::kFailed ? 1 : 0) == 1;
    }
    TY_RETURN_IF_ERROR(reader.status());
    const auto misfit = [&] { return Invalid("a record does not fit the state of key %d", key); };
    if (to > 4 || marked == kExtended) return misfit();
    auto& [before, after] = edits.emplace_back();
    if (from != 0) {
      before = store_.Find(Tuple{key, static_cast<TupleState>(from)}.tuple_key());
      if (StateNumber(before) != from || !changed.insert(before->tuple_key()).second)
        return misfit();
    }
    if (to == 0) continue;
    TY_ASSIGN_OR_RETURN(after, DecodeTuple(std::move(tuple), before, spec_, reader, tensors));
    const bool moves = before == nullptr || before->tuple_key() != after->tuple_key();
    if (moves && (store_.Find(after->tuple_key()) != nullptr ||
                  !changed.insert(after->tuple_key()).second)) {
      return misfit();
    }
    const bool has_new_lease =
        after->lease != 0 && (before == nullptr || before->lease != after->lease);
    if (has_new_lease &&
        (store_.FindLease(after->lease) != nullptr || !leases.insert(after->lease).second)) {
      return misfit();
    }
  }
  return tensors.empty() ? reader.status()
                         : Invalid("a record has %d tensors too many", tensors.size());
}

int64_t StagingMap::DumpBytes() const {
  const StagingTotals now = totals();
  return now.bytes + now.failed_bytes + now.overhead / 6;
}

Resource::PageReader StagingMap::ReadPages() const {
  // A map's effects cannot be applied twice, so the dump must be of one instant. It shares all
  // the tuples as they are now.
  auto edits = std::make_shared<std::vector<Edit>>();
  for (const TupleState state :
       {TupleState::kFailed, TupleState::kIncomplete, TupleState::kReady, TupleState::kLeased}) {
    for (const auto& [key, tuple] : store_.with_state(state)) edits->push_back({.after = tuple});
  }
  std::optional<Encoded> counters = EncodeCounters(store_.totals(), store_.revoked());
  std::optional<Encoded> rollouts;
  if (static_cast<const RolloutCounters&>(store_.totals()) != RolloutCounters())
    rollouts = EncodeRollouts(store_.totals(), spec_.width());
  return
      [edits, counters, rollouts, start = size_t{0}](
          int64_t max_bytes, const Allocator&) mutable -> absl::StatusOr<std::optional<Encoded>> {
        if (start == edits->size())
          return std::exchange(counters ? counters : rollouts, std::nullopt);
        std::vector<Edit> page;
        for (int64_t bytes = 0; start < edits->size() && bytes < max_bytes; ++start) {
          const Tuple& tuple = *page.emplace_back(std::move((*edits)[start])).after;
          bytes += tuple.bytes() + tuple.overhead();
        }
        return EncodeEdits(Type::kEdits, page);
      };
}

}  // namespace tensoryard
