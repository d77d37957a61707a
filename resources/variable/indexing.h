// Turns the index tensors of gathers and scatters into checked row numbers.
#pragma once

#include <cstdint>

#include "absl/status/statusor.h"
#include "tensor/tensor.h"

namespace tensoryard {

// Selected rows of a tensor that is seen as a matrix, whose leading axes number the rows.
struct RowSelection {
  int64_t row_size() const { return NumElements(row_shape); }
  // The shape of all the selected rows together.
  Shape shape() const { return Concat(batch_shape, row_shape); }

  Tensor rows;  // An int64 vector of valid row numbers. Empty if the rows have no elements.
  Shape batch_shape;
  Shape row_shape;
};

// How an int32 or int64 tensor picks rows.
struct Indexing {
  // Selects rows of a tensor of `shape`. Fails, naming the first bad index, unless every index lies
  // within its axis.
  absl::StatusOr<RowSelection> Select(Dims shape, const Allocator& allocator) const;

  Tensor indices;
  // If `coordinates` is set, the last axis of `indices` holds coordinates, as in GatherNd.
  // Otherwise each index picks along axis `batch_dims`, as in Gather: the tensor and `indices`
  // share the axes before that one.
  bool coordinates = false;
  int64_t batch_dims = 0;
};

// Copies the selected rows of `tensor` out, in the selection's shape.
absl::StatusOr<Tensor> GatherRows(const Tensor& tensor, const RowSelection& selection,
                                  const Allocator& allocator);

// A selection without repeats, for updating a copy of the rows and then writing each back once.
struct DistinctRows {
  static absl::StatusOr<DistinctRows> Of(const RowSelection& selection, const Allocator& allocator);

  RowSelection selection;
  Tensor places;  // For each row of the original selection, its position in `selection`.
};

}  // namespace tensoryard
