#include "kernels/ops/slice_arguments.h"

#include "absl/strings/str_cat.h"

namespace tensoryard {
namespace {

absl::StatusOr<Shape> SliceVector(const OpContext& ctx, absl::string_view name) {
  const Tensor& given = ctx.input(name);
  if (given.rank() != 1 || given.size() > static_cast<int64_t>(kMaxSliceEntries)) {
    return Invalid("%s must be a vector of at most %d entries, got %s", name, kMaxSliceEntries,
                   given.spec());
  }
  TY_ASSIGN_OR_RETURN(const auto entries, ctx.IntegersInput(name, kMaxSliceEntries));
  return ToShape(entries);
}

}  // namespace

OpDef WithSliceArguments(OpDef def) {
  def.Input("begin").Input("end").Input("strides");
  for (const char* mask : {"begin", "end", "ellipsis", "new_axis", "shrink_axis"}) {
    def.AttrOr(absl::StrCat(mask, "_mask"), int64_t{0});
  }
  return def;
}

absl::StatusOr<SliceSpec> SliceOf(const OpContext& ctx) {
  SliceSpec slice{.begin_mask = ctx.attr<int64_t>("begin_mask"),
                  .end_mask = ctx.attr<int64_t>("end_mask"),
                  .ellipsis_mask = ctx.attr<int64_t>("ellipsis_mask"),
                  .new_axis_mask = ctx.attr<int64_t>("new_axis_mask"),
                  .shrink_axis_mask = ctx.attr<int64_t>("shrink_axis_mask")};
  TY_ASSIGN_OR_RETURN(slice.begin, SliceVector(ctx, "begin"));
  TY_ASSIGN_OR_RETURN(slice.end, SliceVector(ctx, "end"));
  TY_ASSIGN_OR_RETURN(slice.strides, SliceVector(ctx, "strides"));
  return slice;
}

}  // namespace tensoryard
