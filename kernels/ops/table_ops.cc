// Ops that read and write a table's rows.
#include <algorithm>
#include <utility>

#include "kernels/op_context.h"
#include "kernels/ops/dense_buckets.h"
#include "kernels/ops/table_kernel.h"

namespace tensoryard {
namespace {

OpDef TensorFlowOp(const std::string& name) { return OpDef(name + "V2").Alias(name); }

// Commits a write that changes the rows of `keys`.
absl::Status CommitWithRows(OpContext& ctx, const std::shared_ptr<Table>& table, const Tensor& keys,
                            absl::StatusOr<Write> write) {
  if (!write.ok() || !table->is_tiered()) return ctx.Commit(std::move(write));
  const int64_t cost_bytes = table->Cost(keys);
  return ctx.ContinueWithRows(table, keys, cost_bytes,
                              [&ctx, write = std::move(write)] { return ctx.Commit(write); });
}

absl::Status Find(OpContext& ctx) {
  TY_ASSIGN_OR_RETURN(const auto table, ctx.resource<Table>("table_handle"));
  const Tensor& keys = ctx.input("keys");
  return ctx.ComputeWithRows(table, keys, table->Cost(keys), [&ctx, table] {
    const std::optional<Tensor> given = ctx.optional_input("default_value");
    const Tensor default_value =
        given ? *given : Tensor::Zeros(table->spec().value_dtype, {}).value();
    return OneOutput(table->Find(ctx.input("keys"), default_value, ctx.allocator(),
                                 ctx.attr<bool>("counts_as_use")));
  });
}
TY_REGISTER_OP(
    TensorFlowOp("LookupTableFind")
        .Reads("table_handle", Table::kKind)
        .Input("keys")
        .SplitAs(Split::kKeys)
        .OptionalInput("default_value")
        .SplitAs(Split::kRowsOrOne)
        .AttrOr("counts_as_use", true)
        .RunsAhead(CostOfKeys)
        .Output("values")
        .Doc("One row for each key. An absent key gets `default_value`: a scalar, one "
             "row, or a row for each key. Without it, zeros or empty strings. "
             "Unless `counts_as_use`, the read does not delay a row's eviction or expiry."),
    Find);

absl::Status Contains(OpContext& ctx) {
  TY_ASSIGN_OR_RETURN(const auto table, ctx.resource<Table>("table_handle"));
  const Tensor& keys = ctx.input("keys");
  return ctx.ComputeWithRows(table, keys, table->Cost(keys), [&ctx, table] {
    return OneOutput(table->Contains(ctx.input("keys"), ctx.allocator()));
  });
}
TY_REGISTER_OP(OpDef("TableContains")
                   .Reads("table_handle", Table::kKind)
                   .Input("keys")
                   .SplitAs(Split::kKeys)
                   .Output("found")
                   .Doc("One bool for each key: whether the table has it."),
               Contains);

absl::Status PrefetchRows(OpContext& ctx) {
  TY_ASSIGN_OR_RETURN(const auto table, ctx.resource<Table>("table_handle"));
  return ctx.Continue(ctx.input("keys").HeldBytes(), [&ctx, table]() -> absl::Status {
    const Tensor& keys = ctx.input("keys");
    TY_ASSIGN_OR_RETURN(const bool is_under_way, table->TryPrefetch(keys, ctx.scratch()));
    if (is_under_way) return ctx.Return({});
    return ctx.ComputeWithRows(table, keys, table->Cost(keys), [] { return Outputs(); });
  });
}
TY_REGISTER_OP(OpDef("TablePrefetch")
                   .RunsAlone()
                   .Reads("table_handle", Table::kKind)
                   .Input("keys")
                   .SplitAs(Split::kKeys)
                   .Doc("Starts to bring the rows of a table with `memory_bytes` into memory, and "
                        "waits for them only if many earlier prefetches are unfinished. It is no "
                        "use of the rows, and does nothing to any other table."),
               PrefetchRows);

absl::Status UsageOfRows(OpContext& ctx) {
  TY_ASSIGN_OR_RETURN(const auto table, ctx.resource<Table>("table_handle"));
  const Tensor& keys = ctx.input("keys");
  return ctx.ComputeWithRows(table, keys, table->Cost(keys), [&ctx, table] {
    return OneOutput(table->UsageOf(ctx.input("keys"), ctx.allocator()));
  });
}
TY_REGISTER_OP(
    OpDef("TableUsage")
        .RunsAlone()
        .Reads("table_handle", Table::kKind)
        .Input("keys")
        .SplitAs(Split::kKeys)
        .Output("usage")
        .Doc("Three int64 for each key: the nanoseconds since its row was last used, those "
             "since it was written, and its rank for LFU. They are 0 for an absent key, and "
             "in a table that has neither a cap nor a time to live."),
    UsageOfRows);

absl::Status Insert(OpContext& ctx) {
  TY_ASSIGN_OR_RETURN(const auto table, ctx.resource<Table>("table_handle"));
  TY_ASSIGN_OR_RETURN(const LocalKeys local, LocalKeys::Of(ctx, *table));
  TY_ASSIGN_OR_RETURN(const Tensor values, local.Take(ctx.input("values")));
  return CommitWithRows(ctx, table, local.keys(), table->Insert(local.keys(), values));
}
TY_REGISTER_OP(TensorFlowOp("LookupTableInsert")
                   .CopiesInputs()
                   .RunsAhead(CostOfKeys)
                   .Writes("table_handle", Table::kKind)
                   .Input("keys")
                   .SplitAs(Split::kKeys)
                   .Input("values")
                   .SplitAs(Split::kRows)
                   .Doc("Stores one row for each key. The last of equal keys wins."),
               Insert);

absl::Status Remove(OpContext& ctx) {
  TY_ASSIGN_OR_RETURN(const auto table, ctx.resource<Table>("table_handle"));
  TY_ASSIGN_OR_RETURN(const LocalKeys local, LocalKeys::Of(ctx, *table));
  return CommitWithRows(ctx, table, local.keys(), table->Remove(local.keys()));
}
TY_REGISTER_OP(TensorFlowOp("LookupTableRemove")
                   .Frees()
                   .Writes("table_handle", Table::kKind)
                   .Input("keys")
                   .SplitAs(Split::kKeys)
                   .Doc("Removes the keys. An absent key is no error."),
               Remove);

absl::Status Size(OpContext& ctx) {
  TY_ASSIGN_OR_RETURN(const auto table, ctx.resource<Table>("table_handle"));
  if (WritePlan* plan = ctx.transaction()) {
    TY_ASSIGN_OR_RETURN(const int64_t size, table->LatestSize(*plan));
    return ctx.Return({Tensor::Scalar(size)});
  }
  const ShardPart* part = PartOf(ctx, *table);
  return ctx.Return({Tensor::Scalar(part != nullptr ? table->sharded()->SizeIn(part->hash_slots)
                                                    : table->size())});
}
TY_REGISTER_OP(TensorFlowOp("LookupTableSize")
                   .Sharded(OnShards::kCount)
                   .ReadsPlan()
                   .Reads("table_handle", Table::kKind)
                   .Output("size")
                   .Doc("The number of rows, as an int64."),
               Size);

absl::Status Export(OpContext& ctx) {
  TY_ASSIGN_OR_RETURN(const auto table, ctx.resource<Table>("table_handle"));
  const TableSpec& spec = table->spec();
  const DType key_dtype = ctx.attr<DType>("Tkeys");
  const DType value_dtype = ctx.attr<DType>("Tvalues");
  if (key_dtype != spec.key_dtype || value_dtype != spec.value_dtype) {
    return table->Reject("Tkeys and Tvalues must be %s and %s, got %s and %s",
                         DTypeName(spec.key_dtype), DTypeName(spec.value_dtype),
                         DTypeName(key_dtype), DTypeName(value_dtype));
  }
  return ctx.Compute(
      table->CostOfScan(table->Describe().bytes),
      [&ctx, &spec, table]() -> absl::StatusOr<Outputs> {
        const ShardPart* part = PartOf(ctx, *table);
        TY_ASSIGN_OR_RETURN(const Table::Page page,
                            part != nullptr ? table->sharded()->Scan(
                                                  {}, part->hash_slots, /*skips=*/true, INT64_MAX,
                                                  ctx.allocator(), /*with_optimizer_slots=*/false)
                                            : table->Scan({}, INT64_MAX, ctx.allocator()));
        const auto& [keys, values, no_slots] = page.rows;
        if (spec.type != TableSpec::Type::kDense) return Outputs{keys, values};
        if (ctx.attr<bool>("as_buckets")) {
          TY_ASSIGN_OR_RETURN(const Table::Rows buckets,
                              table->Named(ToBuckets(spec, page.rows, ctx.allocator())));
          return Outputs{buckets.keys, buckets.values};
        }
        const int64_t count = keys.shape().front();
        return Outputs{*keys.Reshape({count, spec.key_width()}),
                       *values.Reshape({count, spec.value_width()})};
      });
}
TY_REGISTER_OP(TensorFlowOp("LookupTableExport")
                   .Sharded(OnShards::kEveryRow)
                   .Reads("table_handle", Table::kKind)
                   .Attr("Tkeys", AttrType::kDType)
                   .Attr("Tvalues", AttrType::kDType)
                   .AttrOr("as_buckets", false)
                   .Output("keys")
                   .Output("values")
                   .Doc("Every row at one instant, in no set order, if they fit one reply; "
                        "TableScan has no such limit. A dense table gives two matrices. With "
                        "`as_buckets`, which TensorFlow's clients always get, they are the buckets "
                        "of TensorFlow's own table, and the free ones have `empty_key`."),
               Export);

absl::Status Import(OpContext& ctx) {
  TY_ASSIGN_OR_RETURN(const auto table, ctx.resource<Table>("table_handle"));
  Table::Rows rows = {ctx.input("keys"), ctx.input("values")};
  if (table->spec().type == TableSpec::Type::kDense) {
    TY_ASSIGN_OR_RETURN(rows,
                        table->Named(FromBuckets(table->spec(), std::move(rows), ctx.scratch())));
  }
  return ctx.Commit(table->Import(rows.keys, rows.values));
}
TY_REGISTER_OP(TensorFlowOp("LookupTableImport")
                   .Sharded(OnShards::kImport)
                   .Writes("table_handle", Table::kKind)
                   .Input("keys")
                   .Input("values")
                   .Doc("Replaces the table's rows; TableDraft does so in pages. A dense table "
                        "skips rows under a reserved key. A static table that is already filled "
                        "accepts only the same rows."),
               Import);
TY_REGISTER_OP(TensorFlowOp("InitializeTable")
                   .Sharded(OnShards::kImport)
                   .Writes("table_handle", Table::kKind)
                   .Input("keys")
                   .Input("values")
                   .Doc("The same as LookupTableImportV2."),
               Import);

absl::Status DraftAppend(OpContext& ctx) {
  TY_ASSIGN_OR_RETURN(const EntryPtr draft,
                      ctx.manager().FindEntry(ctx.handle("draft"), Table::kKind));
  if (!draft->destination) return Invalid("expected a draft, got %s", draft->handle.ToString());
  const auto table = std::static_pointer_cast<Table>(draft->resource);
  const Tensor& keys = ctx.input("keys");
  return CommitWithRows(ctx, table, keys,
                        table->ImportPage(keys, ctx.input("values"), ctx.optional_input("slots"),
                                          ctx.optional_input("usage")));
}
TY_REGISTER_OP(OpDef("TableDraftAppend")
                   .Writes("draft", Table::kKind)
                   .Input("keys")
                   .SplitAs(Split::kKeys)
                   .Input("values")
                   .SplitAs(Split::kRows)
                   .OptionalInput("slots", DType::kFloat32)
                   .SplitAs(Split::kEntries)
                   .OptionalInput("usage", DType::kInt64)
                   .SplitAs(Split::kEntries)
                   .Doc("Adds one page of rows to a draft from TableDraft. Without `slots`, as "
                        "TableScanWithSlots gives them, the optimizer starts afresh on these rows. "
                        "Without `usage`, as TableUsage gives it, they count as just used."),
               DraftAppend);

}  // namespace
}  // namespace tensoryard
