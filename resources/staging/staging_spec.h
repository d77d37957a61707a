// The fixed properties of a staging map: its components and its limits.
#pragma once

#include <cstdint>
#include <string>

#include "resources/commit/deadlines.h"
#include "tensor/value.h"

namespace tensoryard {

// What a staging map is created with.
struct StagingSpec {
  static constexpr int64_t kMaxComponents = 1024;
  static constexpr int64_t kMaxGroupSize = 1 << 16;
  // High enough that a worker's death or two fails no tuple, and low enough to end a crash loop.
  static constexpr int64_t kDefaultMaxAttempts = 5;

  // Validates the spec, and names the components "0", "1", ... if they have no names.
  absl::Status Complete();
  Attrs ToAttrs() const;

  // Fails unless `indices` is non-empty, strictly increasing and in range, and `given` has the
  // dtype of each component that it picks.
  absl::Status CheckSelection(absl::Span<const int64_t> indices, const DTypeList& given) const;
  // The names of the components `indices`, for a message. For example `"obs", "reward"`.
  std::string ComponentNames(absl::Span<const int64_t> indices) const;

  int64_t width() const { return std::ssize(dtypes); }

  DTypeList dtypes;
  StringList names;
  // For each of these four limits, 0 means no limit.
  int64_t capacity = 0;      // The most tuples that may be ready or leased.
  int64_t memory_limit = 0;  // The most bytes in all tuples together, except failed ones.
  int64_t max_attempts = kDefaultMaxAttempts;
  Micros expire_after{0};  // How long a tuple may stay incomplete after its first put.
  int64_t group_size = 0;  // Unless it is 0, tuples are taken in groups of this many.
};

}  // namespace tensoryard
