// Ops that combine the elements along some axes.
#include "absl/strings/str_cat.h"
#include "kernels/stateless/stateless.h"
#include "tensor/arithmetic.h"

namespace tensoryard {
namespace {

// A reduction's result, and how many input elements were combined into each of its elements.
struct Reduced {
  Tensor tensor;
  int64_t count;
};

// `neutral` is the result of reducing no elements, as 0 or 1.
absl::StatusOr<Reduced> Reduce(const OpContext& ctx, const Tensor& input, BinaryOp op,
                               bool neutral) {
  TY_ASSIGN_OR_RETURN(const auto axes, ctx.IntegersInput("axis", kMaxRank));
  std::vector<bool> is_reduced(input.rank());
  for (const int64_t given : axes) {
    TY_ASSIGN_OR_RETURN(const int64_t axis, Axis(given, input.rank()));
    is_reduced[axis] = true;
  }
  // Move the reduced axes to the front, so that reducing means combining whole rows.
  const StridedView whole = WholeView(input.shape());
  StridedView view;
  Shape shape;
  int64_t count = 1;
  for (const bool takes_reduced : {true, false}) {
    for (size_t axis = 0; axis < input.rank(); ++axis) {
      if (!takes_reduced && (!is_reduced[axis] || ctx.attr<bool>("keep_dims")))
        shape.push_back(is_reduced[axis] ? 1 : whole.shape[axis]);
      if (is_reduced[axis] != takes_reduced) continue;
      view.shape.push_back(whole.shape[axis]);
      view.strides.push_back(whole.strides[axis]);
      if (takes_reduced) count *= whole.shape[axis];
    }
  }
  TY_ASSIGN_OR_RETURN(const BinaryLoop combine, SelectLoop(op, input));
  if (input.size() == 0) {
    TY_ASSIGN_OR_RETURN(Tensor result, Cast(Tensor::Scalar(neutral), input.dtype(), ctx.scratch()));
    TY_ASSIGN_OR_RETURN(result, Broadcast(result, shape, ctx.allocator()));
    return Reduced{result, count};
  }
  TY_ASSIGN_OR_RETURN(Tensor rows, Extract(input, view, ctx.scratch()));
  const int64_t width = NumElements(shape);
  const int64_t row_bytes = width * ElementSize(input.dtype());
  // Folding in halves keeps the rounding error of a long sum small.
  for (int64_t left = count; left > 1; left -= left / 2) {
    const std::byte* const upper = rows.data() + (left - left / 2) * row_bytes;
    combine(rows.data(), upper, 1, rows.mutable_data(), left / 2 * width);
  }
  TY_ASSIGN_OR_RETURN(Tensor result, rows.Flatten().Rows(0, width).Reshape(shape));
  TY_ASSIGN_OR_RETURN(result, result.Clone(ctx.allocator()));
  return Reduced{result, count};
}

template <BinaryOp kOp, bool kIsMean = false>
absl::StatusOr<Tensor> OfNumbers(const OpContext& ctx) {
  const DType dtype = ctx.input("input").dtype();
  DType wide = IsFloating(dtype) && ElementSize(dtype) == 2 ? DType::kFloat32 : dtype;
  if (kIsMean && !IsFloating(dtype) && !IsComplex(dtype) && dtype != DType::kUint64)
    wide = dtype == DType::kBool ? dtype : DType::kInt64;
  TY_ASSIGN_OR_RETURN(const Tensor input, Cast(ctx.input("input"), wide, ctx.scratch()));
  TY_ASSIGN_OR_RETURN(Reduced reduced, Reduce(ctx, input, kOp, kOp == BinaryOp::kMultiply));
  Tensor& result = reduced.tensor;
  if (kIsMean) {
    TY_ASSIGN_OR_RETURN(const Tensor count, Cast(Tensor::Scalar(reduced.count), wide, {}));
    TY_ASSIGN_OR_RETURN(const BinaryLoop divide, SelectLoop(BinaryOp::kDivide, count));
    divide(result.data(), count.data(), 0, result.mutable_data(), result.size());
  }
  return Cast(result, dtype, ctx.allocator());
}

template <bool kIsAll>
absl::StatusOr<Tensor> OfBools(const OpContext& ctx) {
  const Tensor& input = ctx.input("input");
  if (input.dtype() != DType::kBool) return Invalid("input must be bool, got %s", input.spec());
  TY_ASSIGN_OR_RETURN(const Tensor bytes, Cast(input, DType::kUint8, ctx.scratch()));
  TY_ASSIGN_OR_RETURN(const Reduced reduced,
                      Reduce(ctx, bytes, kIsAll ? BinaryOp::kMinimum : BinaryOp::kMaximum, kIsAll));
  return Cast(reduced.tensor, DType::kBool, ctx.allocator());
}

OpDef ReductionOp(std::string name, absl::string_view result) {
  return StatelessOp(std::move(name))
      .Input("input")
      .Input("axis")
      .AttrOr("keep_dims", false)
      .Output("output")
      .Doc(absl::StrCat(result, " along the axes `axis`, which `keep_dims` leaves with size 1."));
}

TY_REGISTER_OP(ReductionOp("Sum", "The sum"), Pure<OfNumbers<BinaryOp::kAdd>, true>);
TY_REGISTER_OP(ReductionOp("Prod", "The product"), Pure<OfNumbers<BinaryOp::kMultiply>, true>);
TY_REGISTER_OP(ReductionOp("Mean", "The mean, which for integers is cut toward zero,"),
               Pure<OfNumbers<BinaryOp::kAdd, true>, true>);
TY_REGISTER_OP(ReductionOp("Any", "Whether any bool is true"), Pure<OfBools<false>, true>);
TY_REGISTER_OP(ReductionOp("All", "Whether all bools are true"), Pure<OfBools<true>, true>);

}  // namespace
}  // namespace tensoryard
