#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "resources/table/table_settings.h"
#include "tensor/tensor.h"
#include "tensor/value.h"

namespace tensoryard {

// What a table is created with, and the rules for arguments that follow from it.
struct TableSpec {
  enum class Type {
    kMutable,
    kDense,   // Has reserved keys, which cannot be stored.
    kStatic,  // Is filled once.
  };

  static constexpr int64_t kMaxKeyWidth = 1024;

  absl::Status Check() const;
  // Fails unless rows are of a kind that the daemon can compute with, as `what` needs.
  absl::Status CheckHasArithmetic(absl::string_view what) const;

  int64_t key_width() const { return NumElements(key_shape); }
  int64_t value_width() const { return NumElements(value_shape); }
  int64_t row_bytes() const { return value_width() * ElementSize(value_dtype); }
  int64_t slot_bytes() const;

  // The batch shape K of keys shaped K + key_shape.
  absl::StatusOr<Shape> BatchShape(const Tensor& keys) const;
  // The same, with `values` shaped K + value_shape.
  absl::StatusOr<Shape> BatchShape(const Tensor& keys, const Tensor& values) const;

  // Whether key number `i` of `keys` is one of `reserved_keys`.
  bool IsReserved(const Tensor& keys, int64_t i) const;
  // Key number `i` of `keys`, for a message.
  std::string KeyString(const Tensor& keys, int64_t i) const;

  bool is_sharded() const { return edition != 0; }

  // Fails, naming both, unless `wanted` has the same dtypes and, if asked, the same shapes. It may
  // lack settings, but those that it has must be the same too.
  absl::Status CheckSameLayout(const TableSpec& wanted, bool compare_shapes = true) const;

  Attrs ToAttrs() const;

  Type type = Type::kMutable;
  DType key_dtype = DType::kInt64;
  Shape key_shape;  // A scalar or a vector.
  DType value_dtype = DType::kFloat32;
  Shape value_shape;
  std::vector<Tensor> reserved_keys;  // Each of key_shape.
  TableSettings settings;             // Only of a mutable table.
  // Not 0 for a mutable table whose rows a cluster spreads over its shards. It is random, the same
  // in the piece that each shard has, and new with each import.
  uint64_t edition = 0;
};

}  // namespace tensoryard
