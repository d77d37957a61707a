// Ops that create, pool and train a table's rows.
#include <algorithm>
#include <utility>

#include "base/text.h"
#include "kernels/op_context.h"
#include "kernels/ops/table_kernel.h"
#include "resources/table/training/gradients.h"
#include "resources/table/training/lookup.h"

namespace tensoryard {
namespace {

OpDef WithPooling(OpDef def) {
  return def.OptionalInput("offsets", DType::kInt64)
      .OptionalInput("weights", DType::kFloat32)
      .AttrOr("combiner", "")
      .PooledBy("combiner")
      .RunsAhead(CostOfKeys);
}

// Returns nullopt if the op does not pool, so that each key has its own row.
absl::StatusOr<std::optional<Pooling>> PoolingOf(const OpContext& ctx) {
  const auto& combiner = ctx.attr<std::string>("combiner");
  Pooling pooling = {ctx.optional_input("offsets"), ctx.optional_input("weights"),
                     combiner == "mean"};
  const bool* keeps_float32 = ctx.call().FindAttr<bool>("keeps_float32");
  pooling.keeps_float32 = keeps_float32 != nullptr && *keeps_float32;
  if (combiner == "sum" || combiner == "mean") return pooling;
  if (combiner.empty() && !pooling.offsets && !pooling.weights) return std::nullopt;
  return Invalid("combiner must be \"sum\" or \"mean\", got %s", Quote(combiner));
}

// Bags may be empty and so outnumber the keys, in which case the bags decide the cost.
int64_t CostOf(const Table& table, const Tensor& keys, const std::optional<Pooling>& pooling) {
  if (!pooling) return table.Cost(keys);
  if (pooling->offsets) return std::max(table.Cost(keys), table.Cost(*pooling->offsets));
  return keys.size() > 0 ? table.Cost(keys) : INT64_MAX;
}

absl::Status Lookup(OpContext& ctx) {
  TY_ASSIGN_OR_RETURN(const auto table, ctx.resource<Table>("table_handle"));
  TY_ASSIGN_OR_RETURN(const auto pooling, table->Named(PoolingOf(ctx)));
  TY_ASSIGN_OR_RETURN(const LocalKeys local, LocalKeys::Of(ctx, *table, pooling));
  auto look_up = [&ctx, table, local]() -> absl::Status {
    auto outputs = std::make_shared<Outputs>(Outputs{Tensor()});
    TY_ASSIGN_OR_RETURN(
        std::optional<Write> creation,
        LookUpRows(*table, local.keys(), local.pooling(), /*stores=*/!ctx.is_repeated(),
                   ctx.allocator(), std::get<Tensor>(outputs->front()),
                   /*always_plans=*/ctx.transaction() != nullptr));
    return creation ? ctx.Commit(*std::move(creation), outputs) : ctx.Return(std::move(*outputs));
  };
  return ctx.ContinueWithRows(table, local.keys(), CostOf(*table, ctx.input("keys"), pooling),
                              std::move(look_up));
}
TY_REGISTER_OP(WithPooling(OpDef("TableLookup")
                               .Writes("table_handle", Table::kKind)
                               .Input("keys")
                               .SplitAs(Split::kKeys))
                   .AttrOr("keeps_float32", false)
                   .MostlyReads()
                   .Output("values")
                   .Doc("One row for each key, which the table's initializer creates if there is "
                        "none. A key that has not been admitted gets zeros. With a `combiner`, one "
                        "row for each bag, as in TableFindPooled."),
               Lookup);

absl::Status FindPooled(OpContext& ctx) {
  TY_ASSIGN_OR_RETURN(const auto table, ctx.resource<Table>("table_handle"));
  TY_ASSIGN_OR_RETURN(const auto pooling, table->Named(PoolingOf(ctx)));
  TY_ASSIGN_OR_RETURN(const LocalKeys local, LocalKeys::Of(ctx, *table, pooling));
  if (!pooling) return table->Reject("combiner must be \"sum\" or \"mean\", got none");
  return ctx.ComputeWithRows(
      table, local.keys(), CostOf(*table, ctx.input("keys"), pooling), [&ctx, table, local] {
        return OneOutput(FindPooledRows(*table, local.keys(), *local.pooling(),
                                        ctx.attr<bool>("counts_as_use"), ctx.allocator()));
      });
}
TY_REGISTER_OP(
    WithPooling(OpDef("TableFindPooled")
                    .Reads("table_handle", Table::kKind)
                    .Input("keys")
                    .SplitAs(Split::kKeys))
        .AttrOr("keeps_float32", false)
        .AttrOr("counts_as_use", true)
        .Output("values")
        .Doc("The \"sum\" or \"mean\", as `combiner` says, of the rows in each bag. Bags "
             "start at `offsets` in a vector of keys, or else are the keys' last axis. "
             "Each row is multiplied by its entry of `weights`, and a mean divides by "
             "their sum. An absent key counts as zeros, and an empty bag gives zeros. "
             "With `keeps_float32`, the result is not rounded to the dtype of 16-bit rows. "
             "`counts_as_use` is as in LookupTableFindV2."),
    FindPooled);

absl::StatusOr<std::optional<double>> OptionalNumber(const OpContext& ctx, absl::string_view name) {
  const std::optional<Tensor> given = ctx.optional_input(name);
  if (!given) return std::nullopt;
  if (given->rank() == 0 && given->dtype() == DType::kFloat32) return given->values<float>()[0];
  if (given->rank() == 0 && given->dtype() == DType::kFloat64) return given->values<double>()[0];
  return Invalid("%s must be a float32 or float64 scalar, got %s", name, given->spec());
}

absl::Status ApplyGradients(OpContext& ctx) {
  TY_ASSIGN_OR_RETURN(const auto table, ctx.resource<Table>("table_handle"));
  TY_ASSIGN_OR_RETURN(const auto pooling, table->Named(PoolingOf(ctx)));
  TY_ASSIGN_OR_RETURN(const LocalKeys local, LocalKeys::Of(ctx, *table, pooling));
  TY_ASSIGN_OR_RETURN(const auto given_rate, table->Named(OptionalNumber(ctx, "learning_rate")));
  TY_ASSIGN_OR_RETURN(const auto factor, table->Named(OptionalNumber(ctx, "rate_factor")));
  const StepRate rate = {given_rate, factor.value_or(1)};
  return ctx.ContinueWithRows(
      table, local.keys(), CostOf(*table, ctx.input("keys"), pooling), [=, &ctx]() -> absl::Status {
        TY_ASSIGN_OR_RETURN(const Tensor gradients, local.Take(ctx.input("gradients")));
        return ctx.Commit(
            TrainRows(*table, local.keys(), gradients, local.pooling(), rate, ctx.scratch()));
      });
}
TY_REGISTER_OP(WithPooling(OpDef("TableApplyGradients")
                               .Writes("table_handle", Table::kKind)
                               .Input("keys")
                               .SplitAs(Split::kKeys)
                               .Input("gradients", DType::kFloat32)
                               .SplitAs(Split::kFiniteRows)
                               .OptionalInput("learning_rate", DType::kFloat32))
                   .OptionalInput("rate_factor", DType::kFloat64)
                   .CopiesInputs()
                   .Doc("Sums the gradients of equal keys, and has the table's optimizer take one "
                        "step on each row. `gradients` is shaped as what TableLookup gives for the "
                        "same arguments, and is float32 or of the table's dtype. `learning_rate` "
                        "stands in for the table's, and `rate_factor` multiplies either. A "
                        "gradient or a result that is not finite is "
                        "refused."),
               ApplyGradients);

}  // namespace
}  // namespace tensoryard
