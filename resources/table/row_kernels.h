// The arithmetic on a table's rows, in the widest vectors that the processor has.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <string>
#include <utility>
#include <vector>

#include "resources/table/table_settings.h"
#include "tensor/dtype.h"

namespace tensoryard {

// An optimizer's state for one row, as float32. It starts as `filled` times `fill`, then zeros.
struct OptimizerSlotLayout {
  void Start(float* slots) const {
    std::fill_n(std::fill_n(slots, filled, fill), width - filled, 0);
  }

  int64_t width = 0;
  int64_t filled = 0;
  float fill = 0;
};
OptimizerSlotLayout SlotsFor(const TableSettings& settings, int64_t row_width);

// One optimizer step on one row. The results may overwrite the arguments exactly.
struct RowStep {
  const float* gradient;
  const float* row;
  const float* slots;
  float* new_row;
  float* new_slots;
};

// Every set gives the same bits. `dtype` is float16 or bfloat16, and counts are of elements.
struct RowKernels {
  void (*widen)(DType dtype, const std::byte* from, int64_t count, float* to);
  // To the nearest, ties to even.
  void (*narrow)(DType dtype, const float* from, int64_t count, std::byte* to);
  // Whether every magnitude is less than `bound`, which a NaN's is not.
  bool (*all_below)(const float* values, int64_t count, float bound);
  void (*add_scaled)(const float* values, float scale, int64_t count, float* sums);
  void (*step)(const TableSettings& settings, float learning_rate, int64_t width,
               const RowStep& step);
};

const RowKernels& BestRowKernels();
// By name: one set that takes an element at a time, then each that this processor can run. For
// tests and benchmarks, while no other thread chooses kernels.
std::vector<std::pair<std::string, RowKernels>> AllRowKernels();

inline bool HasRowKernels(DType dtype) {
  return dtype == DType::kFloat32 || dtype == DType::kFloat16 || dtype == DType::kBfloat16;
}
// The least magnitude that such a dtype rounds to infinity.
float OverflowBound(DType dtype);

}  // namespace tensoryard
