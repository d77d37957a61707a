#include "resources/variable/indexing.h"

#include <algorithm>

#include "absl/container/flat_hash_map.h"
#include "tensor/arithmetic.h"
#include "tensor/status.h"

namespace tensoryard {
namespace {

absl::Status CheckIndex(int64_t index, Dims shape, size_t axis) {
  if (index >= 0 && index < shape[axis]) return absl::OkStatus();
  return Invalid("index %d is not in [0, %d), axis %d of shape %s", index, shape[axis], axis,
                 ShapeString(shape));
}

absl::StatusOr<RowSelection> SelectByCoordinates(Dims shape, const Tensor& indices,
                                                 const Allocator& allocator) {
  const Dims index_shape = indices.shape();
  if (index_shape.empty() || index_shape.back() > static_cast<int64_t>(shape.size())) {
    return Invalid("indices must end in an axis of at most %d coordinates for shape %s, got %s",
                   shape.size(), ShapeString(shape), ShapeString(index_shape));
  }
  const size_t depth = index_shape.back();
  RowSelection selection{.batch_shape = ToShape(index_shape.first(index_shape.size() - 1)),
                         .row_shape = ToShape(shape.subspan(depth))};
  const absl::Span<const int64_t> coordinates = indices.values<int64_t>();
  for (size_t i = 0; i < coordinates.size(); ++i) {
    TY_RETURN_IF_ERROR(CheckIndex(coordinates[i], shape, i % depth));
  }
  const int64_t count = selection.row_size() == 0 ? 0 : NumElements(selection.batch_shape);
  // If the last axis of `indices` is empty, a tiny request can select any number of rows.
  if (count > std::max<int64_t>(indices.size(), 1 << 20)) {
    return Invalid("indices without coordinates may pick at most 2^20 rows, got %d", count);
  }
  TY_ASSIGN_OR_RETURN(selection.rows, Tensor::Zeros(DType::kInt64, {count}, allocator));
  const int64_t* next = coordinates.data();
  for (int64_t& row : selection.rows.mutable_values<int64_t>()) {
    for (size_t axis = 0; axis < depth; ++axis) row = row * shape[axis] + *next++;
  }
  return selection;
}

absl::StatusOr<RowSelection> SelectAlongAxis(Dims shape, const Tensor& indices, int64_t batch_dims,
                                             const Allocator& allocator) {
  const Dims index_shape = indices.shape();
  if (shape.empty()) return Invalid("a scalar has no axis to index");
  const size_t axis = batch_dims < 0 ? batch_dims + index_shape.size() : batch_dims;
  if (axis >= shape.size() || axis > index_shape.size() ||
      shape.first(axis) != index_shape.first(axis)) {
    return Invalid(
        "shape %s and indices %s do not share batch_dims=%d axes before the one to index",
        ShapeString(shape), ShapeString(index_shape), batch_dims);
  }
  RowSelection selection{.batch_shape = ToShape(index_shape),
                         .row_shape = ToShape(shape.subspan(axis + 1))};
  TY_ASSIGN_OR_RETURN(selection.rows, indices.Flatten().Clone(allocator));
  const int64_t per_batch = NumElements(index_shape.subspan(axis));
  const absl::Span<int64_t> rows = selection.rows.mutable_values<int64_t>();
  for (int64_t i = 0; i < indices.size(); ++i) {
    TY_RETURN_IF_ERROR(CheckIndex(rows[i], shape, axis));
    if (axis > 0) rows[i] += i / per_batch * shape[axis];
  }
  if (selection.row_size() == 0) selection.rows = selection.rows.Rows(0, 0);
  return selection;
}

}  // namespace

absl::StatusOr<RowSelection> Indexing::Select(Dims shape, const Allocator& allocator) const {
  const Allocator scratch = {.budget = allocator.budget,
                             .share_of_spare = allocator.share_of_spare};
  if (indices.dtype() != DType::kInt32 && indices.dtype() != DType::kInt64)
    return Invalid("indices must be int32 or int64, got %s", indices.spec());
  TY_ASSIGN_OR_RETURN(const Tensor wide, Cast(indices, DType::kInt64, scratch));
  return coordinates ? SelectByCoordinates(shape, wide, scratch)
                     : SelectAlongAxis(shape, wide, batch_dims, scratch);
}

absl::StatusOr<Tensor> GatherRows(const Tensor& tensor, const RowSelection& selection,
                                  const Allocator& allocator) {
  TY_ASSIGN_OR_RETURN(Tensor rows, Tensor::Allocate(tensor.dtype(), selection.shape(), allocator));
  const int64_t row_bytes = selection.row_size() * ElementSize(tensor.dtype());
  std::byte* out = rows.mutable_data();
  for (const int64_t row : selection.rows.values<int64_t>()) {
    out = std::copy_n(tensor.data() + row * row_bytes, row_bytes, out);
  }
  return std::move(rows).OwnText(allocator);
}

absl::StatusOr<DistinctRows> DistinctRows::Of(const RowSelection& selection,
                                              const Allocator& allocator) {
  constexpr int64_t kMapBytesPerRow = 40;
  const absl::Span<const int64_t> rows = selection.rows.values<int64_t>();
  TY_ASSIGN_OR_RETURN(const Reservation room, allocator.Reserve(rows.size() * kMapBytesPerRow));
  TY_ASSIGN_OR_RETURN(Tensor distinct, selection.rows.Clone(allocator));
  TY_ASSIGN_OR_RETURN(Tensor places, selection.rows.Clone(allocator));
  const absl::Span<int64_t> distinct_rows = distinct.mutable_values<int64_t>();
  absl::flat_hash_map<int64_t, int64_t> place_of(rows.size());
  for (int64_t& place : places.mutable_values<int64_t>()) {
    const int64_t row = place;
    place = place_of.try_emplace(row, place_of.size()).first->second;
    distinct_rows[place] = row;
  }
  const auto count = static_cast<int64_t>(place_of.size());
  return DistinctRows{{distinct.Rows(0, count), {count}, selection.row_shape}, std::move(places)};
}

}  // namespace tensoryard
