// The fixed properties of a table: its type, dtypes, shapes and settings.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "resources/table/table_settings.h"
#include "resources/table/training/row_optimizers.h"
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
  // Fails unless rows are non-empty and float32, float16 or bfloat16. `what` names the feature that
  // needs such rows, for the message.
  absl::Status CheckHasArithmetic(absl::string_view what) const;

  int64_t key_width() const { return NumElements(key_shape); }
  int64_t value_width() const { return NumElements(value_shape); }
  int64_t row_bytes() const { return value_width() * ElementSize(value_dtype); }
  bool is_quantized() const { return settings.quantization != Quantization::kNone; }
  // The spec of the rows as the RowStore and effects hold them. It differs only if is_quantized.
  TableSpec Stored() const;
  // Whether a row's last optimizer slot counts its steps, by which 16-bit rows are rounded.
  bool counts_steps() const {
    return settings.optimizer != RowOptimizer::kNone && value_dtype != DType::kFloat32;
  }
  OptimizerSlotLayout optimizer_slot_layout() const;
  // How many floats a row's optimizer slots are.
  int64_t optimizer_slot_width() const { return optimizer_slot_layout().width; }
  int64_t optimizer_slot_bytes() const { return optimizer_slot_width() * sizeof(float); }

  // The batch shape K of keys shaped K + key_shape.
  absl::StatusOr<Shape> BatchShape(const Tensor& keys) const;
  // Returns K, and also checks that `values` is shaped K + value_shape.
  absl::StatusOr<Shape> BatchShape(const Tensor& keys, const Tensor& values) const;

  // Whether key number `i` of `keys` is one of `reserved_keys`.
  bool IsReserved(const Tensor& keys, int64_t i) const;
  // Key number `i` of `keys`, for a message.
  std::string KeyString(const Tensor& keys, int64_t i) const;

  bool is_sharded() const { return edition != 0; }

  // Fails, listing the differences, unless `wanted` has this spec's dtypes and, with
  // `compare_shapes`, its shapes. Of its settings, those that the attributes `given` name must
  // match. It may be sharded only if this spec is.
  absl::Status CheckSameLayout(const TableSpec& wanted, const Attrs& given = {},
                               bool compare_shapes = true) const;

  Attrs ToAttrs() const;

  Type type = Type::kMutable;
  DType key_dtype = DType::kInt64;
  Shape key_shape;  // A scalar or a vector.
  DType value_dtype = DType::kFloat32;
  Shape value_shape;
  std::vector<Tensor> reserved_keys;  // Each of key_shape.
  TableSettings settings;             // Only of a mutable table.
  // 0 unless the table is sharded over a cluster. Then it is a random number that all the shards'
  // pieces share, and that each import replaces.
  uint64_t edition = 0;
};

}  // namespace tensoryard
