// A table's optimizer steps: summing the gradients of each key, and planning the new rows.
#pragma once

#include <optional>

#include "resources/table/table.h"
#include "resources/table/training/bags.h"

namespace tensoryard {

// Returns a Write that takes one optimizer step for each distinct key, with the sum of that key's
// gradients. `gradients` is shaped like the result of LookUpRows, and is summed before this call
// returns. FAILED_PRECONDITION without an optimizer. Errors name the table.
absl::StatusOr<Write> TrainRows(Table& table, const Tensor& keys, const Tensor& gradients,
                                const std::optional<Pooling>& pooling,
                                std::optional<double> learning_rate, const Allocator& allocator);

}  // namespace tensoryard
