// The arithmetic of TensorFlow 2.8's BoostedTrees quantile ops, to the bit.
#pragma once

#include <cstdint>

#include "resources/quantiles/summary.h"

namespace tensoryard::boosted_trees {

// Merges float32 summaries into a stack of levels as TensorFlow does. A level's tag is its height.
class Stacker {
 public:
  // `epsilon` must be between 0 and 1.
  Stacker(double epsilon, int64_t max_elements);

  // Returns the change to `levels` that adds `summary`, which must not be empty.
  absl::StatusOr<Restack> Push(const Levels& levels, Tensor summary,
                               const Allocator& allocator) const;

  int64_t block_size() const { return block_size_; }

 private:
  double epsilon_;
  int64_t block_size_ = 2;
};

// Builds the float32 summary of `values`. `weights` has one weight for all values or one for each,
// and no NaN. A value is left out if it is NaN, or if its weight is not positive.
absl::StatusOr<Tensor> Summarize(absl::Span<const float> values, absl::Span<const float> weights,
                                 double epsilon, const Allocator& allocator);

// Boundaries and EvenQuantiles return a float64 vector, which is empty for an empty summary.
// `count` must be 2 or more.

// At most `count` distinct values, including the lowest and the highest.
absl::StatusOr<Tensor> Boundaries(const Tensor& summary, int64_t count, const Allocator& allocator);
// Exactly `count` values, evenly spaced in rank from the lowest to the highest.
absl::StatusOr<Tensor> EvenQuantiles(const Tensor& summary, int64_t count,
                                     const Allocator& allocator);

}  // namespace tensoryard::boosted_trees
