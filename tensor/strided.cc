#include "tensor/strided.h"

#include <algorithm>
#include <cstring>

#include "tensor/status.h"

namespace tensoryard {
namespace {

bool Bit(int64_t mask, size_t entry) { return ((mask >> entry) & 1) != 0; }

// Narrows one axis as Python's slice does, and appends it to `view`.
void AppendRange(const SliceSpec& slice, size_t entry, int64_t size, int64_t axis_stride,
                 StridedView& view) {
  const int64_t step = slice.strides[entry];
  const int64_t lowest = step > 0 ? 0 : -1;
  const int64_t highest = step > 0 ? size : size - 1;
  const auto bound = [&](int64_t index) {
    return std::clamp(index < 0 ? index + size : index, lowest, highest);
  };
  const int64_t first =
      Bit(slice.begin_mask, entry) ? (step > 0 ? lowest : highest) : bound(slice.begin[entry]);
  const int64_t stop =
      Bit(slice.end_mask, entry) ? (step > 0 ? highest : lowest) : bound(slice.end[entry]);
  const int64_t distance = step > 0 ? stop - first : first - stop;
  const int64_t count = distance > 0 ? 1 + std::abs((distance - 1) / step) : 0;
  view.shape.push_back(count);
  // A step that is never taken may be too large to multiply.
  view.strides.push_back(count > 1 ? step * axis_stride : 0);
  if (count > 0) view.offset += first * axis_stride;
}

// The number of axes that the entries other than an ellipsis use up.
absl::StatusOr<size_t> CountIndexedAxes(Dims shape, const SliceSpec& slice) {
  const size_t entries = slice.begin.size();
  if (slice.end.size() != entries || slice.strides.size() != entries) {
    return Invalid("begin, end and strides must be equally long, got %d, %d and %d entries",
                   entries, slice.end.size(), slice.strides.size());
  }
  if (entries > kMaxSliceEntries) {
    return Invalid("a slice may have at most %d entries, got %d", kMaxSliceEntries, entries);
  }
  size_t ellipses = 0;
  size_t indexed = 0;
  for (size_t entry = 0; entry < entries; ++entry) {
    if (Bit(slice.ellipsis_mask, entry)) {
      ++ellipses;
    } else if (!Bit(slice.new_axis_mask, entry)) {
      ++indexed;
    }
  }
  if (ellipses > 1) return Invalid("a slice may have one ellipsis, got %d", ellipses);
  if (indexed > shape.size()) {
    return Invalid("shape %s has %d axes, but the slice indexes %d", ShapeString(shape),
                   shape.size(), indexed);
  }
  return indexed;
}

struct Axis {
  int64_t size;
  int64_t from_stride;
  int64_t to_stride;
};

template <int64_t kSize>
void CopyElements(const std::byte* source, std::byte* destination, Axis axis) {
  for (int64_t i = 0; i < axis.size; ++i) {
    std::memcpy(destination + i * axis.to_stride, source + i * axis.from_stride, kSize);
  }
}

void CopyAxes(int64_t element_size, const std::byte* source, std::byte* destination,
              absl::Span<const Axis> axes) {
  const Axis axis = axes.front();
  if (axes.size() > 1) {
    for (int64_t i = 0; i < axis.size; ++i) {
      CopyAxes(element_size, source + i * axis.from_stride, destination + i * axis.to_stride,
               axes.subspan(1));
    }
    return;
  }
  if (axis.from_stride == element_size && axis.to_stride == element_size) {
    std::memcpy(destination, source, axis.size * element_size);
    return;
  }
  switch (element_size) {
    // clang-format off
    case 1: return CopyElements<1>(source, destination, axis);
    case 2: return CopyElements<2>(source, destination, axis);
    case 4: return CopyElements<4>(source, destination, axis);
    case 8: return CopyElements<8>(source, destination, axis);
    default: return CopyElements<16>(source, destination, axis);
      // clang-format on
  }
}

}  // namespace

StridedView WholeView(Dims shape) {
  StridedView view{.shape = ToShape(shape), .strides = Shape(shape.size())};
  int64_t stride = 1;
  for (size_t axis = shape.size(); axis-- > 0;) {
    view.strides[axis] = stride;
    stride *= shape[axis];
  }
  return view;
}

absl::StatusOr<StridedView> SliceView(Dims shape, const SliceSpec& slice) {
  TY_ASSIGN_OR_RETURN(const size_t indexed, CountIndexedAxes(shape, slice));
  const Shape strides = WholeView(shape).strides;
  StridedView view;
  size_t axis = 0;
  const auto keep_axes = [&](size_t count) {
    for (; count > 0; --count, ++axis) {
      view.shape.push_back(shape[axis]);
      view.strides.push_back(strides[axis]);
    }
  };
  for (size_t entry = 0; entry < slice.begin.size(); ++entry) {
    const int64_t step = slice.strides[entry];
    if (Bit(slice.ellipsis_mask, entry)) {
      keep_axes(shape.size() - indexed);
    } else if (Bit(slice.new_axis_mask, entry)) {
      view.shape.push_back(1);
      view.strides.push_back(0);
    } else if (Bit(slice.shrink_axis_mask, entry)) {
      const int64_t index = slice.begin[entry];
      if (step <= 0) return Invalid("a single index needs a positive stride, got %d", step);
      if (index < -shape[axis] || index >= shape[axis]) {
        return Invalid("index %d is out of range for axis %d of shape %s", index, axis,
                       ShapeString(shape));
      }
      view.offset += (index < 0 ? index + shape[axis] : index) * strides[axis];
      ++axis;
    } else {
      if (step == 0) return Invalid("the stride of slice entry %d must not be 0", entry);
      AppendRange(slice, entry, shape[axis], strides[axis], view);
      ++axis;
    }
  }
  keep_axes(shape.size() - axis);
  TY_RETURN_IF_ERROR(CheckShape(view.shape));  // New axes can take it past the highest rank.
  return view;
}

absl::StatusOr<StridedView> BroadcastView(Dims shape, Dims target) {
  const Shape strides = WholeView(shape).strides;
  StridedView view{.shape = ToShape(target), .strides = Shape(target.size(), 0)};
  for (size_t back = 1; back <= shape.size(); ++back) {
    const int64_t size = shape[shape.size() - back];
    if (size == 1) continue;
    if (back > target.size() || size != target[target.size() - back]) {
      return Invalid("the value must broadcast to shape %s, got shape %s", ShapeString(target),
                     ShapeString(shape));
    }
    view.strides[target.size() - back] = strides[shape.size() - back];
  }
  return view;
}

void CopyStrided(int64_t element_size, const std::byte* source, const StridedView& from,
                 std::byte* destination, const StridedView& to) {
  if (NumElements(to.shape) == 0) return;
  // Merge adjacent axes that are contiguous in both views, so that each copy is longer.
  absl::InlinedVector<Axis, 4> axes = {{1, 0, 0}};
  for (size_t i = 0; i < to.shape.size(); ++i) {
    const Axis axis = {to.shape[i], from.strides[i] * element_size, to.strides[i] * element_size};
    if (axis.size == 1) continue;
    Axis& outer = axes.back();
    if (outer.size == 1 || (outer.from_stride == axis.size * axis.from_stride &&
                            outer.to_stride == axis.size * axis.to_stride)) {
      outer = {outer.size * axis.size, axis.from_stride, axis.to_stride};
    } else {
      axes.push_back(axis);
    }
  }
  CopyAxes(element_size, source + from.offset * element_size,
           destination + to.offset * element_size, axes);
}

absl::StatusOr<Tensor> Extract(const Tensor& tensor, const StridedView& view,
                               const Allocator& allocator) {
  TY_ASSIGN_OR_RETURN(Tensor part, Tensor::Allocate(tensor.dtype(), view.shape, allocator));
  CopyStrided(ElementSize(tensor.dtype()), tensor.data(), view, part.mutable_data(),
              WholeView(view.shape));
  return std::move(part).OwnText(allocator);
}

absl::StatusOr<Tensor> Broadcast(const Tensor& tensor, Dims shape, const Allocator& allocator) {
  if (Dims(tensor.shape()) == shape) return tensor;
  TY_ASSIGN_OR_RETURN(const StridedView view, BroadcastView(tensor.shape(), shape));
  return Extract(tensor, view, allocator);
}

}  // namespace tensoryard
