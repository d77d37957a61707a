// What can be learned about a pipeline's graph that the daemon cannot compile.
#pragma once

#include <set>
#include <string>

#include "wire/graph_conversion.h"

namespace tensoryard {

// The ops of the graph and its functions that the daemon cannot run in a pipeline.
std::set<std::string> MissingOps(const graph::Graph& graph);

// A hash of the graph's ops and constants, in no order. It leaves out the contents of captured
// tables and variables, which differ between processes that run the same program.
uint64_t RoughFingerprint(const graph::Graph& graph);

}  // namespace tensoryard
