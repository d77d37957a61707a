// Helpers that table_lookup.cc and table_training.cc share.
#pragma once

#include <vector>

#include "resources/table/table.h"

namespace tensoryard {

inline constexpr size_t kRowsAhead = 8;  // How many rows ahead a loop prefetches.

// Where the row of each key of a call is: in the store, or in a pending effect.
struct Table::Located {
  struct Row {
    const std::byte* values = nullptr;  // Null if the key has no row.
    const std::byte* slots = nullptr;   // Optimizer slots. Null means the initial state.
  };

  std::vector<Row> rows;
  // Each key's row number, or kNoRow if the row is absent or a pending effect changes it.
  std::vector<RowNumber> numbers;
  int64_t absent_count = 0;
  Reservation memory;
};

inline const float* Floats(const std::byte* data) { return reinterpret_cast<const float*>(data); }

inline absl::StatusOr<Tensor> FromFloat32(const Tensor& wide, DType dtype,
                                          const Allocator& allocator) {
  if (dtype == DType::kFloat32) return wide;
  TY_ASSIGN_OR_RETURN(Tensor narrow, Tensor::Allocate(dtype, wide.shape(), allocator));
  BestRowKernels().narrow(dtype, Floats(wide.data()), wide.size(), narrow.mutable_data());
  return narrow;
}

}  // namespace tensoryard
