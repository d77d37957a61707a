#pragma once

#include <chrono>
#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "resources/commit/deadlines.h"
#include "tensor/value.h"

namespace tensoryard {

// What a staging map is created with.
struct StagingSpec {
  static constexpr int64_t kMaxComponents = 1024;
  // Enough that a worker's death or two sets nothing aside, and few enough to end a crash loop.
  static constexpr int64_t kDefaultMaxAttempts = 5;

  // Also names the components "0", "1", ... if they have no names.
  absl::Status Complete();
  Attrs ToAttrs() const;

  // Fails unless `indices` is non-empty, strictly increasing and in range, and `given` has the
  // dtype of each component that it picks.
  absl::Status CheckSelection(absl::Span<const int64_t> indices, const DTypeList& given) const;
  // For example `"obs", "reward"`.
  std::string ComponentNames(absl::Span<const int64_t> indices) const;

  int64_t width() const { return std::ssize(dtypes); }

  DTypeList dtypes;
  StringList names;
  // For each of these, 0 is no limit.
  int64_t capacity = 0;      // Of tuples that are ready or leased.
  int64_t memory_limit = 0;  // Of the bytes of all tuples but the failed.
  int64_t max_attempts = kDefaultMaxAttempts;
  Micros expire_after{0};  // For an incomplete tuple, from its first component.
};

}  // namespace tensoryard
