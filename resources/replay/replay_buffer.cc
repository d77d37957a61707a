#include "resources/replay/replay_buffer.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <utility>

#include "absl/time/clock.h"
#include "base/text.h"
#include "resources/commit/deadlines.h"
#include "resources/names.h"

namespace tensoryard {

absl::StatusOr<std::shared_ptr<ReplayBuffer>> ReplayBuffer::Create(const Handle& handle,
                                                                   ReplaySpec spec,
                                                                   const Allocator& allocator) {
  TY_RETURN_IF_ERROR(spec.Complete());
  return std::shared_ptr<ReplayBuffer>(new ReplayBuffer(handle, std::move(spec), allocator.budget));
}

const ReplayCounters& ReplayBuffer::Planned(WritePlan& plan) const {
  struct Copy {
    ReplayCounters counters;
    size_t effect_count = 0;
  };
  if (plan.pending(*this).empty()) return counters_;
  std::any& scratch = plan.scratch(*this);
  if (!scratch.has_value()) scratch = Copy{counters_};
  auto& [counters, effect_count] = std::any_cast<Copy&>(scratch);
  for (const Effect* effect : plan.pending(*this).subspan(effect_count)) {
    counters.Apply(static_cast<const ReplayEffect&>(*effect), spec_.capacity);
    ++effect_count;
  }
  return counters;
}

int64_t ReplayBuffer::PositionsFor(int64_t size) const {
  return std::min(static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(size))), spec_.capacity);
}

absl::StatusOr<int64_t> ReplayBuffer::CheckBatch(const TensorList& batch) const {
  if (batch.size() != spec_.dtypes.size())
    return Reject("an item has %d components, got %d", spec_.dtypes.size(), batch.size());
  for (size_t i = 0; i < batch.size(); ++i) {
    if (batch[i].dtype() != spec_.dtypes[i] || batch[i].rank() == 0) {
      return Reject("component %s must be %s, with a first axis that runs over the items; got %s",
                    Quote(spec_.names[i]), DTypeName(spec_.dtypes[i]), batch[i].spec());
    }
    if (batch[i].shape()[0] != batch[0].shape()[0]) {
      return Reject("the first axis runs over the items, but %s is %s and %s is %s",
                    Quote(spec_.names[0]), batch[0].spec(), Quote(spec_.names[i]), batch[i].spec());
    }
  }
  const int64_t count = batch[0].shape()[0];
  if (count > kMaxItemsInCall)
    return Reject("a call may add %d items, got %d", kMaxItemsInCall, count);
  return count;
}

absl::StatusOr<Tensor> ReplayBuffer::CheckPriorities(const Tensor& given, int64_t count) const {
  // No sum of a buffer's weights overflows below this.
  constexpr double kMaxWeight = 1e290;
  const bool is_wide = given.dtype() == DType::kFloat64;
  if ((!is_wide && given.dtype() != DType::kFloat32) || (given.rank() > 0 && given.size() != count))
    return Reject("priorities must be one float, or one for each of %d items; got %s", count,
                  given.spec());
  const double highest = std::pow(kMaxWeight, 1 / spec_.priority_exponent);
  Tensor priorities = Tensor::Allocate(DType::kFloat64, {count}).value();
  for (int64_t i = 0; i < count; ++i) {
    const int64_t at = given.rank() > 0 ? i : 0;
    const double priority = is_wide ? given.values<double>()[at] : given.values<float>()[at];
    if (!std::isfinite(priority) || priority < 0)
      return Reject("a priority must be finite and not negative, but number %d is %g", i, priority);
    if (priority > highest)
      return Reject("a priority may be at most %g, but number %d is %g", highest, i, priority);
    priorities.mutable_values<double>()[i] = priority;
  }
  return priorities;
}

absl::Status ReplayBuffer::AddEffect(EffectPtr effect, WritePlan& plan) {
  // Learners can go on when the disk or the memory is full.
  effect->only_removes = effect->type != ReplayEffect::Type::kAdd;
  if (effect->type != ReplayEffect::Type::kCounters) {
    if (effect->priorities.size() == 0) return absl::OkStatus();
    for (const double priority : effect->priorities.values<double>())
      effect->weights.push_back(std::pow(priority, spec_.priority_exponent));
  }
  if (effect->type == ReplayEffect::Type::kAdd) {
    const ReplayCounters& before = Planned(plan);
    for (size_t i = 0; i < before.item_shapes.size(); ++i) {
      const Tensor& column = effect->batch[i];
      if (Dims(column.shape()).subspan(1) == Dims(before.item_shapes[i])) continue;
      return Reject("component %s is %s in each item, so a batch of %d is %s; got %s",
                    Quote(spec_.names[i]), SpecString(column.dtype(), before.item_shapes[i]),
                    effect->count(),
                    SpecString(column.dtype(), Concat({effect->count()}, before.item_shapes[i])),
                    column.spec());
    }
    const int64_t growth =
        PositionsFor(before.size() + effect->count()) - PositionsFor(before.size());
    TY_ASSIGN_OR_RETURN(effect->room, Named(plan.allocator().Reserve(growth * kPositionBytes)));
    TY_ASSIGN_OR_RETURN(effect->blocks, Named(ItemStore::AllocateFor(
                                            effect->batch, effect->first, before.size() > 0,
                                            spec_.capacity, plan.allocator())));
  }
  plan.Add(shared_from_this(), std::move(effect));
  return absl::OkStatus();
}

void ReplayBuffer::Apply(Effect& any) {
  auto& effect = static_cast<ReplayEffect&>(any);
  counters_.Apply(effect, spec_.capacity);
  if (counters_.size() == 0) origin_ = counters_.first;
  if (effect.type == ReplayEffect::Type::kAdd) {
    items_.Append(effect.batch, effect.first, effect.blocks);
    items_.DropBefore(counters_.first, effect.blocks);
    const int64_t positions = PositionsFor(counters_.size());
    priorities_.reserve(positions);
    priorities_.resize(positions);
    weights_.Grow(positions);
    overhead_.Resize(positions * kPositionBytes);
  }
  for (int64_t i = 0; i < effect.count(); ++i) {
    const int64_t position = PositionOf(effect.SerialAt(i));
    priorities_[position] = effect.priorities.values<double>()[i];
    weights_.Set(position, effect.weights[i]);
  }
}

Write ReplayBuffer::MakeWaiting(int64_t cost_bytes, WaitQueue& queue,
                                std::function<absl::Status(WritePlan&)> planner,
                                std::function<std::string(const ReplayCounters&)> awaited) {
  const auto leave = [this, &queue](const WritePlan& plan) {
    queue.Remove(plan.ticket());
    waiter_count_ = samplers_.size() + adders_.size();
  };
  Write write = MakeWrite(cost_bytes, [leave, planner = std::move(planner)](WritePlan& plan) {
    leave(plan);
    return planner(plan);
  });
  LetWait(
      write,
      [this, awaited = std::move(awaited)](WritePlan& plan) { return awaited(Planned(plan)); },
      leave);
  return write;
}

absl::Status ReplayBuffer::Wait(WaitQueue& queue, int64_t amount, WritePlan& plan) {
  if (plan.is_transaction() && !plan.pending(*this).empty()) return plan.ParkUntilChange(kNever);
  queue.Add(plan.ticket(), amount);
  ++waiter_count_;
  return plan.Park();
}

double ReplayBuffer::Owed(const ReplayCounters& counters) const {
  return spec_.samples_per_insert * static_cast<double>(counters.end) -
         static_cast<double>(counters.sampled);
}

int64_t ReplayBuffer::SamplesAllowed(const ReplayCounters& counters) const {
  if (counters.size() < spec_.min_size) return 0;
  if (spec_.samples_per_insert == 0) return kMaxItemsInCall;
  // A rate such as 0.1 is not exact in binary, and must not leave the last sample just out of
  // reach.
  return static_cast<int64_t>(std::clamp(Owed(counters) + 1e-6, 0.0, double{kMaxItemsInCall}));
}

bool ReplayBuffer::MayAdd(const ReplayCounters& counters) const {
  return Owed(counters) < spec_.most_owed();
}

std::optional<Ticket> ReplayBuffer::NextToWake(WritePlan& plan) {
  if (samplers_.size() + adders_.size() == 0) return std::nullopt;
  const ReplayCounters& counters = Planned(plan);
  if (const auto sampler = samplers_.Pop(SamplesAllowed(counters))) return sampler;
  return MayAdd(counters) ? adders_.Pop(0) : std::nullopt;
}

absl::StatusOr<Write> ReplayBuffer::Add(TensorList batch, const std::optional<Tensor>& priorities,
                                        std::function<void(int64_t, WritePlan&)> on_added) {
  TY_ASSIGN_OR_RETURN(const int64_t count, CheckBatch(batch));
  std::optional<Tensor> checked;
  if (priorities) {
    TY_ASSIGN_OR_RETURN(checked, CheckPriorities(*priorities, count));
  }
  int64_t cost = count * kTreeCostBytes;
  for (const Tensor& column : batch) cost += column.HeldBytes();
  auto planner = [this, count, checked, batch = std::move(batch),
                  on_added = std::move(on_added)](WritePlan& plan) {
    const ReplayCounters& before = Planned(plan);
    if (count > 0 && !MayAdd(before)) return Wait(adders_, 0, plan);
    auto effect = std::make_unique<ReplayEffect>(ReplayEffect::Type::kAdd);
    effect->first = before.end;
    effect->batch = batch;
    const double highest = before.max_priority > 0 ? before.max_priority : 1;
    TY_ASSIGN_OR_RETURN(effect->priorities,
                        checked ? *checked : CheckPriorities(Tensor::Scalar(highest), count));
    on_added(before.KeyOf(before.end), plan);
    return AddEffect(std::move(effect), plan);
  };
  return MakeWaiting(cost, adders_, std::move(planner), [this](const ReplayCounters& now) {
    return absl::StrFormat(
        "samplers to catch up: at %g samples_per_insert, %.0f samples are owed, and adding goes on "
        "below %.0f",
        spec_.samples_per_insert, Owed(now), spec_.most_owed());
  });
}

absl::StatusOr<Write> ReplayBuffer::UpdatePriorities(std::vector<int64_t> keys,
                                                     const Tensor& priorities) {
  TY_ASSIGN_OR_RETURN(const Tensor checked, CheckPriorities(priorities, std::ssize(keys)));
  const int64_t cost = std::ssize(keys) * kTreeCostBytes;
  return MakeWrite(cost, [this, checked, keys = std::move(keys)](WritePlan& plan) {
    const ReplayCounters& counters = Planned(plan);
    auto effect = std::make_unique<ReplayEffect>(ReplayEffect::Type::kUpdate);
    std::vector<double> kept;
    for (size_t i = 0; i < keys.size(); ++i) {
      const std::optional<int64_t> serial = counters.SerialOf(keys[i]);
      if (!serial) continue;
      effect->serials.push_back(*serial);
      kept.push_back(checked.values<double>()[i]);
    }
    effect->priorities = Tensor::Vector<double>(kept);
    return AddEffect(std::move(effect), plan);
  });
}

std::optional<Write> ReplayBuffer::VoidLeases() {
  return MakeWrite(0, [this](WritePlan& plan) {
    auto effect = std::make_unique<ReplayEffect>(ReplayEffect::Type::kCounters);
    ReplayCounters& counters = effect->counters = Planned(plan);
    // The clock is above every key that the abandoned history can have given.
    const int64_t key = std::max(counters.KeyOf(counters.end), absl::GetCurrentTimeNanos());
    counters.key_runs[counters.end] = key;
    return AddEffect(std::move(effect), plan);
  });
}

absl::StatusOr<ReplayBuffer::Items> ReplayBuffer::Scan(int64_t key, int64_t max_bytes,
                                                       const Allocator& allocator) const {
  const ReaderLock lock(mu_);
  const int64_t first = counters_.SerialFrom(key);
  Items items = {.buffer_size = counters_.size()};
  if (first < counters_.end) {
    TY_ASSIGN_OR_RETURN(items.batch,
                        Named(items_.Read(first, counters_.end, max_bytes, allocator)));
  }
  std::vector<int64_t> keys(items.batch.empty() ? 0 : items.batch[0].shape()[0]);
  std::vector<double> priorities(keys.size());
  for (int64_t i = 0; i < std::ssize(keys); ++i) {
    keys[i] = counters_.KeyOf(first + i);
    priorities[i] = priorities_[PositionOf(first + i)];
  }
  items.keys = Tensor::Vector<int64_t>(keys);
  items.numbers = Tensor::Vector<double>(priorities);
  return items;
}

ResourceInfo ReplayBuffer::Describe() const {
  const ReaderLock lock(mu_);
  ShapeList shapes;
  for (const Shape& shape : counters_.item_shapes) shapes.push_back({shape});
  ResourceInfo info = {.spec = spec_.ToAttrs(),
                       .size = counters_.size(),
                       .bytes = items_.bytes() + std::ssize(priorities_) * kPositionBytes,
                       .state = {{"added", counters_.end},
                                 {"shapes", std::move(shapes)},
                                 {"max_priority", counters_.max_priority},
                                 {"waiting", waiter_count_.load()}}};
  if (spec_.samples_per_insert > 0) info.state["sampled"] = counters_.sampled;
  return info;
}

absl::Status ReplayBuffer::CheckReplacement(const Resource& draft) const {
  return Named(CheckSameSpec(spec_.ToAttrs(), draft.Describe().spec));
}

}  // namespace tensoryard
