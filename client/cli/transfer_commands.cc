// The commands import and export.
#include <filesystem>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "base/text.h"
#include "client/cli/commands.h"
#include "client/cli/formats/file_formats.h"
#include "client/cli/json.h"
#include "client/cli/terminal.h"
#include "tensor/status.h"

namespace tensoryard::cli {
namespace {

absl::StatusOr<Handle> AsTable(const Handle& handle) {
  if (handle.kind.empty() || handle.kind == "table") return handle;
  return Invalid("only tables are imported and exported, got %s", handle.ToString());
}

void ReportTransfer(const Context& context, absl::string_view verb, const client::Table& table,
                    int64_t rows) {
  if (context.json) {
    Json json = ToJson(table.handle());
    json["rows"] = rows;
    return PrintJson(json);
  }
  const TableLayout& layout = table.layout();
  absl::PrintF("%s %s: %d %s, %s -> %s\n", verb, table.handle().ToString(), rows,
               rows == 1 ? "row" : "rows", DTypeName(layout.key_dtype),
               SpecString(layout.value_dtype, layout.value_shape));
}

}  // namespace

absl::Status Import(const Context& context, const std::string& ref, const std::string& path,
                    ReadOptions options, bool sharded) {
  TY_ASSIGN_OR_RETURN(const Handle handle, AsTable(context.Resolve(ref)));
  const client::Container container = context.client.container(handle.container);
  if (const auto existing = container.OpenTable(handle.name); existing.ok()) {
    options.existing = existing->layout();
  } else if (!absl::IsNotFound(existing.status())) {
    return existing.status();
  }
  const std::string file = Printable(path);
  options.note = [&](const std::string& note) { PrintNotice(file + ": " + note); };
  TY_ASSIGN_OR_RETURN(const auto reader, Annotate(OpenReader(path, options), file));
  // Read the first page before creating the table, so that a bad line is reported instead of an
  // error about the layout that was guessed from it.
  TY_ASSIGN_OR_RETURN(std::optional<Rows> page, Annotate(reader->NextPage(), file));
  TableLayout layout = reader->layout();
  if (sharded) layout.settings["sharded"] = true;
  TY_ASSIGN_OR_RETURN(auto import, container.ImportTable(handle.name, layout));
  int64_t rows = 0;
  {
    std::error_code unknown;
    Progress progress("importing", static_cast<int64_t>(std::filesystem::file_size(path, unknown)));
    while (page) {
      TY_RETURN_IF_ERROR(import.Append(*page, page->slots));
      rows += page->keys.shape()[0];
      progress.Update(reader->bytes_read(), absl::StrCat(rows, " rows"));
      TY_ASSIGN_OR_RETURN(page, Annotate(reader->NextPage(), file));
    }
  }
  TY_ASSIGN_OR_RETURN(const int64_t size, import.Size());
  TY_ASSIGN_OR_RETURN(const client::Table table, import.Commit());
  if (size < rows) {
    options.note(
        absl::StrCat(rows - size, " of its ", rows, " rows repeat a key; the last one won"));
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
  const int64_t slot_width =
      keeps_all && slots != info.state.end() ? std::get<int64_t>(slots->second) : 0;
  TY_ASSIGN_OR_RETURN(const auto writer,
                      Annotate(CreateWriter(path, format, table.layout(), slot_width), file));
  if (!keeps_all && table.layout().settings.size() > table.layout().settings.count("sharded")) {
    PrintNotice(file + ": text holds only keys and rows; safetensors keep settings and slots too");
  }
  int64_t rows = 0;
  {
    Progress progress("exporting", info.size);
    const auto write = [&](const client::Rows& page, const std::optional<Tensor>& slots = {}) {
      rows += page.keys.shape()[0];
      progress.Update(rows, absl::StrCat(rows, " rows"));
      return Annotate(writer->Write({page, slots}), file);
    };
    TY_RETURN_IF_ERROR(slot_width > 0 ? table.ExportPagesWithSlots(write)
                                      : table.ExportPages(write));
    TY_RETURN_IF_ERROR(Annotate(writer->Finish(), file));
  }
  ReportTransfer(context, "exported", table, rows);
  return absl::OkStatus();
}

}  // namespace tensoryard::cli
