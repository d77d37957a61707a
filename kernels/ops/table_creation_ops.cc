// Ops that create, open, alter or rename a table.
#include <functional>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "kernels/op_context.h"
#include "kernels/ops/table_kernel.h"
#include "resources/names.h"
#include "resources/table/table.h"

namespace tensoryard {
namespace {

ResourceManager::Factory TableFactory(TableSpec spec, bool is_draft) {
  return [spec = std::move(spec), is_draft](const Handle& handle, WritePlan& plan) {
    return Table::Create(handle, spec, *plan.allocator().budget, is_draft);
  };
}

// Opens or creates a table. An existing table's dtypes must match `spec`, and with `strict` its
// shapes too.
absl::Status Open(OpContext& ctx, const Handle& handle, const TableSpec& spec, bool strict) {
  TY_RETURN_IF_ERROR(CheckTableSpec(handle, spec, ctx.max_message_bytes()));
  auto check = [spec, strict, given = GivenSettings(ctx.call())](const Resource& table) {
    return table.Named(
        static_cast<const Table&>(table).CurrentSpec().CheckSameLayout(spec, given, strict));
  };
  ctx.manager().FindOrCreate(handle, TableFactory(spec, /*is_draft=*/false), ctx.origin(),
                             ctx.ReturnOpened(std::move(check)));
  return absl::OkStatus();
}

// Opens the table that TensorFlow's naming rules choose.
absl::Status OpenAsTensorFlow(OpContext& ctx, const TableSpec& spec) {
  TY_ASSIGN_OR_RETURN(Handle handle, ctx.NamedHandle(Table::kKind));
  if (handle.name.empty() && ctx.attr<bool>("use_node_name_sharing")) {
    handle.name = ctx.call().node_name;
  } else if (handle.name.empty()) {
    TY_RETURN_IF_ERROR(spec.Check());
    // Within a scope, equal calls share a table, as they share a kernel in eager TensorFlow.
    std::string call = absl::StrCat(ctx.call().def->name, " ", ctx.call().node_name);
    for (const auto& attr : ctx.call().attrs) absl::StrAppend(&call, " ", AttrString(*attr));
    absl::StrAppend(&call, DTypeName(spec.key_dtype), ShapeString(spec.key_shape),
                    absl::StrJoin(spec.value_shape, ","));
    for (const Tensor& key : spec.reserved_keys) call += spec.KeyString(key, 0);
    handle.name = absl::StrCat("unnamed ", absl::Hex(std::hash<std::string>()(call)));
    TY_ASSIGN_OR_RETURN(handle.scope, ctx.RequireScope());
  }
  TY_RETURN_IF_ERROR(CheckTableName(handle));
  return Open(ctx, handle, spec, /*strict=*/false);
}

OpDef TensorFlowTable(const std::string& name) {
  return OpDef(name + "V2")
      .Alias(name)
      .NameAttrs()
      .AttrOr("use_node_name_sharing", false)
      .Attr("value_dtype", AttrType::kDType)
      .ResourceOutput("table_handle", Table::kKind)
      .Opens()
      .UsesScope();
}

TableSpec DTypesOf(const OpContext& ctx) {
  return {.key_dtype = ctx.attr<DType>("key_dtype"), .value_dtype = ctx.attr<DType>("value_dtype")};
}

absl::Status MutableOfTensors(OpContext& ctx) {
  TableSpec spec = DTypesOf(ctx);
  TY_ASSIGN_OR_RETURN(spec.value_shape, ctx.KnownShape("value_shape"));
  return OpenAsTensorFlow(ctx, spec);
}
TY_REGISTER_OP(
    TensorFlowTable("MutableHashTableOfTensors")
        .Attr("key_dtype", AttrType::kDType)
        .AttrOr("value_shape", PartialShape{})
        .Doc("Creates a table whose rows have `value_shape`, or opens the table of that name if "
             "its dtypes match. Without a `shared_name` the table takes the node's name if "
             "`use_node_name_sharing` is set, and is otherwise private to the request's scope."),
    MutableOfTensors);

absl::Status MutableOfScalars(OpContext& ctx) { return OpenAsTensorFlow(ctx, DTypesOf(ctx)); }
TY_REGISTER_OP(TensorFlowTable("MutableHashTable")
                   .Attr("key_dtype", AttrType::kDType)
                   .Doc("Like MutableHashTableOfTensorsV2, with scalar values."),
               MutableOfScalars);

absl::Status Static(OpContext& ctx) {
  TableSpec spec = DTypesOf(ctx);
  spec.type = TableSpec::Type::kStatic;
  return OpenAsTensorFlow(ctx, spec);
}
TY_REGISTER_OP(TensorFlowTable("HashTable")
                   .Attr("key_dtype", AttrType::kDType)
                   .Doc("Like MutableHashTableV2, for a static table: InitializeTableV2 fills it "
                        "once, and it cannot be read before that or changed after."),
               Static);

absl::Status Dense(OpContext& ctx) {
  const Tensor& empty_key = ctx.input("empty_key");
  TableSpec spec{.type = TableSpec::Type::kDense,
                 .key_dtype = empty_key.dtype(),
                 .key_shape = empty_key.shape(),
                 .value_dtype = ctx.attr<DType>("value_dtype"),
                 .reserved_keys = {empty_key}};
  if (auto deleted_key = ctx.optional_input("deleted_key"))
    spec.reserved_keys.push_back(*deleted_key);
  TY_ASSIGN_OR_RETURN(spec.value_shape, ctx.KnownShape("value_shape"));
  if (const double load = ctx.attr<double>("max_load_factor"); !(load > 0 && load < 1)) {
    return Invalid("max_load_factor must be between 0 and 1, got %g", load);
  }
  if (const int64_t buckets = ctx.attr<int64_t>("initial_num_buckets");
      buckets < 1 || buckets > RowStore::kMaxRows) {
    return Invalid("initial_num_buckets must be 1 to %d, got %d", RowStore::kMaxRows, buckets);
  }
  return OpenAsTensorFlow(ctx, spec);
}
TY_REGISTER_OP(TensorFlowTable("MutableDenseHashTable")
                   .Input("empty_key", "key")
                   .OptionalInput("deleted_key", "key")
                   .AttrOr("value_shape", PartialShape{})
                   .AttrOr("initial_num_buckets", int64_t{131072})
                   .AttrOr("max_load_factor", 0.8)
                   .Doc("Like MutableHashTableOfTensorsV2, with keys of the dtype and shape of "
                        "`empty_key`, a scalar or a vector. That and `deleted_key` cannot be "
                        "stored. The two sizing attributes are checked and have no effect."),
               Dense);

OpDef WithLayoutAttrs(OpDef def) {
  def.Attr("key_dtype", AttrType::kDType)
      .AttrOr("key_shape", PartialShape{})
      .Attr("value_dtype", AttrType::kDType)
      .AttrOr("value_shape", PartialShape{})
      .AttrOr("sharded", false);
  for (const auto& setting : TableSettings::Declarations())
    def.OptionalAttr(setting.name, setting.type);
  return def;
}

absl::Status OpenTable(OpContext& ctx) {
  TY_ASSIGN_OR_RETURN(const Handle handle, ctx.NamedHandle(Table::kKind));
  TY_ASSIGN_OR_RETURN(const TableSpec spec,
                      TableSpecOf(ctx.call(), handle, ctx.max_message_bytes()));
  return Open(ctx, handle, spec, /*strict=*/true);
}
TY_REGISTER_OP(
    WithLayoutAttrs(OpDef("OpenTable").Sharded(OnShards::kOpen).NameAttrs())
        .PinnedOutput("table_handle", Table::kKind)
        .Opens()
        .Doc("Creates a mutable table, or opens the table of that name if its dtypes and shapes "
             "all match, and each setting that is given has its present or its original value. "
             "docs/training.md has the settings and their defaults. A cluster spreads the rows of "
             "a `sharded` table "
             "over its shards. The handle is pinned to its incarnation."),
    OpenTable);

absl::Status TableDraft(OpContext& ctx) {
  TY_ASSIGN_OR_RETURN(const uint64_t scope, ctx.RequireScope());
  TY_ASSIGN_OR_RETURN(Handle destination, Canonical(ctx.handle("table_handle"), Table::kKind));
  TY_ASSIGN_OR_RETURN(TableSpec spec,
                      TableSpecOf(ctx.call(), destination, ctx.max_message_bytes()));
  const absl::StatusOr<EntryPtr> existing = ctx.manager().FindEntry(destination);
  if (ctx.attr<bool>("ignore_existing")) {
    destination.incarnation = 0;
  } else if (existing.ok()) {
    const auto& table = static_cast<const Table&>(*(*existing)->resource);
    TableSpec current = table.CurrentSpec();
    TY_RETURN_IF_ERROR(table.Named(current.CheckSameLayout(spec, GivenSettings(ctx.call()))));
    spec = std::move(current);
    if (spec.is_sharded()) spec.edition = NewId();
    destination = (*existing)->handle;
  } else if (destination.incarnation != 0) {
    return existing.status();
  }
  ctx.manager().CreateDraft(destination, scope, TableFactory(std::move(spec), /*is_draft=*/true),
                            ctx.origin(), ctx.ReturnOpened());
  return absl::OkStatus();
}
TY_REGISTER_OP(
    WithLayoutAttrs(
        OpDef("TableDraft").Sharded(OnShards::kStartDraft).Writes("table_handle", Table::kKind))
        .AttrOr("ignore_existing", false)
        .PinnedOutput("draft", Table::kKind)
        .UsesScope()
        .Doc("Starts a paged import: gives an empty private table to fill with TableDraftAppend. "
             "CommitDraft then replaces the rows of `table_handle` with it, or creates that table. "
             "If it exists, it must match as in OpenTable, and keeps its settings. With "
             "`ignore_existing` it need not match, but then only ReplaceResources can commit the "
             "draft."),
    TableDraft);

absl::Status TableAlter(OpContext& ctx) {
  TY_ASSIGN_OR_RETURN(const auto table, ctx.resource<Table>("table_handle"));
  if (!table->is_published()) return table->Reject("it is private, so it cannot be altered");
  ctx.manager().SubmitBetweenImports(
      table->Alter(GivenSettings(ctx.call())), ctx.origin(), [&ctx](const absl::Status& status) {
        ctx.Finish(status.ok() ? absl::StatusOr<Outputs>(Outputs{}) : status);
      });
  return absl::OkStatus();
}
OpDef WithAlterableAttrs(OpDef def) {
  for (const auto& setting : TableSettings::Declarations()) {
    if (setting.is_alterable) def.OptionalAttr(setting.name, setting.type);
  }
  return def;
}
TY_REGISTER_OP(WithAlterableAttrs(OpDef("TableAlter")
                                      .Sharded(OnShards::kAlter)
                                      .Writes("table_handle", Table::kKind))
                   .RunsAlone()
                   .Frees()
                   .Doc("Changes the settings that are given, on a table that is in use. A lower "
                        "cap evicts rows."),
               TableAlter);

absl::Status TableRename(OpContext& ctx) {
  TY_ASSIGN_OR_RETURN(const Handle table, Canonical(ctx.handle("table_handle"), Table::kKind));
  const auto& name = ctx.attr<std::string>("new_name");
  TY_RETURN_IF_ERROR(CheckTableName({table.container, name}));
  if (ctx.is_in_cluster() && table.scope == 0 &&
      HashSlotOfName({table.container, name}) != HashSlotOfName(table)) {
    // A cluster runs such a rename here only if it has found no table.
    TY_RETURN_IF_ERROR(ctx.manager().FindEntry(table).status());
    return absl::UnavailableError("the table has just changed");
  }
  ctx.manager().Rename(table, name, ctx.origin(), ctx.ReturnOpened());
  return absl::OkStatus();
}
TY_REGISTER_OP(OpDef("TableRename")
                   .Sharded(OnShards::kRename)
                   .RunsAlone()
                   .Writes("table_handle", Table::kKind)
                   .Attr("new_name", AttrType::kString)
                   .PinnedOutput("renamed", Table::kKind)
                   .Doc("Gives a table another name in its container. Pinned handles follow it. "
                        "ALREADY_EXISTS if another table has the name."),
               TableRename);

}  // namespace
}  // namespace tensoryard
