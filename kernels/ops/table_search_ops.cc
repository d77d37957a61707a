// Ops that search a table by its rows.
#include "kernels/op_context.h"
#include "kernels/ops/table_kernel.h"
#include "resources/table/search/top_k.h"

namespace tensoryard {
namespace {

absl::Status TableTopK(OpContext& ctx) {
  TY_ASSIGN_OR_RETURN(const auto table, ctx.resource<Table>("table_handle"));
  TY_ASSIGN_OR_RETURN(const Metric metric,
                      table->Named(ParseMetric(ctx.attr<std::string>("metric"))));
  const Tensor& queries = ctx.input("queries");
  return ctx.Compute(CostOfSearch(*table, queries), [=, &ctx]() -> absl::StatusOr<Outputs> {
    const ShardPart* part = PartOf(ctx, *table);
    TY_ASSIGN_OR_RETURN(
        const TopRows top,
        FindTopRows(*table, queries, ctx.attr<int64_t>("k"), metric,
                    part != nullptr ? &part->hash_slots : nullptr, ctx.allocator()));
    return Outputs{top.keys, top.scores};
  });
}
TY_REGISTER_OP(
    OpDef("TableTopK")
        .Sharded(OnShards::kTopK)
        .Reads("table_handle", Table::kKind)
        .Input("queries", DType::kFloat32)
        .Attr("k", AttrType::kInt)
        .AttrOr("metric", "dot")
        .Output("keys")
        .Output("scores")
        .Doc(
            "For each query, which is shaped like a row, the keys and scores of the `k` best rows, "
            "or of all if there are fewer. The `metric` is \"dot\" or \"cosine\", with the highest "
            "score first, or \"l2\", with the lowest distance first. Of equal scores, the lower "
            "key "
            "comes first. The search is exact, and is no use of the rows."),
    TableTopK);

}  // namespace
}  // namespace tensoryard
