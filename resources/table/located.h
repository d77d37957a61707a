// What a table's lookups and optimizer steps share.
#pragma once

#include <vector>

#include "resources/table/table.h"

namespace tensoryard {

inline constexpr size_t kRowsAhead = 8;  // For prefetching.

// Where the rows of a call's keys are.
struct Table::Located {
  struct Row {
    const std::byte* values = nullptr;  // Null if it is absent.
    const std::byte* slots = nullptr;   // Null if they are fresh.
  };

  std::vector<Row> rows;
  std::vector<RowNumber> numbers;  // kNoRow unless the store has the row as it is.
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
