// Weighted quantile summaries (Greenwald and Khanna's, with weights as in Chen and Guestrin's
// XGBoost paper), and the operations that sketch.h and boosted_trees.h share.
//
// A summary is a [n, 4] tensor of SummaryRows, sorted by value. T is float where TensorFlow's
// results are to be matched, and there the order of every operation matters. Otherwise T is double.
#pragma once

#include <cstdint>
#include <vector>

#include "absl/status/statusor.h"
#include "tensor/status.h"
#include "tensor/tensor.h"

namespace tensoryard {

template <typename T>
struct SummaryRow {
  // At least after() of the total weight lies at or below `value`, and at most before() below it.
  T after() const { return lo + weight; }
  T before() const { return hi - weight; }

  T value;
  T weight;
  // At least `lo` of the total weight lies below `value`, and at most `hi` at or below it.
  T lo;
  T hi;
};

template <typename T>
using SummaryRows = absl::Span<const SummaryRow<T>>;

// One summary in a stack of summaries. The last level of a stack holds the newest data.
struct Level {
  int64_t tag = 0;  // A height in boosted_trees.h, and a count of values in sketch.h.
  Tensor summary;
};
using Levels = std::vector<Level>;

// A change to a stack: keep the first `keep` levels, and push `level` on top of them.
struct Restack {
  void ApplyTo(Levels& levels) const {
    levels.resize(keep);
    levels.push_back(level);
  }

  size_t keep = 0;
  Level level;
};

// Views a summary as rows. An empty tensor of any dtype has no rows.
template <typename T>
SummaryRows<T> RowsOf(const Tensor& summary) {
  return absl::MakeConstSpan(reinterpret_cast<const SummaryRow<T>*>(summary.data()),
                             summary.size() / 4);
}

// The most weight that can lie strictly between two rows.
template <typename T>
T Gap(const SummaryRow<T>& low, const SummaryRow<T>& high) {
  return high.before() - low.after();
}

template <typename T>
T TotalWeight(SummaryRows<T> rows) {
  return rows.empty() ? 0 : rows.back().hi;
}

// Builds a summary. `fill` gets a pointer to room for `max_rows` rows, and returns the pointer just
// past the last row that it wrote.
template <typename T, typename Fill>
absl::StatusOr<Tensor> BuildSummary(int64_t max_rows, const Allocator& allocator, Fill fill) {
  TY_ASSIGN_OR_RETURN(Tensor summary,
                      Tensor::Allocate(DTypeOf<T>::kValue, {max_rows, 4}, allocator));
  auto* const first = reinterpret_cast<SummaryRow<T>*>(summary.mutable_data());
  const int64_t count = fill(first) - first;
  if (count == max_rows) return summary;
  return summary.Rows(0, count).Clone(allocator);
}

// The summary of both inputs together. Its relative error is at most the larger of theirs.
template <typename T>
absl::StatusOr<Tensor> Merge(const Tensor& first, const Tensor& second, const Allocator& allocator);

// Merges all the levels into one summary, starting with the newest.
template <typename T>
absl::StatusOr<Tensor> MergeAll(const Levels& levels, const Allocator& allocator);

// Fails unless `summary` is a [n, 4] tensor of T, with values in order and weights that are finite
// and not negative.
template <typename T>
absl::Status CheckSummary(const Tensor& summary);

}  // namespace tensoryard
