// What the dispatcher does with the graph of a pipeline that TensorFlow's workers run.
#pragma once

#include <vector>

#include "storage/dispatch.pb.h"
#include "wire/graph_conversion.h"

namespace tensoryard::tf_data {

// Removes the client's devices from the graph, and makes its tables outlive the ops that create
// them, as workers need. Returns whether that changed anything.
bool PrepareForWorkers(graph::Graph& graph);

// The pipeline's sources, in the order in which workers number them. UNIMPLEMENTED if TensorFlow
// cannot split one of them.
absl::StatusOr<std::vector<dispatch::Source>> SourcesOf(const graph::Graph& graph);

}  // namespace tensoryard::tf_data
