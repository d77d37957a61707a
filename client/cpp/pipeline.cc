#include "client/cpp/pipeline.h"

#include <utility>

#include "absl/strings/str_cat.h"
#include "wire/graph_conversion.h"

namespace tensoryard::client {
namespace {

constexpr int64_t kBufferBytes = 256 << 10;
// TensorFlow's graph seed when only an op seed is set.
constexpr int64_t kEagerGraphSeed = 87654321;

Tensor Number(int64_t value) { return Tensor::Scalar(value); }
Tensor Text(absl::string_view text) { return Tensor::Scalar(text); }
Tensor Texts(const StringList& texts) {
  return Tensor::Vector<absl::string_view>(
      std::vector<absl::string_view>(texts.begin(), texts.end()));
}

}  // namespace

Pipeline Pipeline::Range(int64_t start, int64_t stop, int64_t step) {
  return Pipeline(
      {"RangeDataset", {Number(start), Number(stop), Number(step)}, {DType::kInt64}, ShapeList(1)});
}

Pipeline Pipeline::FromTensorSlices(const TensorList& components) {
  Stage source = {"TensorSliceDataset", components};
  for (const Tensor& tensor : components) {
    source.dtypes.push_back(tensor.dtype());
    source.shapes.push_back({ToShape(Dims(tensor.shape()).subspan(tensor.rank() > 0 ? 1 : 0))});
  }
  return Pipeline(std::move(source));
}

Pipeline Pipeline::FromTfRecords(const StringList& paths, const std::string& compression) {
  TensorList arguments = {Texts(paths), Text(compression), Number(kBufferBytes)};
  return Pipeline({"TFRecordDataset", std::move(arguments), {DType::kString}, ShapeList(1)});
}

Pipeline Pipeline::FromTextLines(const StringList& paths, const std::string& compression) {
  Pipeline lines = FromTfRecords(paths, compression);
  lines.stages_.front().op = "TextLineDataset";
  return lines;
}

Pipeline Pipeline::FromCsv(const StringList& paths, const DTypeList& columns, bool has_header,
                           char separator, const std::string& compression) {
  TensorList arguments = {Texts(paths),
                          Text(compression),
                          Number(kBufferBytes),
                          Tensor::Scalar(has_header),
                          Text({&separator, 1}),
                          Tensor::Scalar(true),
                          Text(""),
                          Tensor::Vector<int64_t>({})};
  for (const DType dtype : columns) arguments.push_back(Tensor::Zeros(dtype, {0}).value());
  return Pipeline({"CSVDataset", std::move(arguments), columns, ShapeList(columns.size())});
}

Pipeline Pipeline::Then(const std::string& op, TensorList arguments) const {
  Pipeline longer = *this;
  longer.stages_.push_back(
      {op, std::move(arguments), stages_.back().dtypes, stages_.back().shapes});
  return longer;
}

Pipeline Pipeline::Batch(int64_t size, bool drop_remainder) const {
  Pipeline batches = Then("BatchDatasetV2", {Number(size), Tensor::Scalar(drop_remainder)});
  for (PartialShape& shape : batches.stages_.back().shapes)
    shape.dims.insert(shape.dims.begin(), drop_remainder ? size : -1);
  return batches;
}

Pipeline Pipeline::Shuffle(int64_t buffer_size, std::optional<int32_t> seed) const {
  const int64_t reduced = (int64_t{seed.value_or(0)} % INT32_MAX + INT32_MAX) % INT32_MAX;
  return Then("ShuffleDataset",
              {Number(buffer_size), Number(seed ? kEagerGraphSeed : 0), Number(reduced)});
}

Pipeline Pipeline::Repeat(int64_t count) const { return Then("RepeatDataset", {Number(count)}); }
Pipeline Pipeline::Take(int64_t count) const { return Then("TakeDataset", {Number(count)}); }
Pipeline Pipeline::Skip(int64_t count) const { return Then("SkipDataset", {Number(count)}); }
Pipeline Pipeline::Shard(int64_t num_shards, int64_t index) const {
  return Then("ShardDataset", {Number(num_shards), Number(index)});
}

std::string Pipeline::SerializeGraph() const {
  graph::Graph graph;
  std::vector<std::string> inputs;
  // Adds a node that consumes the last `count` entries of `inputs`, and pushes the node's name
  // there.
  const auto add = [&](const std::string& op, size_t count) -> auto& {
    graph::Node& node = *graph.add_nodes();
    node.set_name(absl::StrCat("node_", graph.nodes_size()));
    node.set_op(op);
    node.mutable_inputs()->Assign(inputs.end() - static_cast<int64_t>(count), inputs.end());
    inputs.resize(inputs.size() - count);
    inputs.push_back(node.name());
    return *node.mutable_attrs();
  };
  for (const Stage& stage : stages_) {
    for (const Tensor& argument : stage.arguments)
      ToProto(argument, *add("Const", 0)["value"].mutable_tensor());
    auto& attrs = add(stage.op, inputs.size());
    for (const DType dtype : stage.dtypes)
      attrs["output_types"].mutable_list()->add_dtypes(static_cast<int>(dtype));
    for (const PartialShape& shape : stage.shapes)
      ToProto(shape, *attrs["output_shapes"].mutable_list()->add_shapes());
  }
  add("_Retval", 1);
  return graph.SerializeAsString();
}

std::string Pipeline::SerializeElementSpec() const {
  const Stage& last = stages_.back();
  graph::Structure structure;
  for (size_t i = 0; i < last.dtypes.size(); ++i) {
    auto& spec = *(!names_.empty() ? &(*structure.mutable_dict()->mutable_items())[names_[i]]
                   : last.dtypes.size() == 1 ? &structure
                                             : structure.mutable_tuple()->add_items())
                      ->mutable_tensor();
    spec.set_dtype(static_cast<int>(last.dtypes[i]));
    ToProto(last.shapes[i], *spec.mutable_shape());
  }
  return structure.SerializeAsString();
}

}  // namespace tensoryard::client
