// The quantile ops that TensorFlow lacks: raw values, parts, and reading without a flush.
#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "kernels/ops/quantile_kernel.h"
#include "resources/names.h"
#include "resources/quantiles/buckets.h"
#include "tensor/arithmetic.h"

namespace tensoryard {
namespace {

using StreamPtr = std::shared_ptr<QuantileStream>;
using StreamRows = absl::StatusOr<QuantileStream::Rows>;

OpDef Reading(const std::string& verb) {
  return OpDef("QuantileStream" + verb).Reads("stream", QuantileStream::kKind);
}
OpDef Writing(const std::string& verb) {
  return OpDef("QuantileStream" + verb).Writes("stream", QuantileStream::kKind);
}

bool IsFloat32Or64(const Tensor& tensor) {
  return tensor.dtype() == DType::kFloat32 || tensor.dtype() == DType::kFloat64;
}

absl::Status OpenQuantileStream(OpContext& ctx) {
  TY_ASSIGN_OR_RETURN(const Handle handle, ctx.NamedHandle(QuantileStream::kKind));
  if (handle.name.empty()) return Invalid("a quantile stream needs a name");
  QuantileSpec spec = {ctx.attr<double>("epsilon"), ctx.attr<int64_t>("features"),
                       ctx.attr<StringList>("names")};
  TY_RETURN_IF_ERROR(Annotate(spec.Check(), handle.ToString()));
  if (spec.features == 0) return Invalid("%s: it needs a feature", handle.ToString());
  auto check = [spec](const Resource& resource) {
    const QuantileSpec& found = static_cast<const QuantileStream&>(resource).spec();
    Attrs wanted = spec.ToAttrs();
    wanted.erase("max_elements");
    // TensorFlow's op stores epsilon as a float32, so accept the rounded value too.
    if (static_cast<float>(spec.epsilon) == found.epsilon) wanted.erase("epsilon");
    return resource.Named(CheckSameSpec(found.ToAttrs(), wanted));
  };
  ctx.manager().FindOrCreate(handle, StreamFactory(std::move(spec)), ctx.origin(),
                             ctx.ReturnOpened(std::move(check)));
  return absl::OkStatus();
}
TY_REGISTER_OP(OpDef("OpenQuantileStream")
                   .NameAttrs()
                   .Attr("features", AttrType::kInt)
                   .AttrOr("names", StringList())
                   .AttrOr("epsilon", 0.001)
                   .PinnedOutput("stream", QuantileStream::kKind)
                   .Opens()
                   .Doc("Creates a quantile stream whose ranks are off by at most `epsilon` of the "
                        "weight, or opens the one of that name if all attributes match."),
               OpenQuantileStream);

absl::StatusOr<std::optional<std::string>> PartId(const OpContext& ctx) {
  const std::optional<Tensor> part = ctx.optional_input("part");
  if (!part) return std::nullopt;
  if (part->rank() == 0 && part->dtype() == DType::kString)
    return std::string(part->values<absl::string_view>()[0]);
  if (const auto number = ctx.IntegerInput("part"); number.ok()) return absl::StrCat(*number);
  return Invalid("part must be one string or integer, got %s", part->spec());
}

// `summarize` does most of the work before the write queues, so many clients' adds run in parallel.
absl::Status AddRows(OpContext& ctx, const StreamPtr& stream, int64_t cost_bytes,
                     std::function<StreamRows()> summarize) {
  TY_ASSIGN_OR_RETURN(std::optional<std::string> part, stream->Named(PartId(ctx)));
  auto add = [&ctx, stream, part = std::move(part), summarize = std::move(summarize)] {
    TY_ASSIGN_OR_RETURN(QuantileStream::Rows rows, summarize());
    auto outputs = std::make_shared<Outputs>();
    const auto note = [outputs](bool counted, WritePlan& plan) {
      plan.SetResult(*outputs = {Tensor::Scalar(counted)});
    };
    return ctx.Commit(stream->Add(std::move(rows), part, note), outputs);
  };
  return ctx.Continue(cost_bytes, std::move(add));
}

StreamRows Summarize(const OpContext& ctx, const QuantileSpec& spec) {
  Tensor values = ctx.input("values");
  if (values.rank() == 1 && spec.features == 1) values = *values.Reshape({values.size(), 1});
  if (!IsFloat32Or64(values) || values.rank() != 2 || values.shape()[1] != spec.features ||
      spec.features == 0) {
    return Invalid("values must be float32 or float64 of shape [n,%d], got %s", spec.features,
                   ctx.input("values").spec());
  }
  const int64_t rows = values.shape()[0];
  Tensor weights = ctx.optional_input("weights").value_or(Tensor::Scalar(1.0));
  if (!IsFloat32Or64(weights) || (weights.rank() != 0 && weights.shape() != Shape{rows})) {
    return Invalid("weights must be float32 or float64, a scalar or of shape [%d]; got %s", rows,
                   weights.spec());
  }
  TY_ASSIGN_OR_RETURN(weights, Cast(weights, DType::kFloat64, ctx.scratch()));
  constexpr double kMaxWeight = 1e290;  // No request has enough rows to overflow the sum.
  const auto all = weights.values<double>();
  const auto* bad = std::ranges::find_if(
      all, [](double weight) { return !(weight >= 0 && weight <= kMaxWeight); });
  if (bad != all.end()) {
    return Invalid("weights must be from 0 to %g, but row %d has %g", kMaxWeight, bad - all.begin(),
                   *bad);
  }
  TY_ASSIGN_OR_RETURN(auto batches, sketch::Summarize(values, all, spec.epsilon, ctx.scratch()));
  return QuantileStream::Rows{std::move(batches), QuantileStream::FingerprintOf(values, all)};
}

absl::Status Add(OpContext& ctx) {
  TY_ASSIGN_OR_RETURN(const StreamPtr stream, ctx.resource<QuantileStream>("stream"));
  return AddRows(ctx, stream, ctx.input("values").size() * kSortCostBytes,
                 [&ctx, stream] { return stream->Named(Summarize(ctx, stream->spec())); });
}
TY_REGISTER_OP(
    Writing("Add")
        .Input("values", DType::kFloat64)
        .OptionalInput("weights", DType::kFloat64)
        .OptionalInput("part")
        .Output("counted")
        .Doc(
            "Adds a float32 or float64 matrix with a column for each feature, or a vector if there "
            "is one. There is one weight, or one for each row. `part` is a string or an integer: "
            "if it has been counted before, nothing is added and `counted` is false. It is "
            "ALREADY_EXISTS if the part had other rows then."),
    Add);

absl::Status NewPart(OpContext& ctx) {
  TY_ASSIGN_OR_RETURN(const StreamPtr stream, ctx.resource<QuantileStream>("stream"));
  Handle handle = stream->handle();
  handle.name = absl::StrCat("part ", absl::Hex(NewId()), SuffixBeside(handle));
  TY_ASSIGN_OR_RETURN(handle.scope, ctx.RequireScope());
  ctx.manager().FindOrCreate(handle, StreamFactory(stream->spec()), ctx.origin(),
                             ctx.ReturnOpened());
  return absl::OkStatus();
}
TY_REGISTER_OP(Reading("NewPart")
                   .PinnedOutput("source", QuantileStream::kKind)
                   .MayWrite()
                   .UsesScope()
                   .Doc("For a part that takes several messages: gives an empty private stream "
                        "like this one, to fill and then pass to QuantileStreamMerge."),
               NewPart);

absl::Status MergeStreams(OpContext& ctx) {
  TY_ASSIGN_OR_RETURN(const StreamPtr stream, ctx.resource<QuantileStream>("stream"));
  TY_ASSIGN_OR_RETURN(const StreamPtr source, ctx.resource<QuantileStream>("source"));
  return AddRows(ctx, stream, source->Cost(),
                 [&ctx, stream, source] { return stream->RowsFrom(*source, ctx.scratch()); });
}
TY_REGISTER_OP(Writing("Merge")
                   .Reads("source", QuantileStream::kKind)
                   .OptionalInput("part")
                   .Output("counted")
                   .Doc("Like QuantileStreamAdd, with all that `source` holds. That stays as it "
                        "is, must hold only raw values, and must have no larger an epsilon."),
               MergeStreams);

absl::StatusOr<Outputs> ReadQuantiles(const OpContext& ctx, const QuantileStream& stream) {
  const Tensor& given = ctx.input("probabilities");
  if (!IsFloat32Or64(given))
    return Invalid("probabilities must be float32 or float64, got %s", given.spec());
  TY_ASSIGN_OR_RETURN(const Tensor wide, Cast(given, DType::kFloat64, ctx.scratch()));
  const auto probabilities = wide.values<double>();
  for (const double p : probabilities) {
    if (!(p >= 0 && p <= 1)) return Invalid("probabilities must be from 0 to 1, got %g", p);
  }
  const std::vector<QuantileStream::Feature> features = stream.features();
  const Shape shape = Concat(given.shape(), {std::ssize(features)});
  TY_ASSIGN_OR_RETURN(Tensor quantiles, Tensor::Allocate(DType::kFloat64, shape, ctx.allocator()));
  const auto cells = quantiles.mutable_values<double>();
  std::vector<double> errors;
  std::vector<double> weights;
  std::vector<int64_t> counts;
  std::vector<int64_t> nan_counts;
  for (size_t column = 0; column < features.size(); ++column) {
    TY_RETURN_IF_ERROR(CurrentWork::CheckWanted());
    TY_ASSIGN_OR_RETURN(const Tensor summary, features[column].WideSummary(ctx.scratch()));
    const SummaryRows<double> rows = RowsOf<double>(summary);
    for (size_t i = 0; i < probabilities.size(); ++i) {
      cells[i * features.size() + column] = sketch::Quantile(rows, probabilities[i]);
    }
    errors.push_back(sketch::ErrorBound(rows));
    weights.push_back(TotalWeight(rows));
    counts.push_back(features[column].count());
    nan_counts.push_back(features[column].nan_count);
  }
  return Outputs{std::move(quantiles), Tensor::Vector<double>(errors),
                 Tensor::Vector<double>(weights), Tensor::Vector<int64_t>(counts),
                 Tensor::Vector<int64_t>(nan_counts)};
}

absl::Status Quantiles(OpContext& ctx) {
  TY_ASSIGN_OR_RETURN(const StreamPtr stream, ctx.resource<QuantileStream>("stream"));
  const int64_t searches = ctx.input("probabilities").size() * (stream->spec().features + 1);
  return ctx.Compute(stream->Cost() + searches * kSortCostBytes,
                     [&ctx, stream] { return stream->Named(ReadQuantiles(ctx, *stream)); });
}
TY_REGISTER_OP(Reading("Quantiles")
                   .Input("probabilities", DType::kFloat64)
                   .Output("quantiles")
                   .Output("error")
                   .Output("weight")
                   .Output("count")
                   .Output("nan_count")
                   .Doc("Quantiles in the shape of `probabilities` with a last axis of features, "
                        "NaN for a feature without weight. The other outputs have an entry for "
                        "each feature: the most that a rank is off as a share of the weight, the "
                        "weight, the raw values behind it, and the NaNs. It changes nothing."),
               Quantiles);

absl::Status Flush(OpContext& ctx) {
  TY_ASSIGN_OR_RETURN(const StreamPtr stream, ctx.resource<QuantileStream>("stream"));
  TY_ASSIGN_OR_RETURN(const int64_t count, BucketCount(ctx, *stream, /*lowest=*/1));
  const auto find = [count](const QuantileStream::Feature& feature,
                            const Allocator& allocator) -> absl::StatusOr<Tensor> {
    TY_ASSIGN_OR_RETURN(const Tensor summary, feature.WideSummary(allocator));
    if (summary.size() == 0) return feature.boundaries;  // Keep the last flush's boundaries.
    return BucketBoundaries(summary, count, allocator);
  };
  auto outputs = std::make_shared<Outputs>();
  auto keep = [&ctx, outputs](auto, const TensorList& found, WritePlan& plan) {
    TY_RETURN_IF_ERROR(CheckBoundariesFit(ctx, found));
    return KeepResult(ctx, found, *outputs, plan);
  };
  const int64_t cost = count * stream->spec().features * kSortCostBytes;
  return ctx.Commit(stream->Flush(find, std::move(keep), cost, ctx.attr<bool>("forget_parts")),
                    outputs);
}
TY_REGISTER_OP(
    Writing("Flush")
        .Input("num_buckets", DType::kInt64)
        .AttrOr("forget_parts", false)
        .ListOutput("boundaries")
        .Doc("Sets each feature's boundaries to the upper ends of `num_buckets` buckets. A "
             "value that would fill a bucket gets one to itself, and the others hold equal "
             "weights. Then it empties the stream. Its parts stay counted, unless "
             "`forget_parts` frees their ids for a new round."),
    Flush);

absl::Status Boundaries(OpContext& ctx) {
  TY_ASSIGN_OR_RETURN(const StreamPtr stream, ctx.resource<QuantileStream>("stream"));
  return ctx.Return({stream->boundaries()});
}
TY_REGISTER_OP(
    Reading("Boundaries").ListOutput("boundaries").Doc("Each feature's boundaries, as float64."),
    Boundaries);

absl::Status SetBoundaries(OpContext& ctx) {
  TY_ASSIGN_OR_RETURN(const StreamPtr stream, ctx.resource<QuantileStream>("stream"));
  const TensorList& boundaries = ctx.list_input("boundaries");
  if (std::ssize(boundaries) != stream->spec().features) {
    return stream->Reject("it has %d features, got boundaries for %d", stream->spec().features,
                          boundaries.size());
  }
  for (size_t feature = 0; feature < boundaries.size(); ++feature) {
    const Tensor& vector = boundaries[feature];
    if (vector.dtype() != DType::kFloat64 || vector.rank() != 1) {
      return stream->Reject("boundaries must be float64 vectors, but feature %d has %s", feature,
                            vector.spec());
    }
    const auto ends = vector.values<double>();
    for (size_t i = 0; i < ends.size(); ++i) {
      if (ends[i] >= ends[i == 0 ? 0 : i - 1]) continue;
      return stream->Reject("boundaries must be in order and not NaN, but feature %d has %g at %d",
                            feature, ends[i], i);
    }
  }
  return CommitBoundaries(ctx, *stream, boundaries);
}
TY_REGISTER_OP(
    Writing("SetBoundaries")
        .ListInput("boundaries", DType::kFloat64)
        .Doc("Sets each feature's boundaries, which must be in order. The summaries stay."),
    SetBoundaries);

}  // namespace
}  // namespace tensoryard
