// Ops that go over all of a table's rows, page by page.
#include <utility>

#include "kernels/op_context.h"
#include "kernels/ops/table_kernel.h"
#include "resources/table/training/lookup.h"

namespace tensoryard {
namespace {

// Small, because a larger page would delay lookups while it is copied and sent.
constexpr int64_t kScanPageBytes = 512 << 10;

absl::StatusOr<Table::Cursor> CursorOf(const OpContext& ctx, const Table& table) {
  const std::optional<Tensor> given = ctx.optional_input("cursor");
  if (!given) return Table::Cursor();
  if (given->dtype() != DType::kInt64 || given->shape() != Shape{2})
    return table.Reject("cursor must be the int64[2] of the last page, got %s", given->spec());
  return Table::Cursor{given->values<int64_t>()[0], given->values<int64_t>()[1]};
}

Tensor ToTensor(Table::Cursor cursor) {
  return Tensor::Vector<int64_t>({cursor.contents, cursor.position});
}

absl::StatusOr<Table::Page> ReadPage(const OpContext& ctx, Table& table, Table::Cursor cursor,
                                     int64_t max_bytes, const Allocator& allocator,
                                     bool with_slots) {
  const ShardPart* part = PartOf(ctx, table);
  return part != nullptr ? table.sharded()->Scan(cursor, part->hash_slots, /*skips=*/false,
                                                 max_bytes, allocator, with_slots)
                         : table.Scan(cursor, max_bytes, allocator, with_slots);
}

template <bool kWithSlots>
absl::Status Scan(OpContext& ctx) {
  TY_ASSIGN_OR_RETURN(const auto table, ctx.resource<Table>("table_handle"));
  TY_ASSIGN_OR_RETURN(const int64_t max_bytes, ctx.PageBytes());
  TY_ASSIGN_OR_RETURN(const Table::Cursor cursor, CursorOf(ctx, *table));
  return ctx.Compute(table->CostOfScan(max_bytes), [=, &ctx]() -> absl::StatusOr<Outputs> {
    TY_ASSIGN_OR_RETURN(const Table::Page page,
                        ReadPage(ctx, *table, cursor, max_bytes, ctx.allocator(), kWithSlots));
    Outputs outputs = {page.rows.keys, page.rows.values, ToTensor(page.next),
                       Tensor::Scalar(page.last)};
    if (kWithSlots) outputs.emplace_back(*page.rows.optimizer_slots);
    return outputs;
  });
}
OpDef ScanOp(const std::string& name) {
  return OpDef(name)
      .Sharded(OnShards::kPage)
      .Reads("table_handle", Table::kKind)
      .OptionalInput("cursor")
      .AttrOr("max_bytes", kScanPageBytes)
      .Output("keys")
      .Output("values")
      .Output("cursor")
      .Output("done");
}
TY_REGISTER_OP(ScanOp("TableScan")
                   .Doc("One page of an export. Pass each page's `cursor` on until `done`. A row "
                        "that is there throughout comes once and whole. ABORTED if an import "
                        "replaces the rows meanwhile."),
               Scan<false>);
TY_REGISTER_OP(
    ScanOp("TableScanWithSlots")
        .Output("slots")
        .Doc("Like TableScan, with each row's optimizer state from the same instant, as a "
             "float32 matrix. It has no columns if there is none."),
    Scan<true>);

// The sum of a hash of each row with its key. Users keep such sums, so it must never change.
uint64_t DigestOf(const Table& table, const Table::Rows& rows) {
  const TableSpec& spec = table.spec();
  if (spec.value_width() == 0) return 0;
  const KeyFormat row_format(spec.value_dtype, spec.value_width());
  InitialRows initial_rows(table);
  uint64_t sum = 0;
  for (int64_t i = 0; i < table.key_format().Count(rows.keys); ++i) {
    const std::byte* key = table.key_format().At(rows.keys, i);
    const std::byte* row = row_format.At(rows.values, i);
    if (!initial_rows.Has(key, row)) sum += row_format.Hash(row, table.key_format().Hash(key, 0));
  }
  return sum;
}

absl::Status TableDigest(OpContext& ctx) {
  constexpr int kPagesPerCall = 128;
  TY_ASSIGN_OR_RETURN(const auto table, ctx.resource<Table>("table_handle"));
  TY_ASSIGN_OR_RETURN(const Table::Cursor cursor, CursorOf(ctx, *table));
  return ctx.Compute(table->CostOfScan(table->DumpBytes()), [=, &ctx]() -> absl::StatusOr<Outputs> {
    Table::Page page = {.next = cursor};
    uint64_t sum = 0;
    for (int i = 0; i < kPagesPerCall && !page.last; ++i) {
      TY_RETURN_IF_ERROR(CurrentWork::CheckWanted());
      TY_ASSIGN_OR_RETURN(page, ReadPage(ctx, *table, page.next, kScanPageBytes, ctx.scratch(),
                                         /*with_slots=*/false));
      if (page.rows.keys.size() == 0) break;  // The next rows are on another shard.
      sum += DigestOf(*table, page.rows);
    }
    return Outputs{Tensor::Scalar(sum), ToTensor(page.next), Tensor::Scalar(page.last)};
  });
}
TY_REGISTER_OP(
    OpDef("TableDigest")
        .Sharded(OnShards::kPage)
        .Reads("table_handle", Table::kKind)
        .OptionalInput("cursor")
        .Output("digest")
        .Output("cursor")
        .Output("done")
        .Doc("Goes over the rows as TableScan does, but gives only a uint64 hash of them. The "
             "sum of the pages' hashes, modulo 2^64, is equal for tables with equal rows. Rows "
             "that are as the initializer makes them do not count."),
    TableDigest);

absl::Status TableContentsId(OpContext& ctx) {
  TY_ASSIGN_OR_RETURN(const auto table, ctx.resource<Table>("table_handle"));
  // Mixed, because clients must not learn an edition, which seeds the index.
  const uint64_t id =
      MixBits(table->spec().is_sharded() ? table->spec().edition : table->generation()) >> 32;
  return ctx.Return({Tensor::Scalar(static_cast<int64_t>(id))});
}
TY_REGISTER_OP(OpDef("TableContentsId")
                   .ReadsPlan()
                   .Reads("table_handle", Table::kKind)
                   .Output("id")
                   .Doc("A number that changes when a draft, a restore or a rollback replaces the "
                        "table's rows."),
               TableContentsId);

}  // namespace
}  // namespace tensoryard
