#include "kernels/ops/dense_buckets.h"

#include <algorithm>
#include <bit>
#include <utility>

#include "base/cancellation.h"
#include "base/tensorflow_hash.h"

namespace tensoryard {
namespace {

uint64_t HashOfElement(const Tensor& keys, int64_t i) {
  if (keys.dtype() == DType::kInt32) return keys.values<int32_t>()[i];
  if (keys.dtype() == DType::kInt64) return keys.values<int64_t>()[i];
  const absl::string_view text = keys.values<absl::string_view>()[i];
  return TensorFlowHash({text.data(), text.size()});
}

uint64_t HashOfKey(const Tensor& keys, int64_t row, int64_t width) {
  if (width == 1) return HashOfElement(keys, row);
  uint64_t hash = 0;
  for (int64_t i = 0; i < width; ++i)
    hash = CombineTensorFlowHashes(hash, HashOfElement(keys, row * width + i));
  return hash;
}

}  // namespace

absl::StatusOr<Table::Rows> ToBuckets(const TableSpec& spec, const Table::Rows& rows,
                                      const Allocator& allocator) {
  const int64_t count = rows.keys.shape().front();
  // A power of 2, and within TensorFlow's default load of 0.8.
  const auto size = static_cast<int64_t>(std::bit_ceil<uint64_t>(count + count / 4 + 4));
  TY_ASSIGN_OR_RETURN(Tensor keys,
                      Tensor::Allocate(spec.key_dtype, {size, spec.key_width()}, allocator));
  TY_ASSIGN_OR_RETURN(Tensor values,
                      Tensor::Zeros(spec.value_dtype, {size, spec.value_width()}, allocator));
  const Tensor& empty_key = spec.reserved_keys.front();
  const int64_t key_bytes = empty_key.data_bytes();
  for (int64_t i = 0; i < size; ++i)
    std::copy_n(empty_key.data(), key_bytes, keys.mutable_data() + i * key_bytes);

  // Keys with the same first bucket probe the same ones, so each goes on where the last stopped.
  // Otherwise ids whose low bits are all alike would take quadratic time.
  const Allocator scratch = allocator.ForTemporaries();
  TY_ASSIGN_OR_RETURN(Tensor probe_counts, Tensor::Zeros(DType::kInt64, {size}, scratch));
  TY_ASSIGN_OR_RETURN(Tensor taken, Tensor::Zeros(DType::kBool, {size}, scratch));
  const absl::Span<bool> is_taken = taken.mutable_values<bool>();
  for (int64_t row = 0; row < count; ++row) {
    if (row % 4096 == 0) TY_RETURN_IF_ERROR(CurrentWork::CheckWanted());
    const uint64_t first = HashOfKey(rows.keys, row, spec.key_width()) & (size - 1);
    int64_t& probes = probe_counts.mutable_values<int64_t>()[first];
    uint64_t bucket = 0;
    do {  // Each probe is one bucket further from the last than that was from its own.
      const uint64_t probe = probes++;
      bucket = (first + probe * (probe + 1) / 2) & (size - 1);
    } while (std::exchange(is_taken[bucket], true));
    std::copy_n(rows.keys.data() + row * key_bytes, key_bytes,
                keys.mutable_data() + bucket * key_bytes);
    std::copy_n(rows.values.data() + row * spec.row_bytes(), spec.row_bytes(),
                values.mutable_data() + bucket * spec.row_bytes());
  }
  TY_ASSIGN_OR_RETURN(keys, std::move(keys).OwnText(allocator));
  TY_ASSIGN_OR_RETURN(values, std::move(values).OwnText(allocator));
  return Table::Rows{keys, values};
}

absl::StatusOr<Table::Rows> FromBuckets(const TableSpec& spec, Table::Rows buckets,
                                        const Allocator& allocator) {
  const int64_t count = buckets.keys.size() / spec.key_width();
  if (buckets.keys.shape() == Shape{count, spec.key_width()} &&
      buckets.values.shape() == Shape{count, spec.value_width()}) {
    TY_ASSIGN_OR_RETURN(buckets.keys, buckets.keys.Reshape(Concat({count}, spec.key_shape)));
    TY_ASSIGN_OR_RETURN(buckets.values, buckets.values.Reshape(Concat({count}, spec.value_shape)));
  }
  TY_RETURN_IF_ERROR(spec.BatchShape(buckets.keys, buckets.values).status());
  TY_ASSIGN_OR_RETURN(Tensor keys, buckets.keys.Reshape(Concat({count}, spec.key_shape)));
  TY_ASSIGN_OR_RETURN(Tensor values, buckets.values.Reshape(Concat({count}, spec.value_shape)));
  TY_ASSIGN_OR_RETURN(keys, keys.Clone(allocator));
  TY_ASSIGN_OR_RETURN(values, values.Clone(allocator));
  int64_t kept = 0;
  for (int64_t i = 0; i < count; ++i) {
    if (spec.IsReserved(keys, i)) continue;
    for (Tensor* column : {&keys, &values}) {
      const int64_t row_bytes = column->data_bytes() / count;
      std::copy_n(column->data() + i * row_bytes, row_bytes,
                  column->mutable_data() + kept * row_bytes);
    }
    ++kept;
  }
  return Table::Rows{keys.Rows(0, kept), values.Rows(0, kept)};
}

}  // namespace tensoryard
