// What the two families of quantile ops share.
#pragma once

#include <cstdint>

#include "kernels/op_context.h"
#include "resources/quantiles/quantile_stream.h"

namespace tensoryard {

// Sorting or searching for one value takes about as long as copying this many bytes.
inline constexpr int64_t kSortCostBytes = 64;

ResourceManager::Factory StreamFactory(QuantileSpec spec);

// The input `num_buckets`.
absl::StatusOr<int64_t> BucketCount(const OpContext& ctx, const QuantileStream& stream,
                                    int64_t lowest);

absl::StatusOr<TensorList> CastAll(TensorList list, DType dtype, const Allocator& allocator);

// Fails for float64 boundaries that could be stored, but never read again.
absl::Status CheckBoundariesFit(const OpContext& ctx, const TensorList& boundaries);
// They are float32 or float64 vectors.
absl::Status CommitBoundaries(OpContext& ctx, QuantileStream& stream, const TensorList& boundaries);

// For the planner of a write that cannot give `result` twice. Fails if the reply has no room for
// it, and otherwise leaves it in `outputs` and in the receipt.
absl::Status KeepResult(OpContext& ctx, Value result, Outputs& outputs, WritePlan& plan);

}  // namespace tensoryard
