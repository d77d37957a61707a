// Turns a float64 summary into bucket boundaries.
#pragma once

#include <cstdint>

#include "resources/quantiles/summary.h"

namespace tensoryard {

// Returns the upper ends of `count` buckets as a float64 vector, or of one bucket for each row if
// the summary has fewer. A *heavy* value, one that would fill a bucket, gets a bucket to itself.
// The other values share the other buckets in equal weights.
absl::StatusOr<Tensor> BucketBoundaries(const Tensor& summary, int64_t count,
                                        const Allocator& allocator);

}  // namespace tensoryard
