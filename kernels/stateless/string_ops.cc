// Ops on strings.
#include "base/text.h"
#include "farmhash.h"
#include "kernels/stateless/stateless.h"
#include "re2/re2.h"

namespace tensoryard {
namespace {

absl::Status CheckAreStrings(const Tensor& tensor) {
  if (tensor.dtype() == DType::kString) return absl::OkStatus();
  return Invalid("expected strings, got %s", tensor.spec());
}

absl::StatusOr<Tensor> HashToBuckets(const OpContext& ctx) {
  const Tensor& strings = ctx.input("input");
  const int64_t count = ctx.attr<int64_t>("num_buckets");
  TY_RETURN_IF_ERROR(CheckAreStrings(strings));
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

// TensorFlow's savers make the names of a checkpoint's files with the three ops below.

absl::StatusOr<Tensor> JoinStrings(const OpContext& ctx) {
  const TensorList& inputs = ctx.list_input("inputs");
  const auto& separator = ctx.attr<std::string>("separator");
  Shape shape;
  for (const Tensor& input : inputs) {
    TY_RETURN_IF_ERROR(CheckAreStrings(input));
    if (shape.empty()) shape = input.shape();
    if (input.rank() > 0 && input.shape() != shape)
      return Invalid("expected a scalar or the shape %s, got %s", ShapeString(shape), input.spec());
  }
  TY_ASSIGN_OR_RETURN(Tensor joined, Tensor::Zeros(DType::kString, shape, ctx.allocator()));
  double bytes = 0;
  for (const Tensor& input : inputs) {
    const int64_t repeats = input.rank() == 0 ? joined.size() : 1;
    bytes += static_cast<double>(repeats) *
             static_cast<double>(input.TextBytes() + input.size() * std::ssize(separator));
  }
  TY_ASSIGN_OR_RETURN(Tensor text,
                      Tensor::Allocate(DType::kUint8, {static_cast<int64_t>(std::min(bytes, 1e16))},
                                       ctx.scratch()));
  char* end = reinterpret_cast<char*>(text.mutable_data());
  for (int64_t i = 0; i < joined.size(); ++i) {
    TY_RETURN_IF_ERROR(CurrentWork::CheckWanted());
    const char* const start = end;
    for (const Tensor& input : inputs) {
      if (&input != &inputs.front()) end = std::ranges::copy(separator, end).out;
      end = std::ranges::copy(input.values<absl::string_view>()[input.rank() > 0 ? i : 0], end).out;
    }
    joined.mutable_values<absl::string_view>()[i] = {start, static_cast<size_t>(end - start)};
  }
  return std::move(joined).OwnText(ctx.allocator());
}
TY_REGISTER_OP(StatelessOp("StringJoin")
                   .ListInput("inputs")
                   .AttrOr("separator", std::string())
                   .Output("output")
                   .Doc("Joins the inputs' strings, element by element. A scalar is repeated."),
               Pure<JoinStrings, true>);

absl::StatusOr<Tensor> MatchStrings(const OpContext& ctx) {
  const Tensor& strings = ctx.input("input");
  TY_RETURN_IF_ERROR(CheckAreStrings(strings));
  RE2::Options options(RE2::Quiet);
  options.set_max_mem(256 << 10);  // This also bounds the time that a match takes for each byte.
  const RE2 pattern(ctx.attr<std::string>("pattern"), options);
  if (!pattern.ok()) return Invalid("pattern is not valid: %s", Quote(pattern.error()));
  TY_ASSIGN_OR_RETURN(Tensor matches,
                      Tensor::Allocate(DType::kBool, strings.shape(), ctx.allocator()));
  bool* match = matches.mutable_values<bool>().data();
  for (const absl::string_view text : strings.values<absl::string_view>()) {
    TY_RETURN_IF_ERROR(CurrentWork::CheckWanted());
    if (std::ssize(text) * pattern.ProgramSize() > int64_t{1} << 30)
      return absl::ResourceExhaustedError("a string is too long to be matched with this pattern");
    *match++ = RE2::FullMatch({text.data(), text.size()}, pattern);
  }
  return matches;
}
TY_REGISTER_OP(StatelessOp("StaticRegexFullMatch")
                   .Input("input")
                   .Attr("pattern", AttrType::kString)
                   .Output("output")
                   .Doc("Whether all of each string matches `pattern`, in RE2's syntax."),
               Pure<MatchStrings, true>);

absl::StatusOr<Tensor> NameShardFile(const OpContext& ctx) {
  const Tensor& base = ctx.input("basename");
  if (base.spec() != "string[]") return Invalid("basename must be string[], got %s", base.spec());
  TY_ASSIGN_OR_RETURN(const int64_t shard, ctx.IntegerInput("shard"));
  TY_ASSIGN_OR_RETURN(const int64_t count, ctx.IntegerInput("num_shards"));
  return TextScalar(
      absl::StrFormat("%s-%05d-of-%05d", base.values<absl::string_view>()[0], shard, count),
      ctx.allocator());
}
TY_REGISTER_OP(StatelessOp("ShardedFilename")
                   .Input("basename")
                   .Input("shard")
                   .Input("num_shards")
                   .Output("filename")
                   .Doc("The name of a part of a TensorFlow checkpoint. It touches no file."),
               Pure<NameShardFile>);

}  // namespace
}  // namespace tensoryard
