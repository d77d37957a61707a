// Ops on strings.
#include "farmhash.h"
#include "kernels/stateless/stateless.h"

namespace tensoryard {
namespace {

absl::StatusOr<Tensor> HashToBuckets(const OpContext& ctx) {
  const Tensor& strings = ctx.input("input");
  const int64_t count = ctx.attr<int64_t>("num_buckets");
  if (strings.dtype() != DType::kString)
    return Invalid("input must be strings, got %s", strings.spec());
  if (count < 1) return Invalid("num_buckets must be at least 1, got %d", count);
  TY_ASSIGN_OR_RETURN(Tensor buckets,
                      Tensor::Allocate(DType::kInt64, strings.shape(), ctx.allocator()));
  int64_t* bucket = buckets.mutable_values<int64_t>().data();
  for (const absl::string_view text : strings.values<absl::string_view>())
    *bucket++ = static_cast<int64_t>(util::Fingerprint64(text.data(), text.size()) % count);
  return buckets;
}
TY_REGISTER_OP(StatelessOp("StringToHashBucketFast")
                   .Input("input")
                   .Attr("num_buckets", AttrType::kInt)
                   .Output("output")
                   .Doc("Each string's FarmHash fingerprint, modulo `num_buckets`."),
               Pure<HashToBuckets>);

}  // namespace
}  // namespace tensoryard
