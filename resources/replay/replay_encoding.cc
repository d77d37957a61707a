// How a replay buffer is stored.
#include <bit>
#include <utility>

#include "resources/replay/replay_buffer.h"

namespace tensoryard {
namespace {

using Type = ReplayEffect::Type;

constexpr uint32_t kSpecType = 1;
// Far above any counter or clock, and far below overflow.
constexpr int64_t kMaxSerial = int64_t{1} << 60;
constexpr int64_t kMaxKey = INT64_MAX - 2 * kMaxSerial;

[[maybe_unused]] const bool kRegistered =
    Resource::RegisterKind(ReplayBuffer::kKind, ReplayBuffer::Decode);

Encoded EncodeAdd(int64_t first, const Tensor& priorities, const TensorList& batch) {
  Encoded encoded = {static_cast<uint32_t>(Type::kAdd),
                     {Tensor::Vector<int64_t>({first}), priorities}};
  encoded.tensors.insert(encoded.tensors.end(), batch.begin(), batch.end());
  return encoded;
}

Encoded EncodeCounters(const ReplayCounters& counters) {
  std::vector<int64_t> numbers = {counters.first, counters.end, counters.sampled,
                                  std::bit_cast<int64_t>(counters.max_priority)};
  for (const auto& [serial, key] : counters.key_runs) numbers.insert(numbers.end(), {serial, key});
  return {static_cast<uint32_t>(Type::kCounters), {Tensor::Vector<int64_t>(numbers)}};
}

absl::StatusOr<ReplayCounters> DecodeCounters(Dims numbers, const ReplayCounters& before) {
  NumberReader reader(numbers);
  // Only a buffer that has had no item can start at another serial.
  const bool is_new = before.end == 0;
  ReplayCounters counters = {.first = reader.Next(before.first, is_new ? kMaxSerial : before.first),
                             .key_runs = {}};
  counters.end = reader.Next(counters.first + before.size(), counters.first + before.size());
  counters.sampled = reader.Next(0, kMaxKey);
  counters.max_priority = std::bit_cast<double>(reader.Next(0, INT64_MAX));
  int64_t serial = reader.Next(0, counters.first);
  int64_t key = counters.key_runs[serial] = reader.Next(0, kMaxKey);
  while (reader.HasMore()) {
    const int64_t next = reader.Next(serial + 1, kMaxSerial);
    key = counters.key_runs[next] = reader.Next(key + next - serial, kMaxKey);
    serial = next;
  }
  TY_RETURN_IF_ERROR(reader.status());
  return counters;
}

}  // namespace

Encoded ReplayBuffer::EncodeSpec() const {
  std::vector<int64_t> numbers = {spec_.capacity, std::bit_cast<int64_t>(spec_.priority_exponent),
                                  spec_.min_size, std::bit_cast<int64_t>(spec_.samples_per_insert),
                                  spec_.rate_slack};
  for (const DType dtype : spec_.dtypes) numbers.push_back(static_cast<int64_t>(dtype));
  return {kSpecType, {Tensor::Vector<int64_t>(numbers), EncodeTexts(spec_.names)}};
}

absl::StatusOr<std::shared_ptr<Resource>> ReplayBuffer::Decode(const Handle& handle,
                                                               const Encoded& spec,
                                                               const Allocator& allocator) {
  if (spec.type != kSpecType) return spec.UnknownType();
  TY_ASSIGN_OR_RETURN(const Dims numbers, spec.Numbers(0, 5 + ReplaySpec::kMaxComponents));
  NumberReader reader(numbers);
  const auto any = [&] { return reader.Next(INT64_MIN, INT64_MAX); };
  ReplaySpec decoded = {.capacity = any(),
                        .priority_exponent = std::bit_cast<double>(any()),
                        .min_size = any(),
                        .samples_per_insert = std::bit_cast<double>(any()),
                        .rate_slack = any()};
  while (reader.HasMore()) {
    TY_ASSIGN_OR_RETURN(decoded.dtypes.emplace_back(),
                        DTypeFromNumber(static_cast<int>(reader.Next(0, 255))));
  }
  TY_RETURN_IF_ERROR(reader.status());
  TY_ASSIGN_OR_RETURN(decoded.names, spec.Texts(1, ReplaySpec::kMaxComponents));
  return Create(handle, std::move(decoded), allocator);
}

Encoded ReplayBuffer::EncodeEffect(const Effect& any) const {
  const auto& effect = static_cast<const ReplayEffect&>(any);
  if (effect.type == Type::kAdd) return EncodeAdd(effect.first, effect.priorities, effect.batch);
  if (effect.type == Type::kCounters) return EncodeCounters(effect.counters);
  return {static_cast<uint32_t>(Type::kUpdate),
          {Tensor::Vector<int64_t>(effect.serials), effect.priorities}};
}

absl::Status ReplayBuffer::PlanEncoded(const Encoded& encoded, WritePlan& plan) {
  const auto type = static_cast<Type>(encoded.type);
  if (type < Type::kAdd || type > Type::kCounters) return Named(encoded.UnknownType());
  if (!plan.pending(*this).empty()) return plan.Postpone();
  TY_ASSIGN_OR_RETURN(const Dims numbers, Named(encoded.Numbers(0, kMaxItemsInCall)));
  auto effect = std::make_unique<ReplayEffect>(type);
  if (type == Type::kCounters) {
    TY_ASSIGN_OR_RETURN(effect->counters, Named(DecodeCounters(numbers, counters_)));
    TY_RETURN_IF_ERROR(CheckPriorities(Tensor::Scalar(effect->counters.max_priority), 1).status());
    return AddEffect(std::move(effect), plan);
  }
  TY_RETURN_IF_ERROR(Named(encoded.CheckCount(type == Type::kAdd ? 2 + spec_.dtypes.size() : 2)));
  NumberReader reader(numbers);
  int64_t count = std::ssize(numbers);
  if (type == Type::kAdd) {
    effect->first = reader.Next(counters_.end, counters_.end);
    effect->batch = {encoded.tensors.begin() + 2, encoded.tensors.end()};
    TY_ASSIGN_OR_RETURN(count, CheckBatch(effect->batch));
  } else {
    while (reader.HasMore())
      effect->serials.push_back(reader.Next(counters_.first, counters_.end - 1));
  }
  TY_RETURN_IF_ERROR(Named(reader.status()));
  TY_ASSIGN_OR_RETURN(effect->priorities, CheckPriorities(encoded.tensors[1], count));
  return AddEffect(std::move(effect), plan);
}

Resource::PageReader ReplayBuffer::ReadPages() const {
  // A buffer's effects cannot be applied twice, so the dump must be of one instant. It shares the
  // items, and copies the priorities.
  ReplayCounters empty = counters_;
  empty.end = empty.first;
  std::vector<double> priorities(counters_.size());
  if (!priorities.empty())
    std::rotate_copy(priorities_.begin(), priorities_.begin() + PositionOf(counters_.first),
                     priorities_.begin() + counters_.size(), priorities.begin());
  return [start = std::optional(EncodeCounters(empty)), items = items_,
          priorities = std::move(priorities), first = counters_.first, next = counters_.first,
          end = counters_.end](
             int64_t max_bytes,
             const Allocator& allocator) mutable -> absl::StatusOr<std::optional<Encoded>> {
    if (start || next == end) return std::exchange(start, std::nullopt);
    TY_ASSIGN_OR_RETURN(const TensorList batch, items.Read(next, end, max_bytes, allocator));
    const int64_t count = batch[0].shape()[0];
    const Tensor page =
        Tensor::Vector<double>(absl::MakeConstSpan(priorities).subspan(next - first, count));
    return EncodeAdd(std::exchange(next, next + count), page, batch);
  };
}

}  // namespace tensoryard
