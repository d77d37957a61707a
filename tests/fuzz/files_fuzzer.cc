// An input is a byte that picks a reader, and then a file. tests/fuzz/seeds.py has the order too.
#include <fstream>

#include "client/cli/formats/file_formats.h"
#include "client/cpp/pipeline.h"
#include "tests/fuzz/yard.h"
#include "wire/graph_conversion.h"

namespace tensoryard::fuzz {
namespace {

void Drain(const absl::StatusOr<std::unique_ptr<cli::RowReader>>& reader) {
  for (int page = 0; reader.ok() && page < 10; ++page) {
    if (!(*reader)->NextPage().value_or(std::nullopt)) return;
  }
}

// The C++ client has no such source, so this rewrites one that it has.
std::string FixedLengthGraph(const std::string& compression) {
  graph::Graph graph;
  graph.ParseFromString(client::Pipeline::FromTextLines({"file"}).SerializeGraph());
  const auto constant = [&](const Tensor& value) {
    graph::Node& node = *graph.add_nodes();
    node.set_name("added" + std::to_string(graph.nodes_size()));
    node.set_op("Const");
    ToProto(value, *(*node.mutable_attrs())["value"].mutable_tensor());
    return node.name();
  };
  graph::Node& source =
      *std::ranges::find(*graph.mutable_nodes(), "TextLineDataset", &graph::Node::op);
  source.set_op("FixedLengthRecordDatasetV2");
  source.mutable_inputs()->DeleteSubrange(1, source.inputs_size() - 1);
  for (const int64_t bytes : {2, 3, 1, 0}) source.add_inputs(constant(Tensor::Scalar(bytes)));
  source.add_inputs(constant(Tensor::Scalar<absl::string_view>(compression)));
  return graph.SerializeAsString();
}

std::vector<std::string> Graphs() {
  using client::Pipeline;
  const DTypeList columns = {DType::kInt64, DType::kString, DType::kFloat32};
  std::vector<std::string> graphs;
  for (const std::string compression : {"", "GZIP", "ZLIB"}) {
    graphs.push_back(Pipeline::FromCsv({"file"}, columns, true, ',', compression).SerializeGraph());
    graphs.push_back(Pipeline::FromTextLines({"file"}, compression).SerializeGraph());
    graphs.push_back(Pipeline::FromTfRecords({"file"}, compression).SerializeGraph());
    graphs.push_back(FixedLengthGraph(compression));
  }
  return graphs;
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  static const std::vector<std::string> graphs = Graphs();
  if (size == 0) return 0;
  const std::string path = ScratchFolder() + "/file";
  std::ofstream(path) << AsText(data + 1, size - 1);
  switch (const size_t reader = data[0] % (graphs.size() + 4)) {
    case 0:
      Drain(cli::OpenText(path, {}));
      break;
    case 1:
      Drain(cli::OpenText(path, {.key_dtype = DType::kInt64, .value_dtype = DType::kInt8}));
      break;
    case 2:
      Drain(cli::OpenText(path, {.value_dtype = DType::kString, .separator = ','}));
      break;
    case 3:
      Drain(cli::OpenSafetensors(path, {}));
      break;
    default:
      Yard(ScratchFolder()).ReadDataset(graphs[reader - 4]);
  }
  return 0;
}

}  // namespace tensoryard::fuzz
