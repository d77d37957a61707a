// Ops on part of a variable: slices, gathers and scatters.
#include <optional>

#include "absl/strings/str_cat.h"
#include "kernels/op_context.h"
#include "kernels/ops/slice_arguments.h"
#include "resources/variable/variable.h"

namespace tensoryard {
namespace {

absl::Status AssignSlice(OpContext& ctx) {
  TY_ASSIGN_OR_RETURN(const auto variable, ctx.resource<Variable>("ref"));
  TY_ASSIGN_OR_RETURN(const SliceSpec slice, variable->Named(SliceOf(ctx)));
  return ctx.Commit(variable->AssignSlice(slice, ctx.input("value")));
}
TY_REGISTER_OP(
    WithSliceArguments(OpDef("ResourceStridedSliceAssign").Writes("ref", Variable::kKind))
        .Input("value")
        .Doc("Assigns `value`, broadcast to the slice's shape, to a strided slice."),
    AssignSlice);

absl::Status ReadSlice(OpContext& ctx) {
  TY_ASSIGN_OR_RETURN(const auto variable, ctx.resource<Variable>("ref"));
  TY_ASSIGN_OR_RETURN(const SliceSpec slice, variable->Named(SliceOf(ctx)));
  return ctx.Compute(variable->Cost(slice),
                     [=, &ctx] { return OneOutput(variable->ReadSlice(slice, ctx.allocator())); });
}
TY_REGISTER_OP(WithSliceArguments(OpDef("ResourceStridedSlice").Reads("ref", Variable::kKind))
                   .Output("output")
                   .Doc("Reads the slice that ResourceStridedSliceAssign would write. Only the "
                        "slice is copied and sent."),
               ReadSlice);

absl::Status Gather(OpContext& ctx, const Indexing& indexing) {
  TY_ASSIGN_OR_RETURN(const auto variable, ctx.resource<Variable>("resource"));
  TY_RETURN_IF_ERROR(variable->CheckDType("dtype", ctx.attr<DType>("dtype")));
  return ctx.Compute(variable->Cost(indexing), [=, &ctx] {
    WritePlan* const plan = ctx.transaction();
    return OneOutput(plan != nullptr ? variable->GatherLatest(indexing, ctx.allocator(), *plan)
                                     : variable->Gather(indexing, ctx.allocator()));
  });
}

OpDef GatherOp(std::string name) {
  return OpDef(std::move(name))
      .Reads("resource", Variable::kKind)
      .Input("indices")
      .Attr("dtype", AttrType::kDType)
      .Output("output")
      .ReadsPlan();
}

absl::Status GatherAlongAxis(OpContext& ctx) {
  return Gather(ctx,
                {.indices = ctx.input("indices"), .batch_dims = ctx.attr<int64_t>("batch_dims")});
}
TY_REGISTER_OP(GatherOp("ResourceGather")
                   .AttrOr("batch_dims", int64_t{0})
                   .AttrOr("validate_indices", true)
                   .Doc("Picks along axis `batch_dims`, giving `indices.shape + "
                        "shape[batch_dims + 1:]`. Indices are always checked."),
               GatherAlongAxis);

TY_REGISTER_OP(GatherOp("ResourceGatherNd")
                   .Doc("Picks by coordinates: `indices` of shape `B + [d]` give `B + shape[d:]`."),
               [](OpContext& ctx) {
                 return Gather(ctx, {ctx.input("indices"), /*coordinates=*/true});
               });

template <bool kCoordinates, BinaryOp... kOp>  // No op means that updates replace their rows.
absl::Status Scatter(OpContext& ctx) {
  TY_ASSIGN_OR_RETURN(const auto variable,
                      ctx.resource<Variable>(kCoordinates ? "ref" : "resource"));
  return ctx.Commit(variable->Scatter(std::optional<BinaryOp>(kOp...),
                                      {ctx.input("indices"), kCoordinates}, ctx.input("updates")));
}

OpDef ScatterOp(absl::string_view suffix, absl::string_view formula) {
  return OpDef(absl::StrCat("ResourceScatter", suffix))
      .Writes("resource", Variable::kKind)
      .Input("indices")
      .Input("updates")
      .Doc(absl::StrCat("`", formula,
                        "` for each index in order. `updates` is a scalar or has shape "
                        "`indices.shape + shape[1:]`."));
}
using enum BinaryOp;
TY_REGISTER_OP(ScatterOp("Update", "row = update"), Scatter<false>);
TY_REGISTER_OP(ScatterOp("Add", "row += update"), Scatter<false, kAdd>);
TY_REGISTER_OP(ScatterOp("Sub", "row -= update"), Scatter<false, kSubtract>);
TY_REGISTER_OP(ScatterOp("Mul", "row *= update"), Scatter<false, kMultiply>);
TY_REGISTER_OP(ScatterOp("Div", "row /= update"), Scatter<false, kDivide>);
TY_REGISTER_OP(ScatterOp("Min", "row = min(row, update)"), Scatter<false, kMinimum>);
TY_REGISTER_OP(ScatterOp("Max", "row = max(row, update)"), Scatter<false, kMaximum>);

OpDef ScatterNdOp(absl::string_view suffix, absl::string_view formula) {
  return OpDef(absl::StrCat("ResourceScatterNd", suffix))
      .Writes("ref", Variable::kKind)
      .Input("indices")
      .Input("updates")
      .AttrOr("use_locking", true)
      .Doc(absl::StrCat("`", formula,
                        "` at each coordinate in order. `indices` has shape `B + [d]`, and "
                        "`updates` is a scalar or has shape `B + shape[d:]`."));
}
TY_REGISTER_OP(ScatterNdOp("Update", "part = update"), Scatter<true>);
TY_REGISTER_OP(ScatterNdOp("Add", "part += update"), Scatter<true, kAdd>);
TY_REGISTER_OP(ScatterNdOp("Sub", "part -= update"), Scatter<true, kSubtract>);
TY_REGISTER_OP(ScatterNdOp("Min", "part = min(part, update)"), Scatter<true, kMinimum>);
TY_REGISTER_OP(ScatterNdOp("Max", "part = max(part, update)"), Scatter<true, kMaximum>);

}  // namespace
}  // namespace tensoryard
