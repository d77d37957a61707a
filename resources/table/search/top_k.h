// Exact nearest neighbours among a table's rows.
#pragma once

#include <cstdint>

#include "resources/table/search/neighbours.h"
#include "resources/table/table.h"

namespace tensoryard {

// Roughly the bytes that FindTopRows touches.
int64_t CostOfSearch(const Table& table, const Tensor& queries);

// Returns the `k` best rows for each query. `queries` is shaped Q + value_shape. A score is
// computed in float64, and rounded to float32 unless the rows are float64. If `hash_slots` is not
// null, only the rows in those count. Errors name the table.
//
// Writes go on meanwhile, and each row is scored as it is when its turn comes. In a long task, the
// search uses all idle cores. It stops if the current work is cancelled.
absl::StatusOr<TopRows> FindTopRows(const Table& table, const Tensor& queries, int64_t k,
                                    Metric metric, const HashSlotSet* hash_slots,
                                    const Allocator& allocator);

}  // namespace tensoryard
