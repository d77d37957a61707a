#include "resources/quantiles/quantile_stream.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>
#include <utility>

#include "base/text.h"
#include "resources/names.h"
#include "resources/quantiles/boosted_trees.h"
#include "resources/quantiles/stream_effect.h"
#include "tensor/arithmetic.h"
#include "wire/hash_slots.h"

namespace tensoryard {
namespace {

// Roughly the memory of a feature, a level and a part id, beyond their elements or text.
constexpr int64_t kFeatureBytes = 384;
constexpr int64_t kLevelBytes = 256;
constexpr int64_t kPartBytes = 64;

int64_t SpecBytes(const QuantileSpec& spec) {
  int64_t bytes = spec.features * kFeatureBytes;
  for (const std::string& name : spec.names) bytes += sizeof(std::string) + name.size();
  return bytes;
}

// Refuses `added` if the total weight would come near overflow. An overflow in a later merge could
// no longer be refused, and would lose the whole stack.
template <typename T>
absl::Status CheckWeightFits(const Levels& levels, const Tensor& added) {
  T heaviest = 0;
  for (const SummaryRow<T>& row : RowsOf<T>(added))
    heaviest = std::max({heaviest, row.after(), row.hi});
  double total = heaviest;
  for (const Level& level : levels) total += TotalWeight(RowsOf<T>(level.summary));
  constexpr double kLimit = std::numeric_limits<T>::max() / 8;
  if (total <= kLimit) return absl::OkStatus();
  return Invalid("a feature's weights may add up to %.2g, but would reach %.2g", kLimit, total);
}

template <typename T>
uint64_t SumOfRowHashes(const Tensor& values, absl::Span<const double> weights) {
  const auto cells = values.values<T>();
  const auto width = static_cast<size_t>(values.shape()[1]);
  uint64_t sum = 0;
  for (size_t row = 0; row * width < cells.size(); ++row) {
    uint64_t hash = MixBits(std::bit_cast<uint64_t>(weights[weights.size() == 1 ? 0 : row]) + 1);
    for (const double cell : cells.subspan(row * width, width))
      hash = MixBits(hash ^ (std::isnan(cell) ? 1 : std::bit_cast<uint64_t>(cell)));
    sum += hash;
  }
  return sum;
}

}  // namespace

uint64_t QuantileStream::FingerprintOf(const Tensor& values, absl::Span<const double> weights) {
  return values.dtype() == DType::kFloat32 ? SumOfRowHashes<float>(values, weights)
                                           : SumOfRowHashes<double>(values, weights);
}

absl::Status CheckEpsilon(double epsilon) {
  if (epsilon > 0 && epsilon < 1) return absl::OkStatus();
  return Invalid("epsilon must be between 0 and 1, got %g", epsilon);
}

absl::Status QuantileSpec::Check() const {
  TY_RETURN_IF_ERROR(CheckEpsilon(epsilon));
  if (features < 0 || features > kMaxFeatures) {
    return Invalid("a stream can have 0 to %d features, got %d", kMaxFeatures, features);
  }
  if (max_elements < 1) return Invalid("max_elements must be positive, got %d", max_elements);
  return names.empty() ? absl::OkStatus() : CheckLabels("feature", names, features);
}

Attrs QuantileSpec::ToAttrs() const {
  return {{"epsilon", epsilon},
          {"features", features},
          {"names", names},
          {"max_elements", max_elements}};
}

absl::StatusOr<Tensor> QuantileStream::Feature::Summary(const Allocator& allocator) const {
  return sketch.empty() ? MergeAll<float>(summaries, allocator) : WideSummary(allocator);
}

absl::StatusOr<Tensor> QuantileStream::Feature::WideSummary(const Allocator& allocator) const {
  Levels all;
  for (const Level& level : summaries) {
    TY_ASSIGN_OR_RETURN(all.emplace_back().summary,
                        Cast(level.summary, DType::kFloat64, allocator));
  }
  TY_ASSIGN_OR_RETURN(const Levels settled, sketch::Settle(sketch, epsilon, allocator));
  all.insert(all.end(), settled.begin(), settled.end());
  return MergeAll<double>(all, allocator);
}

int64_t QuantileStream::Feature::count() const {
  int64_t total = 0;
  for (const Level& level : sketch) total += level.tag;
  return total;
}

absl::StatusOr<std::shared_ptr<QuantileStream>> QuantileStream::Create(const Handle& handle,
                                                                       QuantileSpec spec,
                                                                       const Allocator& allocator) {
  TY_RETURN_IF_ERROR(spec.Check());
  TY_ASSIGN_OR_RETURN(Reservation memory, allocator.Reserve(SpecBytes(spec)));
  return std::shared_ptr<QuantileStream>(
      new QuantileStream(handle, std::move(spec), std::move(memory)));
}

QuantileStream::QuantileStream(const Handle& handle, QuantileSpec spec, Reservation memory)
    : Resource(handle),
      spec_(std::move(spec)),
      features_(spec_.features, Feature{.epsilon = spec_.epsilon}),
      overhead_(std::move(memory)) {}

std::vector<QuantileStream::Feature> QuantileStream::features() const {
  const ReaderLock lock(mu_);
  return features_;
}

TensorList QuantileStream::boundaries() const {
  const ReaderLock lock(mu_);
  TensorList all;
  for (const Feature& feature : features_) all.push_back(feature.boundaries);
  return all;
}

int64_t QuantileStream::Cost() const {
  const ReaderLock lock(mu_);
  return tensor_bytes_ + part_bytes_ + level_count_ * kLevelBytes + spec_.features * kFeatureBytes;
}

absl::Status QuantileStream::CheckFeatureCount(absl::string_view what, size_t count) const {
  if (count == features_.size()) return absl::OkStatus();
  return Reject("it has %d features, got %s for %d", spec_.features, what, count);
}

Write QuantileStream::MakeChange(int64_t cost_bytes, Fill fill) {
  return MakeWrite(cost_bytes, [this, fill = std::move(fill)](WritePlan& plan) {
    return PlanChange(fill, plan);
  });
}

absl::Status QuantileStream::PlanChange(const Fill& fill, WritePlan& plan) {
  std::shared_ptr<Resource> latest = shared_from_this();
  if (!plan.pending(*this).empty()) {
    if (!plan.is_transaction()) return plan.Postpone();
    TY_ASSIGN_OR_RETURN(latest, Preview(nullptr, plan));
  }
  auto effect = std::make_unique<StreamEffect>();
  TY_RETURN_IF_ERROR(Named(fill(static_cast<const QuantileStream&>(*latest), *effect, plan)));
  int64_t growth = std::ssize(effect->restacks) * kLevelBytes;
  for (const auto& [part, unused] : effect->parts) growth += kPartBytes + std::ssize(part);
  if (growth == 0 && !effect->empties && effect->nan_counts.empty() && effect->boundaries.empty() &&
      effect->fingerprint.value_or(fingerprint_) == fingerprint_) {
    return absl::OkStatus();
  }
  TY_ASSIGN_OR_RETURN(effect->room, Named(plan.allocator().Reserve(growth)));
  plan.Add(shared_from_this(), std::move(effect));
  return absl::OkStatus();
}

absl::StatusOr<Write> QuantileStream::AddSummaries(TensorList summaries) {
  TY_RETURN_IF_ERROR(CheckFeatureCount("summaries", summaries.size()));
  int64_t cost = Cost();
  for (const Tensor& summary : summaries) cost += summary.data_bytes();
  return MakeChange(cost, [this, summaries = std::move(summaries)](
                              const QuantileStream& latest, StreamEffect& effect, WritePlan& plan) {
    const boosted_trees::Stacker stacker(spec_.epsilon, spec_.max_elements);
    for (size_t i = 0; i < summaries.size(); ++i) {
      TY_RETURN_IF_ERROR(
          Annotate(CheckSummary<float>(summaries[i]), absl::StrFormat("feature %d", i)));
      if (summaries[i].size() == 0) continue;
      TY_RETURN_IF_ERROR(CurrentWork::CheckWanted());
      const Levels& levels = latest.features_[i].summaries;
      TY_RETURN_IF_ERROR(CheckWeightFits<float>(levels, summaries[i]));
      TY_ASSIGN_OR_RETURN(Restack restack, stacker.Push(levels, summaries[i], plan.allocator()));
      // Inconsistent input rows can merge into an invalid summary, which a restart would refuse to
      // load.
      TY_RETURN_IF_ERROR(CheckSummary<float>(restack.level.summary));
      effect.restacks.emplace_back(i, std::move(restack));
    }
    return absl::OkStatus();
  });
}

absl::StatusOr<std::vector<Restack>> QuantileStream::PlanRestacks(
    const Levels& sketch, const Level& level, bool is_part, const Allocator& allocator) const {
  TY_ASSIGN_OR_RETURN(Restack restack,
                      sketch::Push(is_part ? Levels() : sketch, level, spec_.epsilon, allocator));
  if (!is_part) return std::vector{restack};
  int64_t bytes = kLevelBytes + restack.level.summary.data_bytes();
  for (const Level& held : sketch) bytes += kLevelBytes + held.summary.data_bytes();
  restack.keep = sketch.size();
  if (sketch.size() < kMaxUnmergedParts && bytes <= kMaxUnmergedBytes / spec_.features)
    return std::vector{restack};

  Levels all = sketch;
  restack.ApplyTo(all);
  TY_ASSIGN_OR_RETURN(all, sketch::Settle(std::move(all), spec_.epsilon, allocator));
  std::vector<Restack> restacks;
  for (Level& settled : all) restacks.push_back({restacks.size(), std::move(settled)});
  return restacks;
}

absl::StatusOr<Write> QuantileStream::Add(Rows rows, std::optional<std::string> part,
                                          std::function<void(bool, WritePlan&)> on_planned) {
  TY_RETURN_IF_ERROR(CheckFeatureCount("values", rows.batches.size()));
  if (part && part->size() > kMaxPartBytes) {
    return Reject("a part id may have %d bytes, got %d", kMaxPartBytes, part->size());
  }
  int64_t cost = Cost();
  for (const sketch::Batch& batch : rows.batches) cost += batch.level.summary.data_bytes();
  return MakeChange(cost, [this, rows = std::move(rows), part = std::move(part),
                           on_planned = std::move(on_planned)](
                              const QuantileStream& latest, StreamEffect& effect, WritePlan& plan) {
    const auto earlier = part ? latest.parts_.find(*part) : latest.parts_.end();
    const bool counts = earlier == latest.parts_.end();
    const uint64_t fingerprint = rows.fingerprint | 1;
    if (!counts && earlier->second != 0 && earlier->second != fingerprint) {
      return Error(absl::StatusCode::kAlreadyExists,
                   "part %s has been counted with other rows; give these an id of their own, or "
                   "end each round with a flush that has forget_parts",
                   Quote(*part));
    }
    on_planned(counts, plan);
    if (!counts) return absl::OkStatus();
    if (part) effect.parts.emplace_back(*part, fingerprint);
    effect.fingerprint = latest.fingerprint_ + rows.fingerprint;
    for (size_t i = 0; i < rows.batches.size(); ++i) {
      const auto& [level, nan_count] = rows.batches[i];
      const Feature& feature = latest.features_[i];
      if (feature.count() + level.tag > kMaxValueCount ||
          feature.nan_count + nan_count > kMaxValueCount) {
        return Invalid("a feature can take %d values between flushes", kMaxValueCount);
      }
      if (nan_count > 0) effect.nan_counts.emplace_back(i, feature.nan_count + nan_count);
      if (level.summary.size() == 0) continue;
      TY_RETURN_IF_ERROR(CurrentWork::CheckWanted());
      TY_RETURN_IF_ERROR(CheckWeightFits<double>(feature.sketch, level.summary));
      TY_ASSIGN_OR_RETURN(std::vector<Restack> restacks,
                          PlanRestacks(feature.sketch, level, part.has_value(), plan.allocator()));
      for (Restack& restack : restacks) {
        TY_RETURN_IF_ERROR(CheckSummary<double>(restack.level.summary));
        effect.restacks.emplace_back(i, std::move(restack));
      }
    }
    return absl::OkStatus();
  });
}

absl::StatusOr<QuantileStream::Rows> QuantileStream::RowsFrom(const QuantileStream& source,
                                                              const Allocator& allocator) const {
  if (source.spec_.epsilon > spec_.epsilon) {
    return Reject("its epsilon is %g, so it cannot take a stream with %g", spec_.epsilon,
                  source.spec_.epsilon);
  }
  Rows rows;
  std::vector<Feature> features;
  {
    const ReaderLock lock(source.mu_);
    features = source.features_;
    rows.fingerprint = source.fingerprint_;
  }
  for (const Feature& feature : features) {
    // TensorFlow's summaries have no count of values, which the sketch needs to thin them.
    if (!feature.summaries.empty()) {
      return source.Reject("only raw values can be merged, and it holds TensorFlow's summaries");
    }
    TY_ASSIGN_OR_RETURN(Tensor summary, Named(feature.WideSummary(allocator)));
    rows.batches.push_back({{feature.count(), std::move(summary)}, feature.nan_count});
  }
  return rows;
}

Write QuantileStream::Flush(BoundaryFinder find, FlushHook hook, int64_t extra_cost,
                            bool forgets_parts) {
  return MakeChange(
      Cost() + extra_cost,
      [forgets_parts, find = std::move(find), hook = std::move(hook)](
          const QuantileStream& latest, StreamEffect& effect, WritePlan& plan) {
        effect.empties = true;
        effect.forgets_parts = forgets_parts;
        TensorList found;
        for (size_t i = 0; i < latest.features_.size() && find != nullptr; ++i) {
          TY_RETURN_IF_ERROR(CurrentWork::CheckWanted());
          TY_ASSIGN_OR_RETURN(found.emplace_back(), find(latest.features_[i], plan.allocator()));
          effect.boundaries.emplace_back(i, found.back());
        }
        return hook != nullptr ? hook(latest.features_, found, plan) : absl::OkStatus();
      });
}

absl::StatusOr<Write> QuantileStream::SetBoundaries(TensorList boundaries) {
  if (boundaries.size() > features_.size())
    return CheckFeatureCount("boundaries", boundaries.size());
  int64_t cost = 0;
  for (const Tensor& vector : boundaries) cost += vector.data_bytes();
  return MakeChange(cost, [boundaries = std::move(boundaries)](const QuantileStream&,
                                                               StreamEffect& effect, WritePlan&) {
    for (size_t i = 0; i < boundaries.size(); ++i) effect.boundaries.emplace_back(i, boundaries[i]);
    return absl::OkStatus();
  });
}

void QuantileStream::Apply(Effect& any) {
  auto& effect = static_cast<StreamEffect&>(any);
  const auto drop_levels = [this](Levels& levels, size_t keep) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_) {
    for (; levels.size() > keep; levels.pop_back()) {
      tensor_bytes_ -= levels.back().summary.data_bytes();
      summary_rows_ -= levels.back().summary.shape()[0];
      --level_count_;
    }
  };
  if (effect.empties) {
    for (Feature& feature : features_) {
      drop_levels(feature.summaries, 0);
      drop_levels(feature.sketch, 0);
      feature.nan_count = 0;
    }
    fingerprint_ = 0;
  }
  if (effect.forgets_parts) {
    parts_.clear();
    part_bytes_ = 0;
  }
  fingerprint_ = effect.fingerprint.value_or(fingerprint_);
  for (const auto& [index, restack] : effect.restacks) {
    const Tensor& summary = restack.level.summary;
    Levels& levels =
        summary.dtype() == DType::kFloat32 ? features_[index].summaries : features_[index].sketch;
    drop_levels(levels, restack.keep);
    levels.push_back(restack.level);
    tensor_bytes_ += summary.data_bytes();
    summary_rows_ += summary.shape()[0];
    ++level_count_;
  }
  for (const auto& [index, count] : effect.nan_counts) features_[index].nan_count = count;
  for (auto& [index, vector] : effect.boundaries) {
    tensor_bytes_ += vector.data_bytes() - features_[index].boundaries.data_bytes();
    std::swap(features_[index].boundaries, vector);
  }
  for (const auto& part : effect.parts) {
    if (parts_.insert(part).second) part_bytes_ += kPartBytes + std::ssize(part.first);
  }
  overhead_.Resize(SpecBytes(spec_) + level_count_ * kLevelBytes + part_bytes_);
}

ResourceInfo QuantileStream::Describe() const {
  const int64_t bytes = Cost();
  const ReaderLock lock(mu_);
  return {.spec = spec_.ToAttrs(),
          .size = features_.empty() ? 0 : features_.front().count() + features_.front().nan_count,
          .bytes = bytes,
          .state = {{"parts", std::ssize(parts_)}, {"summary_rows", summary_rows_}}};
}

absl::Status QuantileStream::CheckReplacement(const Resource& draft) const {
  return Named(
      CheckSameSpec(spec_.ToAttrs(), static_cast<const QuantileStream&>(draft).spec_.ToAttrs()));
}

}  // namespace tensoryard
