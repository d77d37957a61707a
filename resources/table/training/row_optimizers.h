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

// The layout of one row's optimizer slots: `width` floats. Initially the first `filled` of them are
// `fill`, and the rest are 0.
struct OptimizerSlotLayout {
  void Start(float* slots) const {
    std::fill_n(std::fill_n(slots, filled, fill), width - filled, 0);
  }

  int64_t width = 0;
  int64_t filled = 0;
  float fill = 0;
};
OptimizerSlotLayout OptimizerSlotsFor(const TableSettings& settings, int64_t row_width);

// The arguments of one optimizer step on one row. `new_row` may equal `row`, and `new_slots` may
// equal `slots`, but they must not overlap partly.
struct RowStep {
  const float* gradient;
  const float* row;
  const float* slots;
  float* new_row;
  float* new_slots;
  // Whether `row` is as the initializer made it. FTRL then starts from its optimizer slots alone,
  // as TensorFlow's does. It otherwise carries on from `row`.
  bool is_initial = false;
};

// The row functions, compiled for one instruction set. All instruction sets give bit-identical
// results. `dtype` is float16 or bfloat16, and `count` is in elements.
struct RowKernels {
  void (*widen)(DType dtype, const std::byte* from, int64_t count, float* to);
  // The same for an 8-bit row, as quantization.h describes it.
  void (*dequantize)(const std::byte* row, int64_t count, float* to);
  // Rounds to the nearest value, ties to even.
  void (*narrow)(DType dtype, const float* from, int64_t count, std::byte* to);
  // Replaces each value by one of its two neighbours that `dtype` can hold, so that on average it
  // does not change. The choice depends only on `seed`, `step` and the value's position.
  void (*round_stochastically)(DType dtype, uint32_t seed, uint32_t step, int64_t count,
                               float* values);
  // Whether every magnitude is less than `bound`. False if there is a NaN.
  bool (*all_below)(const float* values, int64_t count, float bound);
  void (*add_scaled)(const float* values, float scale, int64_t count, float* sums);
  void (*step)(const TableSettings& settings, float learning_rate, int64_t width,
               const RowStep& step);
};

const RowKernels& BestRowKernels();
// The scalar kernels, then the kernels of each instruction set that this processor has, with their
// names. For tests and benchmarks. Not safe while another thread chooses kernels.
std::vector<std::pair<std::string, RowKernels>> AllRowKernels();

inline bool HasRowKernels(DType dtype) {
  return dtype == DType::kFloat32 || dtype == DType::kFloat16 || dtype == DType::kBfloat16;
}
// The least float32 magnitude that rounds to infinity in `dtype`, which must have row kernels.
float OverflowBound(DType dtype);

}  // namespace tensoryard
