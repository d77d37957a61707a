// TensorFlow 2.8's quantile ops.
#include <algorithm>
#include <cmath>
#include <utility>

#include "kernels/ops/quantile_kernel.h"
#include "resources/names.h"
#include "resources/quantiles/boosted_trees.h"
#include "tensor/arithmetic.h"

namespace tensoryard {
namespace {

constexpr char kHandle[] = "quantile_stream_resource_handle";

OpDef StreamOp(const std::string& name) {
  return OpDef(name).Writes(kHandle, QuantileStream::kKind);
}

absl::Status CheckFloats(absl::string_view name, const Tensor& tensor) {
  if (tensor.dtype() == DType::kFloat32) return absl::OkStatus();
  return Invalid("%s must be float32, got %s", name, tensor.spec());
}

absl::Status CheckVectors(const TensorList& boundaries) {
  for (const Tensor& vector : boundaries) {
    if (vector.dtype() == DType::kFloat32 && vector.rank() == 1) continue;
    return Invalid("bucket_boundaries must be float32 vectors, got %s", vector.spec());
  }
  return absl::OkStatus();
}

absl::StatusOr<double> Epsilon(const OpContext& ctx) {
  const Tensor& epsilon = ctx.input("epsilon");
  if (epsilon.dtype() != DType::kFloat32 || epsilon.rank() != 0) {
    return Invalid("epsilon must be a float32 scalar, got %s", epsilon.spec());
  }
  TY_RETURN_IF_ERROR(CheckEpsilon(epsilon.values<float>()[0]));
  return epsilon.values<float>()[0];
}

TY_REGISTER_OP(OpDef("BoostedTreesQuantileStreamResourceHandleOp")
                   .NameAttrs()
                   .ResourceOutput("resource", QuantileStream::kKind)
                   .Doc("Spells a quantile stream's name. It creates nothing."),
               ReturnHandle);

TY_REGISTER_OP(OpDef("IsBoostedTreesQuantileStreamResourceInitialized")
                   .Reads(kHandle, QuantileStream::kKind)
                   .Output("is_initialized")
                   .Doc("Whether the quantile stream exists."),
               ReturnWhetherExists);

absl::Status Create(OpContext& ctx) {
  TY_ASSIGN_OR_RETURN(const Handle handle, Canonical(ctx.handle(kHandle), QuantileStream::kKind));
  QuantileSpec spec = {.max_elements = ctx.attr<int64_t>("max_elements")};
  TY_ASSIGN_OR_RETURN(spec.epsilon, Annotate(Epsilon(ctx), handle.ToString()));
  TY_ASSIGN_OR_RETURN(spec.features, Annotate(ctx.IntegerInput("num_streams"), handle.ToString()));
  TY_RETURN_IF_ERROR(Annotate(spec.Check(), handle.ToString()));
  const auto finish = [&ctx](const absl::StatusOr<ResourceManager::Opened>& opened) {
    ctx.Finish(opened.ok() ? absl::StatusOr<Outputs>(Outputs{}) : opened.status());
  };
  ctx.manager().FindOrCreate(handle, StreamFactory(std::move(spec)), ctx.origin(), finish);
  return absl::OkStatus();
}
TY_REGISTER_OP(StreamOp("BoostedTreesCreateQuantileStreamResource")
                   .Input("epsilon", DType::kFloat32)
                   .Input("num_streams", DType::kInt64)
                   .AttrOr("max_elements", QuantileSpec::kDefaultMaxElements)
                   .Doc("Creates a quantile stream for `num_streams` features, unless it exists."),
               Create);

absl::Status MakeSummaries(OpContext& ctx) {
  TY_ASSIGN_OR_RETURN(const double epsilon, Epsilon(ctx));
  const TensorList& features = ctx.list_input("float_values");
  const Tensor& weights = ctx.input("example_weights");
  TY_RETURN_IF_ERROR(CheckFloats("example_weights", weights));
  int64_t count = weights.size();
  for (const Tensor& values : features) {
    TY_RETURN_IF_ERROR(CheckFloats("float_values", values));
    if (weights.size() != 1 && weights.size() != values.size()) {
      return Invalid(
          "example_weights must be one weight, or one for each of a feature's %d values; got %s",
          values.size(), weights.spec());
    }
    count += values.size() + 16;
  }
  return ctx.Compute(count * kSortCostBytes, [&, epsilon]() -> absl::StatusOr<Outputs> {
    for (const float weight : weights.values<float>()) {
      if (!(weight < INFINITY)) return Invalid("example_weights must be finite, got %g", weight);
    }
    TensorList summaries;
    for (const Tensor& values : features) {
      TY_RETURN_IF_ERROR(CurrentWork::CheckWanted());
      TY_ASSIGN_OR_RETURN(summaries.emplace_back(),
                          boosted_trees::Summarize(values.values<float>(), weights.values<float>(),
                                                   epsilon, ctx.scratch()));
      TY_RETURN_IF_ERROR(CheckSummary<float>(summaries.back()));
    }
    return Outputs{std::move(summaries)};
  });
}
TY_REGISTER_OP(OpDef("BoostedTreesMakeQuantileSummaries")
                   .ListInput("float_values", DType::kFloat32)
                   .Input("example_weights", DType::kFloat32)
                   .Input("epsilon", DType::kFloat32)
                   .ListOutput("summaries")
                   .Doc("One summary for each feature, as rows of value, weight, lowest rank and "
                        "highest rank. There is one weight, or one for each value. NaNs, and "
                        "values whose weight is not positive, are left out."),
               MakeSummaries);

absl::Status AddSummaries(OpContext& ctx) {
  TY_ASSIGN_OR_RETURN(const auto stream, ctx.resource<QuantileStream>(kHandle));
  return ctx.Commit(stream->AddSummaries(ctx.list_input("summaries")));
}
TY_REGISTER_OP(StreamOp("BoostedTreesQuantileStreamResourceAddSummaries")
                   .ListInput("summaries", DType::kFloat32)
                   .Doc("Adds one summary to each feature."),
               AddSummaries);

absl::Status FlushStream(OpContext& ctx) {
  TY_ASSIGN_OR_RETURN(const auto stream, ctx.resource<QuantileStream>(kHandle));
  TY_ASSIGN_OR_RETURN(const int64_t count, BucketCount(ctx, *stream, /*lowest=*/2));
  const auto pick = ctx.attr<bool>("generate_quantiles") ? boosted_trees::EvenQuantiles
                                                         : boosted_trees::Boundaries;
  const auto find = [pick, count](const QuantileStream::Feature& feature,
                                  const Allocator& allocator) -> absl::StatusOr<Tensor> {
    TY_ASSIGN_OR_RETURN(const Tensor summary, feature.Summary(allocator));
    return pick(summary, count, allocator);
  };
  auto check = [&ctx](auto, const TensorList& found, WritePlan&) {
    return CheckBoundariesFit(ctx, found);
  };
  return ctx.Commit(
      stream->Flush(find, std::move(check), count * stream->spec().features * kSortCostBytes));
}
TY_REGISTER_OP(StreamOp("BoostedTreesQuantileStreamResourceFlush")
                   .Input("num_buckets", DType::kInt64)
                   .AttrOr("generate_quantiles", false)
                   .Doc("Empties the stream, and gives each feature up to `num_buckets` distinct "
                        "boundaries, from its lowest value to its highest. With "
                        "`generate_quantiles` they are exactly that many, evenly spaced in rank."),
               FlushStream);

absl::Status FlushSummaries(OpContext& ctx) {
  TY_ASSIGN_OR_RETURN(const auto stream, ctx.resource<QuantileStream>(kHandle));
  const int64_t count = ctx.attr<int64_t>("num_features");
  if (count < 0 || count > stream->spec().features) {
    return stream->Reject("it has %d features, but num_features is %d", stream->spec().features,
                          count);
  }
  auto outputs = std::make_shared<Outputs>();
  auto collect = [&ctx, outputs, count](absl::Span<const QuantileStream::Feature> features,
                                        const TensorList&, WritePlan& plan) {
    TensorList summaries;
    for (const QuantileStream::Feature& feature : features.first(count)) {
      TY_ASSIGN_OR_RETURN(const Tensor summary, feature.Summary(plan.allocator()));
      TY_ASSIGN_OR_RETURN(summaries.emplace_back(),
                          Cast(summary, DType::kFloat32, plan.allocator()));
    }
    return KeepResult(ctx, {std::move(summaries)}, *outputs, plan);
  };
  return ctx.Commit(stream->Flush(nullptr, std::move(collect), 0), outputs);
}
TY_REGISTER_OP(StreamOp("BoostedTreesFlushQuantileSummaries")
                   .Attr("num_features", AttrType::kInt)
                   .ListOutput("summaries")
                   .Doc("Gives the summaries of the first `num_features` features, and empties the "
                        "stream. The boundaries stay."),
               FlushSummaries);

absl::Status GetBoundaries(OpContext& ctx) {
  TY_ASSIGN_OR_RETURN(const auto stream, ctx.resource<QuantileStream>(kHandle));
  if (const int64_t count = ctx.attr<int64_t>("num_features"); count != stream->spec().features) {
    return stream->Reject("it has %d features, but num_features is %d", stream->spec().features,
                          count);
  }
  return ctx.Compute(stream->Cost(), [&ctx, stream]() -> absl::StatusOr<Outputs> {
    TY_ASSIGN_OR_RETURN(TensorList narrow,
                        CastAll(stream->boundaries(), DType::kFloat32, ctx.allocator()));
    return Outputs{std::move(narrow)};
  });
}
TY_REGISTER_OP(OpDef("BoostedTreesQuantileStreamResourceGetBucketBoundaries")
                   .Reads(kHandle, QuantileStream::kKind)
                   .Attr("num_features", AttrType::kInt)
                   .ListOutput("bucket_boundaries")
                   .Doc("Each feature's boundaries, as float32. They are empty at first."),
               GetBoundaries);

absl::Status Deserialize(OpContext& ctx) {
  TY_ASSIGN_OR_RETURN(const auto stream, ctx.resource<QuantileStream>(kHandle));
  const TensorList& boundaries = ctx.list_input("bucket_boundaries");
  TY_RETURN_IF_ERROR(stream->Named(CheckVectors(boundaries)));
  return CommitBoundaries(ctx, *stream, boundaries);
}
TY_REGISTER_OP(StreamOp("BoostedTreesQuantileStreamResourceDeserialize")
                   .ListInput("bucket_boundaries", DType::kFloat32)
                   .Doc("Sets the boundaries of the first features, whatever their order. The "
                        "summaries stay, and the next flush replaces what this has set."),
               Deserialize);

absl::Status Bucketize(OpContext& ctx) {
  const TensorList& features = ctx.list_input("float_values");
  const TensorList& boundaries = ctx.list_input("bucket_boundaries");
  TY_RETURN_IF_ERROR(CheckVectors(boundaries));
  if (features.size() != boundaries.size()) {
    return Invalid("float_values has %d features, but bucket_boundaries has %d", features.size(),
                   boundaries.size());
  }
  int64_t count = 0;
  for (const Tensor& values : features) {
    if (values.dtype() != DType::kFloat32 || values.rank() == 0 || values.rank() > 2 ||
        values.size() != values.shape()[0]) {
      return Invalid("float_values must be float32[n] or float32[n,1], got %s", values.spec());
    }
    count += values.size() + 16;
  }
  return ctx.Compute(count * kSortCostBytes, [&]() -> absl::StatusOr<Outputs> {
    TensorList buckets(features.size());
    for (size_t i = 0; i < features.size(); ++i) {
      TY_ASSIGN_OR_RETURN(buckets[i],
                          Tensor::Zeros(DType::kInt32, {features[i].size()}, ctx.allocator()));
      const auto ends = boundaries[i].values<float>();
      if (ends.empty()) continue;
      std::ranges::transform(
          features[i].values<float>(), buckets[i].mutable_values<int32_t>().begin(),
          [&](float value) {
            const auto* first = std::lower_bound(ends.begin(), ends.end(), value);
            return static_cast<int32_t>(std::min(first, ends.end() - 1) - ends.begin());
          });
    }
    return Outputs{std::move(buckets)};
  });
}
TY_REGISTER_OP(
    OpDef("BoostedTreesBucketize")
        .ListInput("float_values", DType::kFloat32)
        .ListInput("bucket_boundaries", DType::kFloat32)
        .ListOutput("buckets")
        .Doc("For each value, the index of its feature's first boundary that is not below it, or "
             "else of the last. NaN gets 0, as does every value if there are no boundaries."),
    Bucketize);

}  // namespace
}  // namespace tensoryard
