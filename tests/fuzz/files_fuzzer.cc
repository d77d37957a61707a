// An input is a byte that picks a reader, and then a file. tests/fuzz/seeds.py has the order too.
#include <fstream>

#include "client/cli/formats/imported_rows.h"
#include "client/cpp/pipeline.h"
#include "files/columns.h"
#include "tests/fuzz/yard.h"
#include "wire/graph_conversion.h"

namespace tensoryard::fuzz {
namespace {

void Import(const std::string& path, cli::ReadOptions options) {
  MemoryBudget budget(256 << 20);
  options.allocator.budget = &budget;
  const cli::ImportFiles files = cli::ImportFiles::Find({path}, false).value();
  const auto rows = cli::ImportedRows::Open(files, options, true);
  for (int page = 0; rows.ok() && page < 10; ++page) {
    if (!(*rows)->NextPage().value_or(std::nullopt)) return;
  }
}

// Reads all the columns that the file has, as the daemon does: within a budget.
void ReadColumns(const std::string& path, FileKind kind) {
  MemoryBudget budget(256 << 20);
  const auto file = ColumnFile::Open(InputFile::Open(path).value(), kind, {.budget = &budget});
  if (!file.ok()) return;
  std::vector<ColumnRequest> requests;
  for (const FileColumn& column : (*file)->Describe(1 << 20).value_or(std::vector<FileColumn>())) {
    const DType dtype = column.dtype.value_or(DType::kString);
    requests.push_back(
        {column.name(), dtype, column.shape.size(), Tensor::Zeros(dtype, {}).value()});
  }
  if (requests.empty() || !(*file)->Start(requests, 1).ok()) return;
  for (int count = 0; count < 10; ++count) {
    const ColumnBatch batch = (*file)->Next().value_or(ColumnBatch());
    if (batch.rows == 0) return;
    for (const ColumnPage& page : batch.pages) page.Cells(0, batch.rows).IgnoreError();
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
  switch (const size_t reader = data[0] % (graphs.size() + 6)) {
    case 0:
      Import(path, {});
      break;
    case 1:
      Import(path, {.key_dtype = DType::kInt64, .value_dtype = DType::kInt8});
      break;
    case 2:
      Import(path, {.key_column = "2", .value_columns = {"1"}});
      break;
    case 3:
    case 4:
    case 5:
      ReadColumns(path, std::array{FileKind::kParquet, FileKind::kArrow, FileKind::kJsonLines}.at(
                            reader - 3));
      break;
    default:
      Yard(ScratchFolder()).ReadDataset(graphs[reader - 6]);
  }
  return 0;
}

}  // namespace tensoryard::fuzz
