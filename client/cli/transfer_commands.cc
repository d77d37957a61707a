// The commands import and export.
#include <malloc.h>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "base/text.h"
#include "client/cli/commands.h"
#include "client/cli/formats/read_ahead.h"
#include "client/cli/json.h"
#include "client/cli/terminal.h"
#include "tensor/status.h"

namespace tensoryard::cli {
namespace {

absl::StatusOr<Handle> AsTable(const Handle& handle) {
  if (handle.kind.empty() || handle.kind == "table") return handle;
  return Invalid("only tables and models are imported and exported, got %s", handle.ToString());
}

void ReportTransfer(const Context& context, absl::string_view verb, const client::Table& table,
                    int64_t rows) {
  if (context.json) {
    Json json = ToJson(table.handle());
    json["rows"] = rows;
    return PrintJson(json);
  }
  const TableLayout& layout = table.layout();
  absl::PrintF("%s %s: %d %s, %s -> %s%s\n", verb, table.handle().ToString(), rows,
               rows == 1 ? "row" : "rows", DTypeName(layout.key_dtype),
               SpecString(layout.value_dtype, layout.value_shape),
               layout.settings.contains("quantization") ? " in 8 bits" : "");
}

// Like ReadAhead, with a progress bar. Returns the number of rows.
absl::StatusOr<int64_t> ForEachPage(ImportedRows& rows, std::optional<Rows> first,
                                    Progress& progress,
                                    const std::function<absl::Status(const Rows&)>& consume) {
  int64_t count = 0;
  TY_RETURN_IF_ERROR(ReadAhead(rows, std::move(first), [&](const Rows& page, int64_t bytes_read) {
    count += page.keys.shape()[0];
    progress.Update(bytes_read, absl::StrCat(count, " rows"));
    return consume(page);
  }));
  return count;
}

// Fails unless rows of the columns `names` may be added to `table`. A table without names of
// columns takes these. `is_ordered` says that the user has chosen their order.
absl::Status MatchColumns(const client::Table& table, const StringList& names, bool is_ordered) {
  const StringList stored = ColumnNamesOf(table.layout());
  if (names.empty() || names == stored) return absl::OkStatus();
  if (stored.empty()) {
    const absl::Status named = table.Alter({{"columns", names}});
    if (!absl::IsFailedPrecondition(named)) return named;  // TensorFlow's tables keep no names.
  }
  if (is_ordered && !std::ranges::is_permutation(names, stored)) return absl::OkStatus();
  return Invalid(
      "%s: its rows have the columns %s, got %s; list the columns in the table's order with "
      "--value-columns",
      table.handle().ToString(), Truncate(AttrString(stored), 200),
      Truncate(AttrString(names), 200));
}

absl::Status RenameColumns(const client::Table& table, const StringList& names) {
  const absl::Status forgotten = table.Alter({{"columns", StringList()}});
  if (absl::IsFailedPrecondition(forgotten)) return absl::OkStatus();  // It keeps no names.
  return forgotten.ok() ? table.Alter({{"columns", names}}) : forgotten;
}

// Inserts the rows of `files`, which have been read once already, so that a bad file changes
// nothing.
absl::StatusOr<int64_t> Upsert(const client::Client& client, const client::Table& table,
                               const ImportFiles& files, ReadOptions options, int64_t bytes) {
  options.note = [](const std::string&) {};
  TY_ASSIGN_OR_RETURN(const auto rows,
                      ImportedRows::Open(files, options, /*may_number_rows=*/false));
  TY_ASSIGN_OR_RETURN(std::optional<Rows> first, rows->NextPage());
  TY_ASSIGN_OR_RETURN(const auto server, client.GetServerInfo());
  const int64_t room = std::min(kPageBytes, server.max_message_bytes / 4);
  Progress progress("adding", bytes);
  const auto insert = [&](const Rows& page) {
    for (int64_t begin = 0, end = 0, count = page.keys.shape()[0]; begin < count; begin = end) {
      end = begin + page.values.Rows(begin, count).RowsWithin(room);
      end = begin + page.keys.Rows(begin, end).RowsWithin(room);
      TY_RETURN_IF_ERROR(table.Insert(page.keys.Rows(begin, end), page.values.Rows(begin, end)));
    }
    return absl::OkStatus();
  };
  return Annotate(ForEachPage(*rows, std::move(first), progress, insert),
                  "some rows may have been added; running it again is safe");
}

absl::StatusOr<int64_t> WriteRows(const client::Table& table, int64_t size, const std::string& path,
                                  const WriteOptions& options) {
  const std::string file = Printable(path);
  TY_ASSIGN_OR_RETURN(const auto writer,
                      Annotate(CreateWriter(path, table.layout(), options), file));
  Progress progress("exporting", size);
  int64_t rows = 0;
  const auto write = [&](const client::Rows& page, const std::optional<Tensor>& slots = {}) {
    rows += page.keys.shape()[0];
    progress.Update(rows, absl::StrCat(rows, " rows"));
    return Annotate(writer->Write({page, slots}), file);
  };
  TY_RETURN_IF_ERROR(options.slot_width > 0 ? table.ExportPagesWithSlots(write)
                                            : table.ExportPages(write));
  TY_RETURN_IF_ERROR(Annotate(writer->Finish(), file));
  return rows;
}

}  // namespace

absl::Status Import(const Context& context, const std::string& ref, const StringList& patterns,
                    ReadOptions options, const Attrs& settings, bool upserts) {
  // Otherwise each page's memory goes back to the kernel, which has to clear it for the next.
  mallopt(M_MMAP_THRESHOLD, 32 << 20);
  mallopt(M_TRIM_THRESHOLD, 256 << 20);
  TY_ASSIGN_OR_RETURN(const Handle handle, AsTable(context.Resolve(ref)));
  const client::Container container = context.client.container(handle.container);
  const absl::StatusOr<client::Table> existing = container.OpenTable(handle.name);
  if (!existing.ok() && !absl::IsNotFound(existing.status())) return existing.status();
  if (existing.ok()) options.existing = existing->layout();
  options.note = PrintNotice;
  const bool quantizes = settings.contains("quantization");
  if (quantizes && !options.value_dtype) options.value_dtype = DType::kFloat32;
  TY_ASSIGN_OR_RETURN(const ImportFiles files,
                      ImportFiles::Find(patterns, /*is_read_twice=*/upserts));
  if (const StringList& others = files.left_out(); !others.empty())
    PrintNotice(absl::StrCat("left out ", others.size(), " of the folder's files, such as ",
                             Quote(others[0])));
  int64_t bytes = 0;
  for (size_t i = 0; i < files.size(); ++i) bytes += files.bytes(i);
  TY_ASSIGN_OR_RETURN(const auto rows,
                      ImportedRows::Open(files, options, /*may_number_rows=*/!upserts));
  // Read the first page before creating the table, so that a bad line is reported instead of an
  // error about the layout that was guessed from it.
  TY_ASSIGN_OR_RETURN(std::optional<Rows> first, rows->NextPage());
  TableLayout layout = rows->layout();
  // 8-bit rows are for serving, so they take neither the file's optimizer nor its slots.
  if (quantizes && !existing.ok()) layout.settings = ServingSettings(layout.settings);
  for (const auto& [name, value] : settings) layout.settings[name] = value;
  const StringList names = rows->value_names();
  if (!existing.ok() && !names.empty()) layout.settings["columns"] = names;
  // This fails if the table has another layout.
  TY_ASSIGN_OR_RETURN(auto import, container.ImportTable(handle.name, layout));
  const bool adds = upserts && existing.ok();
  int64_t count = 0;
  {
    Progress progress(adds ? "checking" : "importing", bytes);
    const auto append = [&](const Rows& page) {
      return adds ? absl::OkStatus() : import.Append(page, quantizes ? std::nullopt : page.slots);
    };
    TY_ASSIGN_OR_RETURN(count, ForEachPage(*rows, std::move(first), progress, append));
  }
  if (adds) {
    TY_RETURN_IF_ERROR(MatchColumns(*existing, names, !options.value_columns.empty()));
    TY_ASSIGN_OR_RETURN(count, Upsert(context.client, *existing, files, options, bytes));
    ReportTransfer(context, "upserted into", *existing, count);
    return absl::OkStatus();
  }
  TY_ASSIGN_OR_RETURN(const int64_t size, import.Size());
  TY_ASSIGN_OR_RETURN(const client::Table table, import.Commit());
  if (existing.ok() && !names.empty() && names != ColumnNamesOf(existing->layout()))
    TY_RETURN_IF_ERROR(RenameColumns(table, names));
  if (size < count) {
    PrintNotice(
        absl::StrCat(count - size, " of the ", count, " rows repeat a key; the last one won"));
  }
  ReportTransfer(context, "imported", table, size);
  return absl::OkStatus();
}

absl::Status Export(const Context& context, const std::string& ref, const std::string& path,
                    std::string format) {
  const auto found = context.client.Describe(context.Resolve(ref));
  TY_ASSIGN_OR_RETURN(const Handle handle,
                      AsTable(found.ok() ? found->handle : context.Resolve(ref)));
  TY_ASSIGN_OR_RETURN(const client::Table table,
                      context.client.container(handle.container).OpenTable(handle.name));
  TY_ASSIGN_OR_RETURN(const ResourceInfo info, table.Describe());
  if (format.empty()) format = absl::AsciiStrToLower(path.substr(path.rfind('.') + 1));
  const std::string file = Printable(path);
  const bool keeps_all = format == "safetensors";
  const auto slots = info.state.find("optimizer_slot_width");
  WriteOptions options = {
      format, keeps_all && slots != info.state.end() ? std::get<int64_t>(slots->second) : 0};
  const Attrs& settings = table.layout().settings;
  if (!keeps_all && settings.size() > settings.count("sharded")) {
    PrintNotice(file + ": it holds only keys and rows; safetensors keep settings and slots too");
  }
  if (format == "parquet" && table.layout().value_dtype == DType::kBfloat16)
    PrintNotice(
        file +
        ": Parquet lacks bfloat16, so it holds float32; import it with --value-dtype bfloat16");
  absl::StatusOr<int64_t> written = WriteRows(table, info.size, path, options);
  if (absl::EndsWith(written.status().message(), NotUtf8().message())) {
    options.has_binary_strings = true;
    written = WriteRows(table, info.size, path, options);
  }
  TY_ASSIGN_OR_RETURN(const int64_t rows, std::move(written));
  ReportTransfer(context, "exported", table, rows);
  return absl::OkStatus();
}

}  // namespace tensoryard::cli
