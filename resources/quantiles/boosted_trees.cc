#include "resources/quantiles/boosted_trees.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "absl/container/btree_set.h"

namespace tensoryard::boosted_trees {
namespace {

// Thins a summary toward `size` rows, but never opens a gap of more than `error` or 1/size of the
// weight.
template <typename T>
absl::StatusOr<Tensor> Compress(const Tensor& summary, int64_t size, double error,
                                const Allocator& allocator) {
  const SummaryRows<T> rows = RowsOf<T>(summary);
  const int64_t count = std::ssize(rows);
  if (count <= size) return summary;
  const double limit = TotalWeight(rows) * std::max(1 / static_cast<double>(size), error);
  return BuildSummary<T>(count, allocator, [&](SummaryRow<T>* out) {
    *out++ = rows[0];
    // Spreads the kept rows evenly: skipping a row costs `size`, and keeping one earns `count`.
    int64_t spent = 0;
    for (int64_t kept = 0; kept + 1 < count; spent -= count) {
      int64_t next = kept + 1;
      for (; next < count && spent < count && Gap(rows[kept], rows[next]) <= limit; ++next)
        spent += size;
      kept = std::max(kept + 1, next - 1);
      *out++ = rows[kept];
    }
    return out;
  });
}

struct Sample {
  float value;
  float weight;
};

absl::StatusOr<Tensor> ExactSummary(std::vector<Sample>& samples, const Allocator& allocator) {
  // An unstable sort, as in TensorFlow: the order of equal values decides how the sum of their
  // weights rounds.
  std::sort(samples.begin(), samples.end(),
            [](const Sample& a, const Sample& b) { return a.value < b.value; });
  return BuildSummary<float>(std::ssize(samples), allocator, [&](SummaryRow<float>* out) {
    float passed = 0;
    for (auto next = samples.begin(); next != samples.end();) {
      Sample run = *next++;
      for (; next != samples.end() && next->value == run.value; ++next) run.weight += next->weight;
      *out++ = {run.value, run.weight, passed, passed + run.weight};
      passed += run.weight;
    }
    return out;
  });
}

template <typename T>
double RelativeError(SummaryRows<T> rows) {
  T widest = 0;
  for (size_t i = 1; i < rows.size(); ++i) {
    widest =
        std::max({widest, rows[i].hi - rows[i].lo - rows[i].weight, Gap(rows[i - 1], rows[i])});
  }
  return static_cast<double>(widest) / TotalWeight(rows);
}

// Repeatedly drops the inner row whose removal opens the smallest gap, until at most `count` rows
// are left, and returns their values.
template <typename T>
std::vector<double> KeepMostTelling(SummaryRows<T> rows, size_t count) {
  const size_t last = rows.size() - 1;
  std::vector<std::pair<size_t, size_t>> neighbours(rows.size());
  const auto loss = [&](size_t i) {
    return std::pair(Gap(rows[neighbours[i].first], rows[neighbours[i].second]), i);
  };
  absl::btree_set<std::pair<T, size_t>> inner;
  for (size_t i = 0; i <= last; ++i) {
    neighbours[i] = {i - 1, i + 1};
    if (i != 0 && i != last) inner.insert(loss(i));
  }
  while (inner.size() + 2 > count) {
    const auto [low, high] = neighbours[inner.extract(inner.begin()).value().second];
    if (low != 0) inner.erase(loss(low));
    if (high != last) inner.erase(loss(high));
    neighbours[low].second = high;
    neighbours[high].first = low;
    if (low != 0) inner.insert(loss(low));
    if (high != last) inner.insert(loss(high));
  }
  std::vector<double> values;
  for (size_t i = 0; i <= last; i = neighbours[i].second) values.push_back(rows[i].value);
  return values;
}

template <typename T>
absl::StatusOr<Tensor> BoundariesOf(const Tensor& summary, int64_t count,
                                    const Allocator& allocator) {
  const auto error =
      static_cast<float>(RelativeError(RowsOf<T>(summary)) + 1 / static_cast<double>(count));
  TY_ASSIGN_OR_RETURN(const Tensor thinned, Compress<T>(summary, count, error, allocator));
  TY_ASSIGN_OR_RETURN(const Reservation scratch, allocator.Reserve(16 * thinned.size()));
  std::vector<double> values = KeepMostTelling(RowsOf<T>(thinned), count);
  values.erase(std::unique(values.begin(), values.end()), values.end());
  return Tensor::Vector<double>(values).Clone(allocator);
}

template <typename T>
void FillEvenQuantiles(SummaryRows<T> rows, absl::Span<double> out) {
  size_t i = 0;
  for (size_t step = 0; step < out.size(); ++step) {
    const T twice_rank =
        2 * (static_cast<T>(step) * TotalWeight(rows) / static_cast<T>(out.size() - 1));
    while (i + 1 < rows.size() && twice_rank >= rows[i + 1].lo + rows[i + 1].hi) ++i;
    const bool stays = i + 1 == rows.size() || twice_rank < rows[i].after() + rows[i + 1].before();
    out[step] = rows[stays ? i : i + 1].value;
  }
}

}  // namespace

Stacker::Stacker(double epsilon, int64_t max_elements) : epsilon_(epsilon) {
  constexpr double kBeyondAnySummary = 0x1p61;
  for (int height = 1; (__int128_t{block_size_} << height) < max_elements; ++height) {
    block_size_ =
        static_cast<int64_t>(std::min(std::ceil(height / epsilon), kBeyondAnySummary)) + 1;
  }
}

absl::StatusOr<Restack> Stacker::Push(const Levels& levels, Tensor summary,
                                      const Allocator& allocator) const {
  size_t keep = levels.size();
  for (int64_t height = 0;; ++height) {
    TY_ASSIGN_OR_RETURN(summary, Compress<float>(summary, block_size_, epsilon_, allocator));
    const bool is_taken = keep > 0 && levels[keep - 1].tag == height;
    if (is_taken) {
      TY_ASSIGN_OR_RETURN(summary, Merge<float>(summary, levels[--keep].summary, allocator));
    }
    if (!is_taken || summary.shape()[0] <= block_size_ + 1)
      return Restack{keep, {height, std::move(summary)}};
  }
}

absl::StatusOr<Tensor> Summarize(absl::Span<const float> values, absl::Span<const float> weights,
                                 double epsilon, const Allocator& allocator) {
  const int64_t max_elements = std::ssize(values) + 1;
  const Stacker stacker(epsilon, max_elements);
  const int64_t batch_size = std::min(2 * stacker.block_size(), max_elements);
  TY_ASSIGN_OR_RETURN(const Reservation scratch, allocator.Reserve(batch_size * sizeof(Sample)));
  std::vector<Sample> batch;
  batch.reserve(batch_size);
  Levels levels;
  for (size_t i = 0; i < values.size(); ++i) {
    const float weight = weights[weights.size() == 1 ? 0 : i];
    if (weight > 0 && !std::isnan(values[i])) batch.push_back({values[i], weight});
    if (batch.empty() || (std::ssize(batch) < batch_size && i + 1 < values.size())) continue;
    TY_ASSIGN_OR_RETURN(Tensor exact, ExactSummary(batch, allocator));
    TY_ASSIGN_OR_RETURN(const Restack restack, stacker.Push(levels, std::move(exact), allocator));
    restack.ApplyTo(levels);
    batch.clear();
  }
  return MergeAll<float>(levels, allocator);
}

absl::StatusOr<Tensor> Boundaries(const Tensor& summary, int64_t count,
                                  const Allocator& allocator) {
  if (summary.size() == 0) return Tensor::Vector<double>({});
  return summary.dtype() == DType::kFloat32 ? BoundariesOf<float>(summary, count, allocator)
                                            : BoundariesOf<double>(summary, count, allocator);
}

absl::StatusOr<Tensor> EvenQuantiles(const Tensor& summary, int64_t count,
                                     const Allocator& allocator) {
  const int64_t length = summary.size() == 0 ? 0 : count;
  TY_ASSIGN_OR_RETURN(Tensor quantiles, Tensor::Allocate(DType::kFloat64, {length}, allocator));
  if (summary.dtype() == DType::kFloat32) {
    FillEvenQuantiles(RowsOf<float>(summary), quantiles.mutable_values<double>());
  } else {
    FillEvenQuantiles(RowsOf<double>(summary), quantiles.mutable_values<double>());
  }
  return quantiles;
}

}  // namespace tensoryard::boosted_trees
