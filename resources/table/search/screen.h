// The vectorized part of a search, which rules out nearly all rows without scoring them exactly.
#pragma once

#include <cstdint>
#include <vector>

#include "absl/types/span.h"
#include "resources/table/search/neighbours.h"

namespace tensoryard {

// Estimates scores in float32, in whatever order of operations is fastest, and adds a bound on the
// rounding error. So it never rules out a row that could reach a query's cutoff, and results do not
// depend on the processor. Not thread-safe.
class Screen {
 public:
  static constexpr int64_t kRowsPerTile = 8;

  struct Hit {
    int32_t row;
    int32_t query;
  };

  // What the code for each instruction set reads.
  struct Queries {
    Metric metric;
    int64_t width;
    int64_t count;
    float error;  // Bounds the error of a dot product, as a share of the product of the norms.
    // With few queries, `elements` has them one after another. With many, it is transposed, and
    // each of its rows is padded to `stride`.
    bool are_transposed;
    int64_t stride;
    std::vector<float> elements;
    // Both have `stride` entries. A row is a hit unless its estimate is below the bar.
    std::vector<float> norms;
    std::vector<float> bars;
  };

  // `queries` has rows of `width`.
  Screen(Metric metric, absl::Span<const double> queries, int64_t width);

  // `cutoff` is as Neighbours gives it. At first a query has none.
  void SetCutoff(int64_t query, double cutoff);
  // Replaces `hits` by the pairs of one of `rows` and a query that need an exact score.
  void Run(absl::Span<const float* const> rows, std::vector<Hit>& hits) const;

 private:
  Queries queries_;
  std::vector<double> squared_norms_;
};

}  // namespace tensoryard
