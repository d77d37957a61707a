#include "client/cpp/quantile_stream.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "client/cpp/client.h"
#include "client/cpp/internal/connection.h"
#include "tensor/status.h"

namespace tensoryard::client {
namespace {

absl::StatusOr<Boundaries> ToBoundaries(const absl::StatusOr<TensorList>& list) {
  if (!list.ok()) return list.status();
  Boundaries boundaries;
  for (const Tensor& vector : *list) {
    boundaries.emplace_back(vector.values<double>().begin(), vector.values<double>().end());
  }
  return boundaries;
}

Op AddOp(const Handle& stream, const Tensor& values, const std::optional<Tensor>& weights) {
  Op op = {"QuantileStreamAdd", {{"stream", stream}, {"values", values}}};
  if (weights) op.inputs.emplace_back("weights", *weights);
  return op;
}

int32_t BucketOf(double value, const std::vector<double>& ends) {
  if (std::isnan(value)) return -1;
  if (ends.empty()) return 0;
  return static_cast<int32_t>(std::lower_bound(ends.begin(), ends.end() - 1, value) - ends.begin());
}

}  // namespace

absl::StatusOr<QuantileStream> Container::OpenQuantileStream(const std::string& name,
                                                             const CallOptions& options) const {
  TY_ASSIGN_OR_RETURN(ResourceInfo info,
                      connection_->Describe({name_, name, "quantile_stream"}, options));
  return QuantileStream(connection_, std::move(info.handle),
                        {.features = std::get<int64_t>(info.spec.at("features")),
                         .names = std::get<StringList>(info.spec.at("names")),
                         .epsilon = std::get<double>(info.spec.at("epsilon"))});
}

absl::StatusOr<QuantileStream> Container::OpenOrCreateQuantileStream(
    const std::string& name, const QuantileLayout& layout, const CallOptions& options) const {
  const Op open = {"OpenQuantileStream",
                   {},
                   {{"container", name_},
                    {"shared_name", name},
                    {"features", layout.features},
                    {"names", layout.names},
                    {"epsilon", layout.epsilon}}};
  TY_ASSIGN_OR_RETURN(Handle handle, connection_->RunFor<Handle>(open, options));
  return QuantileStream(connection_, std::move(handle), layout);
}

absl::Status QuantileStream::CheckValues(const Tensor& values) const {
  const bool has_columns = values.rank() == 2 ? values.shape()[1] == layout_.features
                                              : values.rank() == 1 && layout_.features == 1;
  if (has_columns && (values.dtype() == DType::kFloat32 || values.dtype() == DType::kFloat64)) {
    return absl::OkStatus();
  }
  return Invalid("%s: values must be float32 or float64 of shape [n,%d], got %s",
                 handle().ToString(), layout_.features, values.spec());
}

absl::StatusOr<bool> QuantileStream::Count(Op op, const AddOptions& options) const {
  if (options.part)
    op.inputs.emplace_back("part", Tensor::Scalar<absl::string_view>(*options.part));
  TY_ASSIGN_OR_RETURN(const Tensor counted, connection_->RunFor<Tensor>(op, options.call));
  return counted.values<bool>()[0];
}

absl::StatusOr<bool> QuantileStream::Add(const Tensor& values, const AddOptions& options) const {
  TY_RETURN_IF_ERROR(CheckValues(values));
  const std::optional<Tensor>& weights = options.weights;
  if (weights && weights->rank() != 0 && weights->shape() != Shape{values.shape()[0]}) {
    return Invalid("%s: weights must be a scalar or of shape [%d], got %s", handle().ToString(),
                   values.shape()[0], weights->spec());
  }
  if (values.data_bytes() + (weights ? weights->data_bytes() : 0) <=
      connection_->max_message_bytes() / 2) {
    return Count(AddOp(handle(), values, weights), options);
  }
  return connection_->StartOverAfterOutage([&] { return AddInPages(values, options); });
}

absl::StatusOr<bool> QuantileStream::AddInPages(const Tensor& values,
                                                const AddOptions& options) const {
  TY_ASSIGN_OR_RETURN(const std::unique_ptr<Scope> scope, connection_->OpenScope(options.call));
  TY_ASSIGN_OR_RETURN(const Handle source,
                      connection_->RunFor<Handle>({"QuantileStreamNewPart", {{"stream", handle()}}},
                                                  options.call, scope->id()));
  const int64_t count = values.shape()[0];
  const int64_t step =
      std::max<int64_t>(1, connection_->page_bytes() / (values.data_bytes() / count + 8));
  for (int64_t begin = 0; begin < count; begin += step) {
    const int64_t end = std::min(begin + step, count);
    std::optional<Tensor> weights = options.weights;
    if (weights && weights->rank() != 0) weights = weights->Rows(begin, end);
    const auto added =
        connection_->Run(AddOp(source, values.Rows(begin, end), weights), options.call);
    TY_RETURN_IF_ERROR(Annotate(
        added.status(), absl::StrFormat("%s, counting rows from %d", handle().ToString(), begin)));
  }
  return Count({"QuantileStreamMerge", {{"stream", handle()}, {"source", source}}}, options);
}

absl::StatusOr<std::vector<FeatureQuantiles>> QuantileStream::Quantiles(
    absl::Span<const double> probabilities, const CallOptions& options) const {
  const Op op = {"QuantileStreamQuantiles",
                 {{"stream", handle()}, {"probabilities", Tensor::Vector(probabilities)}}};
  TY_ASSIGN_OR_RETURN(const Outputs outputs, connection_->Run(op, options));
  const auto output = [&](size_t index) -> const Tensor& {
    return std::get<Tensor>(outputs.at(index));
  };
  std::vector<FeatureQuantiles> features(layout_.features);
  for (size_t i = 0; i < features.size(); ++i) {
    features[i] = {.error = output(1).values<double>().at(i),
                   .weight = output(2).values<double>().at(i),
                   .count = output(3).values<int64_t>().at(i),
                   .nan_count = output(4).values<int64_t>().at(i)};
    for (size_t row = 0; row < probabilities.size(); ++row) {
      features[i].quantiles.push_back(output(0).values<double>().at(row * features.size() + i));
    }
  }
  return features;
}

absl::StatusOr<Boundaries> QuantileStream::Flush(int64_t num_buckets,
                                                 const CallOptions& options) const {
  const Op op = {"QuantileStreamFlush",
                 {{"stream", handle()}, {"num_buckets", Tensor::Scalar(num_buckets)}}};
  return ToBoundaries(connection_->RunFor<TensorList>(op, options));
}

absl::StatusOr<Boundaries> QuantileStream::FlushAndForgetParts(int64_t num_buckets,
                                                               const CallOptions& options) const {
  const Op op = {"QuantileStreamFlush",
                 {{"stream", handle()}, {"num_buckets", Tensor::Scalar(num_buckets)}},
                 {{"forget_parts", true}}};
  return ToBoundaries(connection_->RunFor<TensorList>(op, options));
}

absl::StatusOr<Boundaries> QuantileStream::GetBoundaries(const CallOptions& options) const {
  return ToBoundaries(connection_->RunFor<TensorList>(
      {"QuantileStreamBoundaries", {{"stream", handle()}}}, options));
}

absl::Status QuantileStream::SetBoundaries(const Boundaries& boundaries,
                                           const CallOptions& options) const {
  TensorList list;
  for (const std::vector<double>& ends : boundaries) list.push_back(Tensor::Vector<double>(ends));
  const Op op = {"QuantileStreamSetBoundaries",
                 {{"stream", handle()}, {"boundaries", std::move(list)}}};
  return connection_->Run(op, options).status();
}

absl::StatusOr<Tensor> QuantileStream::Bucketize(const Tensor& values,
                                                 const CallOptions& options) const {
  TY_RETURN_IF_ERROR(CheckValues(values));
  TY_ASSIGN_OR_RETURN(const Boundaries boundaries, GetBoundaries(options));
  if (std::ranges::all_of(boundaries, [](const auto& ends) { return ends.empty(); })) {
    return Error(absl::StatusCode::kFailedPrecondition,
                 "%s: it has no boundaries; add values and flush, or set them",
                 handle().ToString());
  }
  TY_ASSIGN_OR_RETURN(Tensor buckets, Tensor::Allocate(DType::kInt32, values.shape()));
  const auto fill = [&, out = buckets.mutable_values<int32_t>()](auto numbers) {
    for (size_t i = 0; i < numbers.size(); ++i)
      out[i] = BucketOf(numbers[i], boundaries[i % boundaries.size()]);
  };
  values.dtype() == DType::kFloat32 ? fill(values.values<float>()) : fill(values.values<double>());
  return buckets;
}

}  // namespace tensoryard::client
