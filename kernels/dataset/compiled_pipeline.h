// The compiled form of a dataset's graph.
#pragma once

#include <memory>
#include <string>

#include "kernels/dataset/stage.h"
#include "wire/graph_conversion.h"

namespace tensoryard {

// A pipeline's graph, compiled. It never changes.
struct CompiledPipeline {
  static constexpr size_t kMaxComponents = 4096;

  // UNIMPLEMENTED, naming the op, if the graph has an op that the daemon cannot run.
  static absl::StatusOr<std::shared_ptr<const CompiledPipeline>> Compile(
      absl::string_view graph, const TensorList& constants, const Allocator& allocator);

  // Builds fresh stages for one pass, and returns the last. Checks the stages' arguments, but reads
  // no file. Blocks while the graph's ops run.
  absl::StatusOr<StagePtr> Build(const GraphHost& host) const;
  // Fails unless `element` has the dtypes and shapes that the graph declares.
  absl::Status Check(const Element& element) const;
  // For example "float32[?,64], int64[?]".
  std::string ElementSpec() const;

  FunctionPtr root;
  DTypeList dtypes;
  ShapeList shapes;
  // Equal for pipelines that differ only in names and hints. It is never stored.
  uint64_t fingerprint = 0;
  std::string file_op;  // The op of some stage that reads files; empty if none does.
  Reservation memory;
};
using PipelinePtr = std::shared_ptr<const CompiledPipeline>;

}  // namespace tensoryard
