// A table's optimizer steps: summing the gradients of each key, and planning the new rows.
#pragma once

#include <optional>

#include "resources/table/table.h"
#include "resources/table/training/bags.h"

namespace tensoryard {

// The learning rate of a step is `rate`, or else the table's, times `factor`.
struct StepRate {
  std::optional<double> rate;
  double factor = 1;
};

// Returns a Write that takes one optimizer step for each distinct key, with the sum of that key's
// gradients. `gradients` is shaped like the result of LookUpRows, and is summed before this call
// returns. FAILED_PRECONDITION without an optimizer. Errors name the table.
absl::StatusOr<Write> TrainRows(Table& table, const Tensor& keys, const Tensor& gradients,
                                const std::optional<Pooling>& pooling, StepRate rate,
                                const Allocator& allocator);

}  // namespace tensoryard
