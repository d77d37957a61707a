#include "resources/table/quantization.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <utility>

#include "tensor/status.h"

namespace tensoryard {
namespace {

constexpr double kHighestStep = 255;
// Below this, the distance between two elements is a finite float32.
constexpr float kQuantizedBound = 1e38F;

// A row that is read and stored again, as by a mirror, must get the same scale. So the scale has
// only 16 significant bits, which makes its multiples exact, and is fitted to what the highest step
// reads as.
float ScaleFor(float least, float greatest) {
  constexpr int kScaleBits = 16;
  constexpr int kMostRounds = 8;
  float scale = 0;
  for (int round = 0; round < kMostRounds; ++round) {
    scale = static_cast<float>((static_cast<double>(greatest) - least) / kHighestStep);
    int exponent = 0;
    const float digits = std::round(std::ldexp(std::frexp(scale, &exponent), kScaleBits));
    scale = std::ldexp(digits, exponent - kScaleBits);
    const float highest = static_cast<float>(kHighestStep) * scale + least;
    if (std::exchange(greatest, highest) == highest) break;
  }
  return scale;
}

void QuantizeRow(absl::Span<const float> row, std::byte* to) {
  const auto [least, greatest] = std::ranges::minmax(row);
  const std::array<float, 2> scale_and_offset = {ScaleFor(least, greatest), least};
  const double steps_per_unit = scale_and_offset[0] > 0 ? 1.0 / scale_and_offset[0] : 0;
  for (const double value : row) {
    const double step = std::min((value - least) * steps_per_unit + 0.5, kHighestStep);
    *to++ = static_cast<std::byte>(static_cast<int>(step));
  }
  std::memcpy(to, scale_and_offset.data(), sizeof(scale_and_offset));
}

}  // namespace

absl::StatusOr<Tensor> Quantize(const TableSpec& spec, const Tensor& keys, const Tensor& values,
                                const Allocator& allocator) {
  const int64_t width = spec.value_width();
  const absl::Span<const float> floats = values.values<float>();
  if (!BestRowKernels().all_below(floats.data(), values.size(), kQuantizedBound)) {
    const auto* const bad =
        std::ranges::find_if_not(floats, [](float x) { return std::abs(x) < kQuantizedBound; });
    return Invalid(
        "an 8-bit row takes finite values of a magnitude below %g, but that of key %s has %g",
        kQuantizedBound, spec.KeyString(keys, (bad - floats.begin()) / width), *bad);
  }
  TY_ASSIGN_OR_RETURN(const Shape batch, spec.BatchShape(keys));
  TY_ASSIGN_OR_RETURN(
      Tensor rows,
      Tensor::Allocate(DType::kUint8, Concat(batch, {QuantizedBytes(width)}), allocator));
  for (int64_t i = 0; i < NumElements(batch); ++i)
    QuantizeRow(floats.subspan(i * width, width), rows.mutable_data() + i * QuantizedBytes(width));
  return rows;
}

absl::StatusOr<Tensor> Dequantize(const TableSpec& spec, const Tensor& rows,
                                  const Allocator& allocator) {
  const int64_t width = spec.value_width();
  const int64_t count = rows.shape().front();
  TY_ASSIGN_OR_RETURN(
      Tensor values,
      Tensor::Allocate(DType::kFloat32, Concat({count}, spec.value_shape), allocator));
  float* const floats = values.mutable_values<float>().data();
  for (int64_t i = 0; i < count; ++i)
    WidenRow(spec, rows.data() + i * QuantizedBytes(width), width, floats + i * width);
  return values;
}

void WidenRow(const TableSpec& spec, const std::byte* row, int64_t width, float* to) {
  const RowKernels& kernels = BestRowKernels();
  if (spec.is_quantized()) return kernels.dequantize(row, width, to);
  if (spec.value_dtype != DType::kFloat32) return kernels.widen(spec.value_dtype, row, width, to);
  std::memcpy(to, row, width * sizeof(float));
}

}  // namespace tensoryard
