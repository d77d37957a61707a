// The sketch that raw values go into: a stack of float64 summaries, each tagged with the number of
// values that it stands for.
//
// A *gap* is the most weight that can lie between two neighbouring rows of a summary, and a
// quantile is off by at most half a gap. A summary's *allowance* is the widest gap that it may
// have, as a share of its weight. The allowance rises with the logarithm of the tag, toward just
// under 2 epsilon. So a merge that doubles the tag raises the allowance, which lets rows be dropped
// from the merged summary. Neither the count nor the weights need be known ahead, and n values take
// O(log^3(n) / epsilon) rows at worst.
#pragma once

#include <cstdint>
#include <vector>

#include "resources/quantiles/summary.h"

namespace tensoryard::sketch {

// The summarized values that one call adds to one feature.
struct Batch {
  Level level;  // The tag counts the values, except NaNs and values of weight 0.
  int64_t nan_count = 0;
};

// Returns one batch for each column of `values`, a float32 or float64 matrix. `weights` has one
// weight for all rows or one for each. No weight may be negative, and their sum must be finite.
absl::StatusOr<std::vector<Batch>> Summarize(const Tensor& values, absl::Span<const double> weights,
                                             double epsilon, const Allocator& allocator);

// Returns the change to `levels` that adds `level`, whose gaps must be within the allowance for its
// tag.
absl::StatusOr<Restack> Push(const Levels& levels, Level level, double epsilon,
                             const Allocator& allocator);

// Pushes `levels` onto an empty stack, in an order that depends only on their contents.
absl::StatusOr<Levels> Settle(Levels levels, double epsilon, const Allocator& allocator);

// The index of the row that best stands for the value with the weight `rank` at or below it. `rows`
// may not be empty.
size_t RowAtRank(SummaryRows<double> rows, double rank);

// Estimates the lowest value that has the share `probability` of the weight at or below it. Exact
// if the summary is exact, and NaN if the summary is empty.
double Quantile(SummaryRows<double> rows, double probability);

// The most by which the rank of any Quantile is off, as a share of the weight.
double ErrorBound(SummaryRows<double> rows);

}  // namespace tensoryard::sketch
