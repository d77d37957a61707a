#include "resources/staging/tuple.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "base/text.h"
#include "tensor/status.h"

namespace tensoryard {
namespace {

constexpr std::array<absl::string_view, 4> kStateNames = {"incomplete", "ready", "leased",
                                                          "failed"};
constexpr int64_t kStringBytes = 24;

}  // namespace

absl::string_view TupleStateName(TupleState state) {
  return kStateNames.at(static_cast<size_t>(state) - 1);
}

absl::StatusOr<TupleState> TupleStateFromName(absl::string_view name) {
  const auto* found = std::find(kStateNames.begin(), kStateNames.end(), name);
  if (found != kStateNames.end()) return static_cast<TupleState>(found - kStateNames.begin() + 1);
  return Invalid("state must be incomplete, ready, leased or failed; got %s", Quote(name));
}

Component::Component(int64_t index, Tensor value)
    : index(index),
      value(std::move(value)),
      bytes(this->value.dtype() == DType::kString
                ? this->value.size() * kStringBytes + this->value.TextBytes()
                : this->value.data_bytes()) {}

const Component* Tuple::Find(int64_t index) const {
  const auto found = std::partition_point(components.begin(), components.end(),
                                          [&](const Component& c) { return c.index < index; });
  return found != components.end() && found->index == index ? &*found : nullptr;
}

std::vector<int64_t> Tuple::Missing(int64_t width) const {
  std::vector<int64_t> missing;
  for (int64_t index = 0; index < width; ++index) {
    if (Find(index) == nullptr) missing.push_back(index);
  }
  return missing;
}

ComponentSet Tuple::present() const {
  ComponentSet set;
  for (const Component& component : components) set.set(component.index);
  return set;
}

int64_t Tuple::bytes() const {
  int64_t total = 0;
  for (const Component& component : components) total += component.bytes;
  return total;
}

absl::StatusOr<Tuple> MakeTuple(const StagingSpec& spec, int64_t key,
                                absl::Span<const int64_t> indices, TensorList values) {
  DTypeList dtypes;
  for (const Tensor& value : values) dtypes.push_back(value.dtype());
  TY_RETURN_IF_ERROR(spec.CheckSelection(indices, dtypes));
  Tuple tuple = {.key = key};
  tuple.components.reserve(values.size());
  for (size_t i = 0; i < values.size(); ++i)
    tuple.components.emplace_back(indices[i], std::move(values[i]));
  return tuple;
}

absl::Status CheckTupleFits(const StagingSpec& spec, const Tuple& tuple, int64_t max_reply_bytes) {
  if (spec.memory_limit != 0 && tuple.bytes() > spec.memory_limit) {
    return Error(absl::StatusCode::kResourceExhausted,
                 "the tuple for key %d takes %d bytes, more than the whole memory_limit of %d",
                 tuple.key, tuple.bytes(), spec.memory_limit);
  }
  // Overestimates the framing that a packed reply needs.
  int64_t reply_bytes = (16 << 10) + 96 * spec.width();
  for (const Component& component : tuple.components) {
    reply_bytes +=
        component.value.PackedBytes() + 10 * static_cast<int64_t>(component.value.rank());
  }
  if (reply_bytes <= max_reply_bytes) return absl::OkStatus();
  return MessageTooLarge(absl::StrCat("reply that takes key ", tuple.key), reply_bytes,
                         max_reply_bytes);
}

void StagingTotals::Apply(const StagingEffect& effect) {
  using Type = StagingEffect::Type;
  if (effect.type == Type::kClose) closed = true;
  if (effect.type == Type::kCounters) static_cast<StagingCounters&>(*this) = effect.counters;
  if (effect.type == Type::kRollouts) static_cast<RolloutCounters&>(*this) = effect.rollouts;
  if (effect.type == Type::kClear) {
    counts = {};
    bytes = failed_bytes = overhead = 0;
  }
  for (const auto& [before, after] : effect.edits) {
    if (before != nullptr) Count(*before, -1);
    if (after == nullptr) {
      expired += effect.type == Type::kExpiry ? 1 : 0;
      stale += effect.type == Type::kStale ? 1 : 0;
      continue;
    }
    Count(*after, 1);
    if (after->state == TupleState::kIncomplete && (after->lease != 0 || after->has_tags()))
      fillable |= ~after->present();
    last_order = std::max(last_order, after->order);
    next_lease = std::max(next_lease, after->lease + 1);
  }
}

void StagingTotals::Count(const Tuple& tuple, int64_t sign) {
  counts[static_cast<size_t>(tuple.state)] += sign;
  (tuple.state == TupleState::kFailed ? failed_bytes : bytes) += sign * tuple.bytes();
  overhead += sign * tuple.overhead();
}

}  // namespace tensoryard
