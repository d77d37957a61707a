// How a replay buffer draws a sample.
#include <algorithm>
#include <utility>

#include "resources/replay/replay_buffer.h"

namespace tensoryard {
namespace {

const ReplayEffect& AsReplayEffect(const Effect* effect) {
  return static_cast<const ReplayEffect&>(*effect);
}

}  // namespace

absl::StatusOr<Write> ReplayBuffer::Sample(SampleRequest request) {
  const int64_t count = request.count;
  if (count < 1 || count > kMaxItemsInCall)
    return Reject("a sample has 1 to %d items, got %d", kMaxItemsInCall, count);
  if (spec_.samples_per_insert > 0 && static_cast<double>(count) > spec_.most_owed()) {
    return Reject(
        "a sample of %d could wait for ever, since adding stops once %.0f samples are owed; give "
        "the buffer a larger rate_slack",
        count, spec_.most_owed());
  }
  int64_t item_bytes = kTreeCostBytes;
  {
    const ReaderLock lock(mu_);
    item_bytes += items_.bytes() / std::max<int64_t>(counters_.size(), 1);
  }
  const auto awaited = [this, count](const ReplayCounters& now) {
    if (now.size() < spec_.min_size)
      return absl::StrFormat("its min_size of %d items; it holds %d", spec_.min_size, now.size());
    return absl::StrFormat(
        "more items: at %g samples_per_insert, %d samples may be drawn now, not %d",
        spec_.samples_per_insert, SamplesAllowed(now), count);
  };
  return MakeWaiting(
      count * item_bytes, samplers_,
      [this, request = std::move(request)](WritePlan& plan) { return PlanSample(request, plan); },
      awaited);
}

absl::Status ReplayBuffer::PlanSample(const SampleRequest& request, WritePlan& plan) {
  // Each sample takes time for the weights that are pending, so it would rather wait for many.
  constexpr int64_t kMaxPendingWeights = 4096;
  const ReplayCounters& counters = Planned(plan);
  const bool may_draw =
      request.is_repeated ? counters.size() > 0 : SamplesAllowed(counters) >= request.count;
  if (!may_draw && !request.may_wait)
    return Fail(absl::StatusCode::kFailedPrecondition, "it allows no sample of %d now",
                request.count);
  if (!may_draw) return Wait(samplers_, request.count, plan);
  int64_t pending = 0;
  for (const Effect* effect : plan.pending(*this)) pending += 1 + AsReplayEffect(effect).count();
  if (pending > kMaxPendingWeights && !plan.is_transaction()) return plan.Postpone();
  TY_RETURN_IF_ERROR(plan.Spend(pending * kTreeCostBytes));

  Items items = {.buffer_size = counters.size()};
  TY_ASSIGN_OR_RETURN(items.keys,
                      Named(Tensor::Allocate(DType::kInt64, {request.count}, request.allocator)));
  TY_ASSIGN_OR_RETURN(items.numbers,
                      Named(Tensor::Allocate(DType::kFloat64, {request.count}, request.allocator)));
  const std::vector<int64_t> serials = Draw(items.numbers.mutable_values<double>(), plan);
  std::ranges::transform(serials, items.keys.mutable_values<int64_t>().begin(),
                         [&](int64_t serial) { return counters.KeyOf(serial); });
  TY_ASSIGN_OR_RETURN(items.batch, Named(Gather(serials, request.allocator, plan)));
  TY_RETURN_IF_ERROR(Named(request.on_drawn(std::move(items), plan)));
  if (spec_.samples_per_insert == 0 || request.is_repeated) return absl::OkStatus();
  auto effect = std::make_unique<ReplayEffect>(ReplayEffect::Type::kCounters);
  effect->counters = counters;
  effect->counters.sampled += request.count;
  return AddEffect(std::move(effect), plan);
}

std::vector<int64_t> ReplayBuffer::Draw(absl::Span<double> probabilities, WritePlan& plan) {
  const ReplayCounters& counters = Planned(plan);
  // The pending weights are in the tree only while it is drawn from.
  weights_.Grow(PositionsFor(counters.size()));
  std::vector<std::pair<int64_t, double>> replaced;
  for (const Effect* pending : plan.pending(*this)) {
    const ReplayEffect& effect = AsReplayEffect(pending);
    for (int64_t i = 0; i < effect.count(); ++i) {
      const int64_t position = PositionOf(effect.SerialAt(i));
      replaced.emplace_back(position, weights_.Get(position));
      weights_.Set(position, effect.weights[i]);
    }
  }
  const double total = weights_.total();
  const bool is_uniform = total == 0 || spec_.priority_exponent == 0;
  const int64_t oldest = PositionOf(counters.first);
  std::vector<int64_t> serials;
  serials.reserve(probabilities.size());
  for (double& probability : probabilities) {
    if (is_uniform) {
      serials.push_back(absl::Uniform(random_, counters.first, counters.end));
      probability = 1 / static_cast<double>(counters.size());
      continue;
    }
    const int64_t position = weights_.Find(absl::Uniform(random_, 0.0, 1.0) * total);
    serials.push_back(counters.first + (position - oldest + spec_.capacity) % spec_.capacity);
    probability = weights_.Get(position) / total;
  }
  for (auto each = replaced.rbegin(); each != replaced.rend(); ++each)
    weights_.Set(each->first, each->second);
  return serials;
}

absl::StatusOr<TensorList> ReplayBuffer::Gather(const std::vector<int64_t>& serials,
                                                const Allocator& allocator, WritePlan& plan) const {
  std::vector<const ReplayEffect*> adds;
  for (const Effect* pending : plan.pending(*this)) {
    if (AsReplayEffect(pending).type == ReplayEffect::Type::kAdd)
      adds.push_back(&AsReplayEffect(pending));
  }
  std::vector<std::pair<const TensorList*, int64_t>> places;
  places.reserve(serials.size());
  for (const int64_t serial : serials) {
    if (serial < counters_.end) {
      places.push_back(items_.Locate(serial));
    } else {
      const ReplayEffect& add =
          **(std::ranges::upper_bound(adds, serial, {}, &ReplayEffect::first) - 1);
      places.emplace_back(&add.batch, serial - add.first);
    }
  }
  TensorList batch;
  for (const Shape& shape : Planned(plan).item_shapes) {
    const size_t component = batch.size();
    TY_ASSIGN_OR_RETURN(Tensor column,
                        Tensor::AllocateOutput(spec_.dtypes[component],
                                               Concat({std::ssize(serials)}, shape), allocator));
    const int64_t size = RowBytes(column);
    std::byte* target = column.mutable_data();
    for (const auto& [columns, row] : places)
      target = std::copy_n((*columns)[component].data() + row * size, size, target);
    TY_ASSIGN_OR_RETURN(batch.emplace_back(), std::move(column).OwnText(allocator));
  }
  return batch;
}

}  // namespace tensoryard
