// The fixed properties of a replay buffer.
#pragma once

#include <cstdint>

#include "tensor/value.h"

namespace tensoryard {

struct ReplaySpec {
  static constexpr int64_t kMaxComponents = 1024;
  // Enough for a loop that adds items one by one, and then samples a usual batch.
  static constexpr int64_t kDefaultRateSlack = 1024;

  // Validates the spec, and names the components "0", "1", ... if they have no names.
  absl::Status Complete();
  Attrs ToAttrs() const;

  // The most samples that may be owed before adding waits.
  double most_owed() const {
    return samples_per_insert * static_cast<double>(min_size) + static_cast<double>(rate_slack);
  }

  DTypeList dtypes;
  StringList names;
  int64_t capacity = 0;
  double priority_exponent = 0;
  int64_t min_size = 1;  // Sampling waits for this many items.
  // Each added item makes this many samples *owed*. 0 means that neither side waits for the other.
  double samples_per_insert = 0;
  int64_t rate_slack = kDefaultRateSlack;
};

}  // namespace tensoryard
