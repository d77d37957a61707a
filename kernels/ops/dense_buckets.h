// Converts between a dense table's rows and the form in which TensorFlow saves them.
//
// That form is two matrices, of keys and of values, with a row for each bucket of TensorFlow's own
// hash table. TensorFlow loads them as they are, so each key must be where its probing will find
// it.
#pragma once

#include "resources/table/table.h"

namespace tensoryard {

// Returns the buckets that hold `rows`. The free ones have the table's `empty_key`.
absl::StatusOr<Table::Rows> ToBuckets(const TableSpec& spec, const Table::Rows& rows,
                                      const Allocator& allocator);

// Returns the rows that are not under a reserved key. Their places do not matter.
absl::StatusOr<Table::Rows> FromBuckets(const TableSpec& spec, Table::Rows buckets,
                                        const Allocator& allocator);

}  // namespace tensoryard
