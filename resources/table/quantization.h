// 8-bit rows. One is a byte for each element, then a float32 scale and a float32 offset. An element
// reads as its byte times the scale, plus the offset.
#pragma once

#include <cstdint>

#include "absl/status/statusor.h"
#include "resources/table/table_spec.h"

namespace tensoryard {

inline int64_t QuantizedBytes(int64_t width) { return width + 2 * int64_t{sizeof(float)}; }

// Turns the float32 rows of `keys`, which have been checked against `spec`, into 8-bit rows. Each
// element becomes the nearest of 256 even steps from its row's least to its greatest.
absl::StatusOr<Tensor> Quantize(const TableSpec& spec, const Tensor& keys, const Tensor& values,
                                const Allocator& allocator);
// The reverse, for a matrix of rows.
absl::StatusOr<Tensor> Dequantize(const TableSpec& spec, const Tensor& rows,
                                  const Allocator& allocator);

// Writes a stored row of a table with float rows as float32.
void WidenRow(const TableSpec& spec, const std::byte* row, int64_t width, float* to);

}  // namespace tensoryard
