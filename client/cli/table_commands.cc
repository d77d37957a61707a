// The commands head, alter and rename.
#include "base/text.h"
#include "client/cli/commands.h"
#include "client/cli/json.h"
#include "client/cli/terminal.h"
#include "tensor/status.h"

namespace tensoryard::cli {

absl::StatusOr<client::Table> OpenTableAt(const Context& context, const std::string& ref) {
  const Handle handle = context.Resolve(ref);
  if (!handle.kind.empty() && handle.kind != "table")
    return Invalid("this command takes only tables, got %s", handle.ToString());
  return context.client.container(handle.container).OpenTable(handle.name);
}

absl::Status Head(const Context& context, const std::string& ref, int64_t count) {
  TY_ASSIGN_OR_RETURN(const client::Table table, OpenTableAt(context, ref));
  Json json = Json::array();
  std::vector<std::vector<std::string>> rows;
  const auto take = [&](const client::Rows& page) {
    const int64_t taken = std::min(page.keys.shape()[0], count - std::ssize(rows));
    const Json keys = ElementsToJson(page.keys.Rows(0, taken));
    const Json values = ElementsToJson(page.values.Rows(0, taken));
    for (int64_t i = 0; i < taken; ++i) {
      json.push_back({{"key", keys[i]}, {"value", values[i]}});
      rows.push_back({keys[i].is_string() ? Printable(keys[i].get<std::string>()) : Dump(keys[i]),
                      Dump(values[i])});
    }
    return std::ssize(rows) < count ? absl::OkStatus() : absl::CancelledError("there are enough");
  };
  if (absl::Status status = table.ExportPages(take); std::ssize(rows) < count && !status.ok())
    return status;
  Print(context, json, rows);
  return absl::OkStatus();
}

absl::Status Alter(const Context& context, const std::string& ref, const Attrs& settings) {
  TY_ASSIGN_OR_RETURN(const client::Table table, OpenTableAt(context, ref));
  TY_RETURN_IF_ERROR(table.Alter(settings));
  Context of_tables = context;
  of_tables.kind = "table";
  return Describe(of_tables, ref);
}

absl::Status Rename(const Context& context, const std::string& ref, std::string new_name) {
  TY_ASSIGN_OR_RETURN(const client::Table table, OpenTableAt(context, ref));
  if (const Handle named = context.Resolve(new_name); !named.container.empty()) {
    if (named.container != table.handle().container) {
      return Invalid(
          "%s stays in its container, but %s is in %s; for a name with a \"/\", write %s",
          table.handle().ToString(), Quote(new_name), Quote(named.container),
          Quote(table.handle().container + "/" + new_name));
    }
    new_name = named.name;
  }
  TY_ASSIGN_OR_RETURN(const client::Table renamed, table.Rename(new_name));
  Print(context, ToJson(renamed.handle()), {{"renamed to " + renamed.handle().ToString()}});
  return absl::OkStatus();
}

}  // namespace tensoryard::cli
