#include "kernels/ops/quantile_kernel.h"
#include "tensor/arithmetic.h"

#include <algorithm>
#include <utility>

namespace tensoryard {

ResourceManager::Factory StreamFactory(QuantileSpec spec) {
  return [spec = std::move(spec)](const Handle& handle, WritePlan& plan) {
    return Annotate(QuantileStream::Create(handle, spec, plan.allocator()), handle.ToString());
  };
}

absl::StatusOr<int64_t> BucketCount(const OpContext& ctx, const QuantileStream& stream,
                                    int64_t lowest) {
  constexpr int64_t kMaxBuckets = 1 << 20;
  constexpr int64_t kMaxBucketsInAll = 1 << 27;
  TY_ASSIGN_OR_RETURN(const int64_t count, stream.Named(ctx.IntegerInput("num_buckets")));
  const int64_t highest =
      std::min(kMaxBuckets, kMaxBucketsInAll / std::max<int64_t>(1, stream.spec().features));
  if (count >= lowest && count <= highest) return count;
  return stream.Reject("num_buckets must be %d to %d, got %d", lowest, highest, count);
}

absl::StatusOr<TensorList> CastAll(TensorList list, DType dtype, const Allocator& allocator) {
  for (Tensor& tensor : list) {
    TY_ASSIGN_OR_RETURN(tensor, Cast(tensor, dtype, allocator));
  }
  return list;
}

absl::Status CheckBoundariesFit(const OpContext& ctx, const TensorList& boundaries) {
  int64_t bytes = 16 << 10;
  for (const Tensor& vector : boundaries) bytes += vector.data_bytes() + 80;
  if (bytes <= ctx.max_message_bytes()) return absl::OkStatus();
  return MessageTooLarge("reply that reads these boundaries", bytes, ctx.max_message_bytes());
}

absl::Status CommitBoundaries(OpContext& ctx, QuantileStream& stream,
                              const TensorList& boundaries) {
  TY_ASSIGN_OR_RETURN(TensorList wide,
                      stream.Named(CastAll(boundaries, DType::kFloat64, ctx.scratch())));
  TY_RETURN_IF_ERROR(stream.Named(CheckBoundariesFit(ctx, wide)));
  return ctx.Commit(stream.SetBoundaries(std::move(wide)));
}

absl::Status KeepResult(OpContext& ctx, Value result, Outputs& outputs, WritePlan& plan) {
  const ReplyRoom room = ctx.reply_room();
  if (const int64_t bytes = room.bytes_of(result); bytes > room.bytes) {
    return MessageTooLarge("reply", ctx.max_message_bytes() - room.bytes + bytes,
                           ctx.max_message_bytes());
  }
  outputs = {std::move(result)};
  ctx.MustDeliver();
  plan.SetResult(outputs);
  return absl::OkStatus();
}

}  // namespace tensoryard
