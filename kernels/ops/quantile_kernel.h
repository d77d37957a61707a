// Helpers shared by TensorFlow's quantile ops (boosted_trees_ops.cc) and ours (quantile_ops.cc).
#pragma once

#include <cstdint>

#include "kernels/op_context.h"
#include "resources/quantiles/quantile_stream.h"

namespace tensoryard {

// Sorting or searching for one value takes about as long as copying this many bytes.
inline constexpr int64_t kSortCostBytes = 64;

ResourceManager::Factory StreamFactory(QuantileSpec spec);

// Returns the input `num_buckets`. Fails if it is below `lowest`, or too large for the stream.
absl::StatusOr<int64_t> BucketCount(const OpContext& ctx, const QuantileStream& stream,
                                    int64_t lowest);

absl::StatusOr<TensorList> CastAll(TensorList list, DType dtype, const Allocator& allocator);

// Fails if the float64 `boundaries` would not fit a reply, and so could be stored but never read.
absl::Status CheckBoundariesFit(const OpContext& ctx, const TensorList& boundaries);
// Sets the stream's boundaries, given as float32 or float64 vectors, and finishes the op.
absl::Status CommitBoundaries(OpContext& ctx, QuantileStream& stream, const TensorList& boundaries);

// For the planner of a write, such as a flush, that destroys the data behind `result`. Fails if the
// reply has no room for `result`. Otherwise stores it in `outputs`, and in the receipt for a retry.
absl::Status KeepResult(OpContext& ctx, Value result, Outputs& outputs, WritePlan& plan);

}  // namespace tensoryard
