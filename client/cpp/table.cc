#include "client/cpp/table.h"

#include "client/cpp/client.h"
#include "client/cpp/internal/connection.h"
#include "tensor/status.h"

namespace tensoryard::client {
namespace {

Op Pooled(Op op, const std::optional<Pooling>& pooling) {
  if (!pooling) return op;
  op.attrs["combiner"] =
      std::string(pooling->combiner == Pooling::Combiner::kMean ? "mean" : "sum");
  if (pooling->offsets) op.inputs.emplace_back("offsets", *pooling->offsets);
  if (pooling->weights) op.inputs.emplace_back("weights", *pooling->weights);
  return op;
}

Rows RowsOf(const Outputs& page) {
  return {std::get<Tensor>(page.at(0)), std::get<Tensor>(page.at(1))};
}

Attrs ToAttrs(const TableLayout& layout) {
  Attrs attrs = {{"key_dtype", layout.key_dtype},
                 {"key_shape", PartialShape{layout.key_shape}},
                 {"value_dtype", layout.value_dtype},
                 {"value_shape", PartialShape{layout.value_shape}}};
  attrs.insert(layout.settings.begin(), layout.settings.end());
  return attrs;
}

TableLayout LayoutOf(const Attrs& spec) {
  TableLayout layout = {.key_dtype = std::get<DType>(spec.at("key_dtype")),
                        .value_dtype = std::get<DType>(spec.at("value_dtype")),
                        .value_shape = std::get<PartialShape>(spec.at("value_shape")).dims,
                        .key_shape = std::get<PartialShape>(spec.at("key_shape")).dims,
                        .settings = spec};
  for (const char* name : {"type", "key_dtype", "key_shape", "value_dtype", "value_shape"}) {
    layout.settings.erase(name);
  }
  return layout;
}

}  // namespace

absl::StatusOr<Table> Container::OpenTable(const std::string& name,
                                           const CallOptions& options) const {
  return Table::Open(connection_, {name_, name, "table"}, options);
}

absl::StatusOr<Table> Container::OpenOrCreateTable(const std::string& name,
                                                   const TableLayout& layout,
                                                   const CallOptions& options) const {
  Op open = {"OpenTable", {}, ToAttrs(layout)};
  open.attrs.insert({{"container", name_}, {"shared_name", name}});
  TY_ASSIGN_OR_RETURN(const Handle handle, connection_->RunFor<Handle>(open, options));
  return Table::Open(connection_, handle, options);
}

absl::StatusOr<TableImport> Container::ImportTable(const std::string& name,
                                                   const TableLayout& layout,
                                                   const CallOptions& options) const {
  return TableImport::Start(connection_, {name_, name, "table"}, layout, options);
}

absl::StatusOr<Table> Table::Open(std::shared_ptr<Connection> connection, const Handle& handle,
                                  const CallOptions& options) {
  TY_ASSIGN_OR_RETURN(ResourceInfo info, connection->Describe(handle, options));
  return Table(std::move(connection), std::move(info.handle), LayoutOf(info.spec));
}

absl::Status Table::Alter(const Attrs& settings, const CallOptions& options) const {
  return connection_->Run({"TableAlter", {{"table_handle", handle()}}, settings}, options).status();
}

absl::StatusOr<Table> Table::Rename(const std::string& name, const CallOptions& options) const {
  const Op rename = {"TableRename", {{"table_handle", handle()}}, {{"new_name", name}}};
  TY_ASSIGN_OR_RETURN(const Handle renamed, connection_->RunFor<Handle>(rename, options));
  return Open(connection_, renamed, options);
}

Op Table::LookupOp(const Tensor& keys, const std::optional<Pooling>& pooling) const {
  return Pooled({"TableLookup", {{"table_handle", handle()}, {"keys", keys}}}, pooling);
}

Op Table::FindPooledOp(const Tensor& keys, const Pooling& pooling) const {
  return Pooled({"TableFindPooled", {{"table_handle", handle()}, {"keys", keys}}}, pooling);
}

Op Table::ApplyGradientsOp(const Tensor& keys, const Tensor& gradients,
                           const StepOptions& step) const {
  Op op = {"TableApplyGradients",
           {{"table_handle", handle()}, {"keys", keys}, {"gradients", gradients}}};
  if (step.learning_rate)
    op.inputs.emplace_back("learning_rate", Tensor::Scalar(*step.learning_rate));
  if (step.rate_factor != 1)
    op.inputs.emplace_back("rate_factor", Tensor::Scalar(step.rate_factor));
  return Pooled(std::move(op), step.pooling);
}

Op Table::FindOp(const Tensor& keys) const {
  return {"LookupTableFindV2", {{"table_handle", handle()}, {"keys", keys}}};
}

Op Table::InsertOp(const Tensor& keys, const Tensor& values) const {
  return {"LookupTableInsertV2", {{"table_handle", handle()}, {"keys", keys}, {"values", values}}};
}

Op Table::RemoveOp(const Tensor& keys) const {
  return {"LookupTableRemoveV2", {{"table_handle", handle()}, {"keys", keys}}};
}

absl::StatusOr<Tensor> Table::Find(const Tensor& keys, const CallOptions& options) const {
  const auto find = [&](const Tensor& asked) {
    return connection_->RunFor<Tensor>(FindOp(asked), options);
  };
  const bool is_single =
      keys.size() == 1 && keys.dtype() == layout_.key_dtype && layout_.key_shape.empty();
  // Sharded tables are not coalesced: a shard that is down must not delay keys on other shards.
  if (!is_single || layout_.settings.contains("sharded") || options.timeout ||
      handle().incarnation == 0)
    return find(keys);
  return connection_->coalescer().Find(handle().incarnation, keys, find);
}

absl::StatusOr<Tensor> Table::FindOr(const Tensor& keys, const Tensor& default_value,
                                     const CallOptions& options) const {
  Op op = FindOp(keys);
  op.inputs.emplace_back("default_value", default_value);
  return connection_->RunFor<Tensor>(op, options);
}

absl::StatusOr<Tensor> Table::FindWithoutUse(const Tensor& keys, const CallOptions& options) const {
  Op op = FindOp(keys);
  op.attrs["counts_as_use"] = false;
  return connection_->RunFor<Tensor>(op, options);
}

absl::StatusOr<Tensor> Table::Contains(const Tensor& keys, const CallOptions& options) const {
  return connection_->RunFor<Tensor>(
      {"TableContains", {{"table_handle", handle()}, {"keys", keys}}}, options);
}

absl::Status Table::Insert(const Tensor& keys, const Tensor& values,
                           const CallOptions& options) const {
  return connection_->Run(InsertOp(keys, values), options).status();
}

absl::Status Table::Remove(const Tensor& keys, const CallOptions& options) const {
  return connection_->Run(RemoveOp(keys), options).status();
}

absl::StatusOr<int64_t> Table::Size(const CallOptions& options) const {
  const Op op = {"LookupTableSizeV2", {{"table_handle", handle()}}};
  TY_ASSIGN_OR_RETURN(const Tensor size, connection_->RunFor<Tensor>(op, options));
  return size.values<int64_t>()[0];
}

absl::Status Table::Prefetch(const Tensor& keys, const CallOptions& options) const {
  return connection_->Run({"TablePrefetch", {{"table_handle", handle()}, {"keys", keys}}}, options)
      .status();
}

absl::StatusOr<TopRows> Table::TopK(const Tensor& queries, int64_t k, const std::string& metric,
                                    const CallOptions& options) const {
  const Op op = {"TableTopK",
                 {{"table_handle", handle()}, {"queries", queries}},
                 {{"k", k}, {"metric", metric}}};
  TY_ASSIGN_OR_RETURN(const Outputs outputs, connection_->Run(op, options));
  return TopRows{std::get<Tensor>(outputs.at(0)), std::get<Tensor>(outputs.at(1))};
}

absl::StatusOr<Tensor> Table::Lookup(const Tensor& keys, const CallOptions& options) const {
  return connection_->RunFor<Tensor>(LookupOp(keys), options);
}

absl::StatusOr<Tensor> Table::LookupPooled(const Tensor& keys, const Pooling& pooling,
                                           const CallOptions& options) const {
  return connection_->RunFor<Tensor>(LookupOp(keys, pooling), options);
}

absl::StatusOr<Tensor> Table::FindPooled(const Tensor& keys, const Pooling& pooling,
                                         const CallOptions& options) const {
  return connection_->RunFor<Tensor>(FindPooledOp(keys, pooling), options);
}

absl::Status Table::ApplyGradients(const Tensor& keys, const Tensor& gradients,
                                   const StepOptions& step, const CallOptions& options) const {
  return connection_->Run(ApplyGradientsOp(keys, gradients, step), options).status();
}

absl::Status Table::Scan(const std::string& op,
                         const std::function<absl::Status(const Outputs&)>& consume,
                         const CallOptions& options) const {
  Op scan = {op, {{"table_handle", handle()}}};
  while (true) {
    TY_ASSIGN_OR_RETURN(const Outputs page, connection_->Run(scan, options));
    TY_RETURN_IF_ERROR(consume(page));
    if (std::get<Tensor>(page.at(3)).values<bool>()[0]) return absl::OkStatus();
    scan.inputs = {{"table_handle", handle()}, {"cursor", std::get<Tensor>(page.at(2))}};
  }
}

absl::Status Table::ExportPages(const std::function<absl::Status(const Rows&)>& consume,
                                const CallOptions& options) const {
  return Scan(
      "TableScan", [&](const Outputs& page) { return consume(RowsOf(page)); }, options);
}

absl::Status Table::ExportPagesWithSlots(
    const std::function<absl::Status(const Rows&, const Tensor& slots)>& consume,
    const CallOptions& options) const {
  const auto pass_on = [&](const Outputs& page) {
    return consume(RowsOf(page), std::get<Tensor>(page.at(4)));
  };
  return Scan("TableScanWithSlots", pass_on, options);
}

absl::StatusOr<Rows> Table::Export(const CallOptions& options) const {
  std::vector<Tensor> keys;
  std::vector<Tensor> values;
  const auto keep = [&](const Rows& page) {
    keys.push_back(page.keys);
    values.push_back(page.values);
    return absl::OkStatus();
  };
  TY_RETURN_IF_ERROR(connection_->StartOverAfterOutage([&] {
    keys.clear();
    values.clear();
    return ExportPages(keep, options);
  }));
  Rows rows;
  TY_ASSIGN_OR_RETURN(rows.keys, Tensor::Concatenate(keys));
  TY_ASSIGN_OR_RETURN(rows.values, Tensor::Concatenate(values));
  return rows;
}

absl::Status Table::Replace(const Rows& rows, const CallOptions& options) const {
  // The draft gets the table's present settings, which may differ from those of `layout_`.
  const TableLayout layout = {layout_.key_dtype, layout_.value_dtype, layout_.value_shape,
                              layout_.key_shape};
  return connection_->StartOverAfterOutage([&]() -> absl::Status {
    TY_ASSIGN_OR_RETURN(TableImport import,
                        TableImport::Start(connection_, handle(), layout, options));
    TY_RETURN_IF_ERROR(import.Append(rows));
    return import.Commit().status();
  });
}

absl::StatusOr<TableImport> TableImport::Start(std::shared_ptr<Connection> connection,
                                               const Handle& table, const TableLayout& layout,
                                               const CallOptions& options) {
  TableImport import;
  TY_ASSIGN_OR_RETURN(import.scope_, connection->OpenScope(options));
  const Op start = {"TableDraft", {{"table_handle", table}}, ToAttrs(layout)};
  TY_ASSIGN_OR_RETURN(import.draft_,
                      connection->RunFor<Handle>(start, options, import.scope_->id()));
  TY_ASSIGN_OR_RETURN(const Table draft, Table::Open(connection, import.draft_, options));
  import.connection_ = std::move(connection);
  import.layout_ = draft.layout();
  import.options_ = options;
  return import;
}

absl::Status TableImport::Append(const Rows& rows, const std::optional<Tensor>& slots) {
  if (rows.keys.rank() == 0 || rows.values.rank() == 0 ||
      rows.keys.shape()[0] != rows.values.shape()[0]) {
    return Invalid("keys and values must have equally long first axes, got %s and %s",
                   rows.keys.spec(), rows.values.spec());
  }
  const int64_t count = rows.keys.shape()[0];
  if (slots && (slots->rank() == 0 || slots->shape()[0] != count)) {
    return Invalid("slots must have a row for each of the %d keys, got %s", count, slots->spec());
  }
  const int64_t room = connection_->page_bytes() / 2;
  for (int64_t begin = 0, end = 0; begin < count; begin = end) {
    end = begin + rows.values.Rows(begin, count).RowsWithin(room);
    end = begin + rows.keys.Rows(begin, end).RowsWithin(room);
    if (slots) end = begin + slots->Rows(begin, end).RowsWithin(room);
    Op append = {"TableDraftAppend",
                 {{"draft", draft_},
                  {"keys", rows.keys.Rows(begin, end)},
                  {"values", rows.values.Rows(begin, end)}}};
    if (slots) append.inputs.emplace_back("slots", slots->Rows(begin, end));
    TY_RETURN_IF_ERROR(connection_->Run(append, options_).status());
  }
  return absl::OkStatus();
}

absl::Status TableImport::Remove(const Tensor& keys) {
  return Table(connection_, draft_, layout_).Remove(keys, options_);
}

absl::StatusOr<int64_t> TableImport::Size() const {
  return Table(connection_, draft_, layout_).Size(options_);
}

absl::StatusOr<Table> TableImport::Commit() {
  TY_ASSIGN_OR_RETURN(Handle table,
                      connection_->RunFor<Handle>({"CommitDraft", {{"draft", draft_}}}, options_));
  return Table(connection_, std::move(table), layout_);
}

}  // namespace tensoryard::client
