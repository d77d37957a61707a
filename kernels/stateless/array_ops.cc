// Ops that shape, slice and join tensors.
#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>

#include "kernels/ops/slice_arguments.h"
#include "kernels/stateless/stateless.h"

namespace tensoryard {
namespace {

absl::StatusOr<Tensor> Reshape(const OpContext& ctx) {
  const Tensor& tensor = ctx.input("tensor");
  TY_ASSIGN_OR_RETURN(Shape shape, ShapeInput(ctx, "shape"));
  if (auto* const free = std::ranges::find(shape, -1); free != shape.end()) {
    *free = 1;
    TY_RETURN_IF_ERROR(CheckShape(shape));
    const int64_t rest = NumElements(shape);
    if (rest == 0 || tensor.size() % rest != 0) {
      *free = -1;
      return Invalid("cannot reshape %s to %s", tensor.spec(), ShapeString(shape));
    }
    *free = tensor.size() / rest;
  }
  return tensor.Reshape(shape);
}
TY_REGISTER_OP(StatelessOp("Reshape")
                   .Input("tensor")
                   .Input("shape", DType::kInt64)
                   .Output("output")
                   .Doc("The same elements in `shape`, in which one size may be -1."),
               Pure<Reshape>);

absl::StatusOr<Tensor> ExpandDims(const OpContext& ctx) {
  Shape shape = ctx.input("input").shape();
  TY_ASSIGN_OR_RETURN(const auto given, ctx.IntegersInput("axis", 1));
  TY_ASSIGN_OR_RETURN(const int64_t axis,
                      Axis(given.empty() ? INT64_MAX : given[0], shape.size() + 1));
  shape.insert(shape.begin() + axis, 1);
  return ctx.input("input").Reshape(shape);
}
TY_REGISTER_OP(StatelessOp("ExpandDims")
                   .Input("input")
                   .Input("axis")
                   .Output("output")
                   .Doc("Adds an axis of size 1."),
               Pure<ExpandDims>);

absl::StatusOr<Tensor> Squeeze(const OpContext& ctx) {
  const Tensor& input = ctx.input("input");
  const auto& axes = ctx.attr<IntList>("squeeze_dims");
  Shape shape = input.shape();
  for (const int64_t given : axes) {
    TY_ASSIGN_OR_RETURN(const int64_t axis, Axis(given, shape.size()));
    if (input.shape()[axis] != 1)
      return Invalid("axis %d of %s does not have size 1", given, input.spec());
    shape[axis] = -1;
  }
  shape.erase(std::remove(shape.begin(), shape.end(), axes.empty() ? 1 : -1), shape.end());
  return input.Reshape(shape);
}
TY_REGISTER_OP(StatelessOp("Squeeze")
                   .Input("input")
                   .AttrOr("squeeze_dims", IntList())
                   .Output("output")
                   .Doc("Removes these axes, or else all that have size 1."),
               Pure<Squeeze>);

absl::StatusOr<Tensor> EnsureShape(const OpContext& ctx) {
  const auto& shape = ctx.attr<PartialShape>("shape");
  if (shape.Allows(ctx.input("input").shape())) return ctx.input("input");
  return Invalid("expected the shape %s, got %s", AttrString(shape), ctx.input("input").spec());
}
TY_REGISTER_OP(StatelessOp("EnsureShape")
                   .Input("input")
                   .Attr("shape", AttrType::kShape)
                   .Output("output")
                   .Doc("Its input, which must have this shape."),
               Pure<EnsureShape>);

template <bool kOnlyCount>
absl::StatusOr<Tensor> Measure(const OpContext& ctx) {
  const Tensor& input = ctx.input("input");
  return Cast(kOnlyCount ? Tensor::Scalar(input.size()) : Tensor::Vector<int64_t>(input.shape()),
              ctx.attr<DType>("out_type"), ctx.allocator());
}
OpDef MeasureOpDef(const std::string& name) {
  return StatelessOp(name).Input("input").AttrOr("out_type", DType::kInt32).Output("output");
}
TY_REGISTER_OP(MeasureOpDef("Shape").Doc("The size of each axis."), Pure<Measure<false>>);
TY_REGISTER_OP(MeasureOpDef("Size").Doc("The number of elements."), Pure<Measure<true>>);

absl::StatusOr<Tensor> Rank(const OpContext& ctx) {
  return Tensor::Scalar(static_cast<int32_t>(ctx.input("input").rank()));
}
TY_REGISTER_OP(StatelessOp("Rank").Input("input").Output("output").Doc("The number of axes."),
               Pure<Rank>);

absl::StatusOr<Tensor> StridedSlice(const OpContext& ctx) {
  TY_ASSIGN_OR_RETURN(const SliceSpec slice, SliceOf(ctx));
  TY_ASSIGN_OR_RETURN(const StridedView view, SliceView(ctx.input("input").shape(), slice));
  return Extract(ctx.input("input"), view, ctx.allocator());
}
TY_REGISTER_OP(WithSliceArguments(StatelessOp("StridedSlice").Input("input"))
                   .Output("output")
                   .Doc("A slice, by the rules of ResourceStridedSliceAssign."),
               Pure<StridedSlice>);

absl::StatusOr<Tensor> Transpose(const OpContext& ctx) {
  const Tensor& x = ctx.input("x");
  TY_ASSIGN_OR_RETURN(const Shape order, ShapeInput(ctx, "perm"));
  Shape axes(x.rank());
  std::iota(axes.begin(), axes.end(), 0);
  if (!std::ranges::is_permutation(order, axes)) {
    return Invalid("perm must order the axes of %s, got %s", x.spec(), ShapeString(order));
  }
  const StridedView whole = WholeView(x.shape());
  StridedView view;
  for (const int64_t axis : order) {
    view.shape.push_back(whole.shape[axis]);
    view.strides.push_back(whole.strides[axis]);
  }
  return Extract(x, view, ctx.allocator());
}
TY_REGISTER_OP(StatelessOp("Transpose")
                   .Input("x")
                   .Input("perm")
                   .Output("y")
                   .Doc("Puts the axes in the order `perm`."),
               Pure<Transpose>);

absl::StatusOr<Tensor> Tile(const OpContext& ctx) {
  const Tensor& input = ctx.input("input");
  TY_ASSIGN_OR_RETURN(const Shape counts, ShapeInput(ctx, "multiples"));
  if (counts.size() != input.rank())
    return Invalid("multiples must have one for each axis of %s, got %s", input.spec(),
                   ShapeString(counts));
  const StridedView whole = WholeView(input.shape());
  StridedView view;
  for (size_t axis = 0; axis < counts.size(); ++axis) {
    view.shape.insert(view.shape.end(), {counts[axis], whole.shape[axis]});
    view.strides.insert(view.strides.end(), {0, whole.strides[axis]});
  }
  TY_RETURN_IF_ERROR(CheckShape(view.shape));
  Shape shape = counts;
  for (size_t axis = 0; axis < counts.size(); ++axis) shape[axis] *= whole.shape[axis];
  TY_ASSIGN_OR_RETURN(const Tensor copies, Extract(input, view, ctx.allocator()));
  return copies.Reshape(shape);
}
TY_REGISTER_OP(StatelessOp("Tile")
                   .Input("input")
                   .Input("multiples")
                   .Output("output")
                   .Doc("Repeats `input` so many times along each axis."),
               Pure<Tile, true>);

absl::StatusOr<Tensor> Join(const TensorList& parts, int64_t given_axis,
                            const Allocator& allocator) {
  if (parts.empty()) return Invalid("values must not be empty");
  Shape shape = parts.front().shape();
  TY_ASSIGN_OR_RETURN(const int64_t axis, Axis(given_axis, shape.size()));
  int64_t length = 0;
  for (const Tensor& part : parts) {
    if (part.rank() == shape.size()) shape[axis] = part.shape()[axis];
    if (part.shape() != shape || part.dtype() != parts.front().dtype() ||
        __builtin_add_overflow(length, shape[axis], &length)) {
      return Invalid("cannot join %s and %s along axis %d", parts.front().spec(), part.spec(),
                     axis);
    }
  }
  shape[axis] = length;
  TY_ASSIGN_OR_RETURN(Tensor whole, Tensor::Allocate(parts.front().dtype(), shape, allocator));
  StridedView place = WholeView(shape);
  for (const Tensor& part : parts) {
    place.shape = part.shape();
    CopyStrided(ElementSize(part.dtype()), part.data(), WholeView(part.shape()),
                whole.mutable_data(), place);
    place.offset += part.shape()[axis] * place.strides[axis];
  }
  return std::move(whole).OwnText(allocator);
}

absl::StatusOr<Tensor> Concatenate(const OpContext& ctx) {
  TY_ASSIGN_OR_RETURN(const int64_t axis, ctx.IntegerInput("axis"));
  return Join(ctx.list_input("values"), axis, ctx.allocator());
}
TY_REGISTER_OP(StatelessOp("ConcatV2")
                   .ListInput("values")
                   .Input("axis")
                   .Output("output")
                   .Doc("Joins tensors along an axis."),
               Pure<Concatenate>);

absl::StatusOr<Tensor> Pack(const OpContext& ctx) {
  TensorList parts = ctx.list_input("values");
  for (Tensor& part : parts) {
    Shape shape = part.shape();
    TY_ASSIGN_OR_RETURN(const int64_t axis, Axis(ctx.attr<int64_t>("axis"), shape.size() + 1));
    shape.insert(shape.begin() + axis, 1);
    TY_ASSIGN_OR_RETURN(part, part.Reshape(shape));
    if (shape == parts.front().shape()) continue;
    return Invalid("cannot stack tensors of different shapes, such as %s",
                   ctx.list_input("values")[&part - parts.data()].spec());
  }
  return Join(parts, ctx.attr<int64_t>("axis"), ctx.allocator());
}
TY_REGISTER_OP(StatelessOp("Pack")
                   .ListInput("values")
                   .AttrOr("axis", int64_t{0})
                   .Output("output")
                   .Doc("Stacks tensors of one shape along a new axis."),
               Pure<Pack>);

// A view of entry `index` along `axis` of `tensor`, without that axis.
StridedView Entry(const Tensor& tensor, int64_t axis, int64_t index) {
  StridedView view = WholeView(tensor.shape());
  view.offset = index * view.strides[axis];
  view.shape.erase(view.shape.begin() + axis);
  view.strides.erase(view.strides.begin() + axis);
  return view;
}

absl::StatusOr<Outputs> Unpack(const OpContext& ctx) {
  constexpr int64_t kMaxParts = 1 << 16;
  const Tensor& value = ctx.input("value");
  const int64_t count = ctx.attr<int64_t>("num");
  TY_ASSIGN_OR_RETURN(const int64_t axis, Axis(ctx.attr<int64_t>("axis"), value.rank()));
  if (count != value.shape()[axis] || count > kMaxParts) {
    return Invalid("num must be the size of axis %d of %s, and at most %d; got %d", axis,
                   value.spec(), kMaxParts, count);
  }
  TensorList parts;
  for (int64_t i = 0; i < count; ++i) {
    TY_ASSIGN_OR_RETURN(parts.emplace_back(),
                        Extract(value, Entry(value, axis, i), ctx.allocator()));
  }
  return Outputs{std::move(parts)};
}
TY_REGISTER_OP(StatelessOp("Unpack")
                   .Input("value")
                   .Attr("num", AttrType::kInt)
                   .AttrOr("axis", int64_t{0})
                   .ListOutput("output")
                   .Doc("The `num` entries of an axis."),
               Pure<Unpack>);

absl::StatusOr<Tensor> Gather(const OpContext& ctx) {
  const Tensor& params = ctx.input("params");
  const Dims shape = params.shape();
  TY_ASSIGN_OR_RETURN(const Tensor indices, WideIntegers(ctx, "indices"));
  TY_ASSIGN_OR_RETURN(int64_t axis, ctx.IntegerInput("axis"));
  TY_ASSIGN_OR_RETURN(axis, Axis(axis, shape.size()));
  const int64_t given = ctx.attr<int64_t>("batch_dims");
  const int64_t batch_dims = given < 0 ? given + indices.rank() : given;
  const Dims index_shape = indices.shape();
  if (batch_dims < 0 || batch_dims > axis || batch_dims > std::ssize(index_shape) ||
      shape.first(batch_dims) != index_shape.first(batch_dims)) {
    return Invalid("%s and indices %s do not share batch_dims=%d axes before axis %d",
                   params.spec(), indices.spec(), given, axis);
  }
  for (const int64_t index : indices.values<int64_t>()) {
    if (index < 0 || index >= shape[axis])
      return Invalid("index %d is not in axis %d of %s", index, axis, params.spec());
  }
  const Shape picked =
      Concat(Concat(shape.first(axis), index_shape.subspan(batch_dims)), shape.subspan(axis + 1));
  TY_ASSIGN_OR_RETURN(Tensor result, Tensor::Allocate(params.dtype(), picked, ctx.allocator()));
  const int64_t width = NumElements(shape.subspan(axis + 1)) * ElementSize(params.dtype());
  // A block is all of `axis`, at one place in the axes before it.
  const int64_t blocks_a_batch = NumElements(shape.subspan(batch_dims, axis - batch_dims));
  const int64_t indices_a_batch = NumElements(index_shape.subspan(batch_dims));
  std::byte* out = result.mutable_data();
  for (int64_t block = 0; out != result.data() + result.data_bytes(); ++block) {
    const int64_t first = block / blocks_a_batch * indices_a_batch;
    for (const int64_t index : indices.values<int64_t>().subspan(first, indices_a_batch))
      out = std::copy_n(params.data() + (block * shape[axis] + index) * width, width, out);
  }
  return std::move(result).OwnText(ctx.allocator());
}
TY_REGISTER_OP(
    StatelessOp("GatherV2")
        .Input("params")
        .Input("indices")
        .Input("axis")
        .AttrOr("batch_dims", int64_t{0})
        .Output("output")
        .Doc("The entries `indices` of an axis. The first `batch_dims` axes are those of "
             "both `params` and `indices`, and each place in them has its own indices."),
    Pure<Gather, true>);

absl::StatusOr<Tensor> OneHot(const OpContext& ctx) {
  const Tensor& on = ctx.input("on_value");
  const Tensor& off = ctx.input("off_value");
  TY_RETURN_IF_ERROR(CheckSameDType(on, off));
  if (on.rank() + off.rank() != 0)
    return Invalid("on_value and off_value must be scalars, got %s and %s", on.spec(), off.spec());
  TY_ASSIGN_OR_RETURN(const Tensor indices, WideIntegers(ctx, "indices"));
  TY_ASSIGN_OR_RETURN(const int64_t depth, ctx.IntegerInput("depth"));
  Shape shape = indices.shape();
  TY_ASSIGN_OR_RETURN(const int64_t axis, Axis(ctx.attr<int64_t>("axis"), shape.size() + 1));
  const int64_t inner = NumElements(Dims(shape).subspan(axis));
  shape.insert(shape.begin() + axis, depth);
  TY_RETURN_IF_ERROR(CheckShape(shape));
  TY_ASSIGN_OR_RETURN(Tensor result, Broadcast(off, shape, ctx.allocator()));
  const int64_t width = ElementSize(on.dtype());
  for (int64_t i = 0; i < indices.size(); ++i) {
    const int64_t index = indices.values<int64_t>()[i];
    if (index < 0 || index >= depth) continue;
    std::copy_n(on.data(), width,
                result.mutable_data() + ((i / inner * depth + index) * inner + i % inner) * width);
  }
  return result.dtype() == DType::kString ? result.Clone(ctx.allocator()) : result;
}
TY_REGISTER_OP(
    StatelessOp("OneHot")
        .Input("indices")
        .Input("depth")
        .Input("on_value", "T")
        .Input("off_value", "T")
        .AttrOr("axis", int64_t{-1})
        .Output("output")
        .Doc("A new axis of size `depth`, with `on_value` at each index that is in range."),
    Pure<OneHot, true>);

absl::StatusOr<Tensor> Fill(const OpContext& ctx) {
  TY_ASSIGN_OR_RETURN(const Shape shape, ShapeInput(ctx, "dims"));
  TY_RETURN_IF_ERROR(CheckShape(shape));
  if (ctx.input("value").rank() != 0)
    return Invalid("value must be a scalar, got %s", ctx.input("value").spec());
  return Broadcast(ctx.input("value"), shape, ctx.allocator());
}
TY_REGISTER_OP(StatelessOp("Fill").Input("dims").Input("value").Output("output").Doc(
                   "A tensor of the shape `dims`, full of `value`."),
               Pure<Fill, true>);

absl::StatusOr<Tensor> ZerosLike(const OpContext& ctx) {
  return Tensor::Zeros(ctx.input("x").dtype(), ctx.input("x").shape(), ctx.allocator());
}
TY_REGISTER_OP(StatelessOp("ZerosLike")
                   .Input("x")
                   .Output("y")
                   .Doc("Zeros or empty strings, in the dtype and shape of `x`."),
               Pure<ZerosLike>);

absl::StatusOr<Tensor> OnesLike(const OpContext& ctx) {
  TY_ASSIGN_OR_RETURN(const Tensor one,
                      Cast(Tensor::Scalar(true), ctx.input("x").dtype(), ctx.allocator()));
  return Broadcast(one, ctx.input("x").shape(), ctx.allocator());
}
TY_REGISTER_OP(
    StatelessOp("OnesLike").Input("x").Output("y").Doc("Ones, in the dtype and shape of `x`."),
    Pure<OnesLike>);

absl::StatusOr<Tensor> BroadcastTo(const OpContext& ctx) {
  TY_ASSIGN_OR_RETURN(const Shape shape, ShapeInput(ctx, "shape"));
  TY_RETURN_IF_ERROR(CheckShape(shape));
  return Broadcast(ctx.input("input"), shape, ctx.allocator());
}
TY_REGISTER_OP(StatelessOp("BroadcastTo")
                   .Input("input")
                   .Input("shape")
                   .Output("output")
                   .Doc("`input`, repeated to fill `shape`."),
               Pure<BroadcastTo, true>);

absl::StatusOr<Tensor> CutBox(const OpContext& ctx) {
  const Tensor& input = ctx.input("input");
  TY_ASSIGN_OR_RETURN(const Shape begin, ShapeInput(ctx, "begin"));
  StridedView view = WholeView(input.shape());
  TY_ASSIGN_OR_RETURN(view.shape, ShapeInput(ctx, "size"));
  if (begin.size() != input.rank() || view.shape.size() != input.rank())
    return Invalid("begin and size need an entry for each axis of %s", input.spec());
  for (size_t axis = 0; axis < input.rank(); ++axis) {
    const int64_t length = input.shape()[axis];
    const bool starts_inside = begin[axis] >= 0 && begin[axis] <= length;
    if (starts_inside && view.shape[axis] == -1) view.shape[axis] = length - begin[axis];
    if (!starts_inside || view.shape[axis] < 0 || view.shape[axis] > length - begin[axis])
      return Invalid("the slice reaches outside axis %d of %s", axis, input.spec());
    view.offset += begin[axis] * view.strides[axis];
  }
  return Extract(input, view, ctx.allocator());
}
TY_REGISTER_OP(
    StatelessOp("Slice").Input("input").Input("begin").Input("size").Output("output").Doc(
        "The part of the shape `size` from `begin` on. A size of -1 is the rest."),
    Pure<CutBox>);

template <typename Real>
absl::StatusOr<Tensor> RangeOfFloats(const OpContext& ctx) {
  std::array<Real, 3> given = {};
  Real* next = given.data();
  for (const char* name : {"start", "limit", "delta"}) {
    const Tensor& input = ctx.input(name);
    if (input.dtype() != DTypeOf<Real>::kValue || input.rank() != 0 ||
        !std::isfinite(input.values<Real>()[0])) {
      return Invalid("%s must be a finite %s scalar, got %s", name,
                     DTypeName(DTypeOf<Real>::kValue), input.spec());
    }
    *next++ = input.values<Real>()[0];
  }
  const auto [start, limit, delta] = given;
  if (delta == 0) return Invalid("delta must not be 0");
  // A longer range is refused for its size, and this one fits an integer.
  constexpr Real kLongest = 1e18;
  const auto length =
      static_cast<int64_t>(std::clamp<Real>(std::ceil((limit - start) / delta), 0, kLongest));
  TY_ASSIGN_OR_RETURN(Tensor range,
                      Tensor::Allocate(DTypeOf<Real>::kValue, {length}, ctx.allocator()));
  const absl::Span<Real> values = range.mutable_values<Real>();
  for (int64_t i = 0; i < length; ++i) values[i] = start + static_cast<Real>(i) * delta;
  return range;
}

absl::StatusOr<Tensor> Range(const OpContext& ctx) {
  if (ctx.input("start").dtype() == DType::kFloat32) return RangeOfFloats<float>(ctx);
  if (ctx.input("start").dtype() == DType::kFloat64) return RangeOfFloats<double>(ctx);
  TY_ASSIGN_OR_RETURN(const int64_t start, ctx.IntegerInput("start"));
  TY_ASSIGN_OR_RETURN(const int64_t limit, ctx.IntegerInput("limit"));
  TY_ASSIGN_OR_RETURN(const int64_t delta, ctx.IntegerInput("delta"));
  if (delta == 0) return Invalid("delta must not be 0");
  const int64_t length = RangeLength(start, limit, delta);
  TY_ASSIGN_OR_RETURN(Tensor wide, Tensor::Allocate(DType::kInt64, {length}, ctx.allocator()));
  uint64_t next = start;
  for (int64_t& value : wide.mutable_values<int64_t>())
    value = static_cast<int64_t>(std::exchange(next, next + delta));
  return Cast(wide, ctx.input("start").dtype(), ctx.allocator());
}
TY_REGISTER_OP(
    StatelessOp("Range")
        .Input("start", "T")
        .Input("limit", "T")
        .Input("delta", "T")
        .Output("output")
        .Doc("The numbers from `start`, in steps of `delta`, that come before `limit`. They "
             "are int32, int64, float32 or float64."),
    Pure<Range, true>);

}  // namespace
}  // namespace tensoryard
