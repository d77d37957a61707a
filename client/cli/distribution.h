// Draws the distribution of each feature of a quantile stream, for `tensoryard describe`.
#pragma once

#include "absl/status/status.h"
#include "client/cli/json.h"
#include "client/cpp/quantile_stream.h"

namespace tensoryard::cli {

struct Distribution {
  Json json = Json::array();                   // An entry for each feature.
  std::vector<std::vector<std::string>> rows;  // For PrintColumns.
};

// A feature that has data is drawn as a histogram. One with zero weight is drawn as a ruler that
// marks its boundaries.
absl::StatusOr<Distribution> DrawDistribution(const client::QuantileStream& stream);

}  // namespace tensoryard::cli
