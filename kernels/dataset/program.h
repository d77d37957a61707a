#pragma once

#include <memory>
#include <string>

#include "kernels/dataset/stage.h"
#include "wire/graph_conversion.h"

namespace tensoryard {

// A pipeline's graph, compiled. It never changes.
struct Program {
  static constexpr size_t kMaxComponents = 4096;

  // UNIMPLEMENTED, with the op's name, for one that the daemon cannot run.
  static absl::StatusOr<std::shared_ptr<const Program>> Compile(absl::string_view graph,
                                                                const TensorList& constants,
                                                                const Allocator& allocator);

  // Its last stage, new for each pass. It checks the stages' arguments, but reads no file.
  absl::StatusOr<StagePtr> Build(const GraphHost& host) const;
  // Fails unless it has the dtypes and shapes that the graph declares.
  absl::Status Check(const Element& element) const;
  // For example "float32[?,64], int64[?]".
  std::string ElementSpec() const;

  FunctionPtr root;
  DTypeList dtypes;
  ShapeList shapes;
  // Equal for pipelines that differ only in names and hints. It is never stored.
  uint64_t fingerprint = 0;
  std::string file_op;  // One of its stages that read files, if it has any.
  Reservation memory;
};
using ProgramPtr = std::shared_ptr<const Program>;

}  // namespace tensoryard
