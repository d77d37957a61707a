// The effect that changes a quantile stream. Only QuantileStream's own .cc files include this.
#pragma once

#include <cstdint>
#include <string>
#include <utility>
#include <vector>

#include "resources/quantiles/quantile_stream.h"

namespace tensoryard {

// The members are applied in the order of their declaration. The `int64_t` at the start of a pair
// is a feature's index.
struct QuantileStream::StreamEffect final : Effect {
  bool empties = false;
  bool forgets_parts = false;
  std::optional<uint64_t> fingerprint;  // Of all the rows that the stream then holds.
  // The summary's dtype says which of the feature's two stacks is meant.
  std::vector<std::pair<int64_t, Restack>> restacks;
  std::vector<std::pair<int64_t, int64_t>> nan_counts;
  std::vector<std::pair<int64_t, Tensor>> boundaries;
  std::vector<std::pair<std::string, uint64_t>> parts;  // The ids to add, with fingerprints.
};

// The most raw values, and the most NaNs, that a feature can take between flushes. Far above any
// real data, and far below overflow.
inline constexpr int64_t kMaxValueCount = int64_t{1} << 56;

}  // namespace tensoryard
