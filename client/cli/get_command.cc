// The commands get and nearest, which print what a table has for some keys, or a variable's value.
#include <algorithm>
#include <cmath>

#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "base/text.h"
#include "client/cli/commands.h"
#include "client/cli/json.h"
#include "client/cli/shape_text.h"
#include "client/cli/terminal.h"
#include "files/number_text.h"
#include "tensor/arithmetic.h"
#include "tensor/status.h"

namespace tensoryard::cli {
namespace {

// The elements of a vector key are separated by commas.
absl::StatusOr<Tensor> ParseKeys(const std::vector<std::string>& texts, const TableLayout& layout) {
  std::vector<absl::string_view> parts;
  for (const std::string& text : texts) {
    if (layout.key_shape.empty()) {
      parts.emplace_back(text);
    } else {
      for (const absl::string_view part : absl::StrSplit(text, ',')) parts.push_back(part);
    }
  }
  Tensor keys = Tensor::Vector<absl::string_view>(parts);
  if (const DType dtype = layout.key_dtype; dtype != DType::kString) {
    TY_ASSIGN_OR_RETURN(keys, Tensor::Allocate(dtype, keys.shape()));
    for (size_t i = 0; i < parts.size(); ++i) {
      if (ParseElement(parts[i], dtype, keys.mutable_data() + i * ElementSize(dtype))) continue;
      return Invalid("keys must be %s, got %s", DTypeName(dtype), Quote(parts[i]));
    }
  }
  return keys.Reshape(Concat({static_cast<int64_t>(texts.size())}, layout.key_shape));
}

absl::Status GetRows(const Context& context, const client::Table& table,
                     const std::vector<std::string>& texts) {
  const std::string name = table.handle().ToString();
  if (texts.empty()) return Invalid("%s: name the keys to get, or export it", name);
  TY_ASSIGN_OR_RETURN(const Tensor keys, Annotate(ParseKeys(texts, table.layout()), name));
  TY_ASSIGN_OR_RETURN(const Tensor found, table.Contains(keys));
  TY_ASSIGN_OR_RETURN(const Tensor values, table.Find(keys));
  const Json keys_json = ElementsToJson(keys);
  Json json = Json::array();
  std::vector<std::vector<std::string>> rows;
  std::vector<std::string> missing;
  for (int64_t i = 0; i < found.size(); ++i) {
    Json value;
    if (found.values<bool>()[i]) {
      value = ElementsToJson(*values.Rows(i, i + 1).Reshape(table.layout().value_shape));
      rows.push_back({Printable(texts[i]), Dump(value)});
    } else {
      missing.push_back(Quote(texts[i]));
    }
    json.push_back({{"key", keys_json[i]}, {"value", std::move(value)}});
  }
  context.json ? PrintJson(json) : PrintColumns(rows);
  if (missing.empty()) return absl::OkStatus();
  return Error(absl::StatusCode::kNotFound, "%s has no key %s", name, absl::StrJoin(missing, ", "));
}

absl::Status GetSlice(const Context& context, const client::Variable& variable,
                      const std::vector<std::string>& texts) {
  TY_ASSIGN_OR_RETURN(const client::Slice slice, ParseSlice(absl::StrJoin(texts, ",")));
  TY_ASSIGN_OR_RETURN(const Tensor value, variable.ReadSlice(slice));
  if (context.json) {
    PrintJson(ToJson(value));
  } else if (value.rank() < 2 || value.size() == 0) {
    PrintJson(ElementsToJson(value));
  } else {
    for (const Json& row : ElementsToJson(value)) PrintJson(row);
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status Nearest(const Context& context, const std::string& ref, const std::string& key,
                     int64_t count, const std::string& metric) {
  TY_ASSIGN_OR_RETURN(const client::Table table, OpenTableAt(context, ref));
  const std::string name = table.handle().ToString();
  TY_ASSIGN_OR_RETURN(const Tensor own, Annotate(ParseKeys({key}, table.layout()), name));
  TY_ASSIGN_OR_RETURN(const Tensor found, table.Contains(own));
  if (!found.values<bool>()[0])
    return Error(absl::StatusCode::kNotFound, "%s has no key %s", name, Quote(key));
  TY_ASSIGN_OR_RETURN(Tensor query, table.FindWithoutUse(own));
  if (IsFloating(query.dtype())) {
    TY_ASSIGN_OR_RETURN(query, Cast(query, DType::kFloat64, {}));
    if (!std::ranges::all_of(query.values<double>(), [](double x) { return std::isfinite(x); }))
      return Invalid("%s: the row of key %s has NaN or infinity, so it has no neighbours", name,
                     Quote(key));
  }
  TY_ASSIGN_OR_RETURN(const client::TopRows top, table.TopK(query, count + 1, metric));
  const Json own_key = ElementsToJson(own)[0];
  const Json keys = ElementsToJson(top.keys)[0];
  const Json scores = ElementsToJson(top.scores)[0];
  Json json = Json::array();
  std::vector<std::vector<std::string>> rows;
  for (size_t i = 0; i < keys.size() && std::ssize(rows) < count; ++i) {
    if (keys[i] == own_key) continue;
    json.push_back({{"key", keys[i]}, {"score", scores[i]}});
    rows.push_back({keys[i].is_string() ? Printable(keys[i].get<std::string>()) : Dump(keys[i]),
                    Dump(scores[i])});
  }
  Print(context, json, rows);
  return absl::OkStatus();
}

absl::Status Get(const Context& context, const std::string& ref,
                 const std::vector<std::string>& selectors) {
  TY_ASSIGN_OR_RETURN(const ResourceInfo info, context.client.Describe(context.Resolve(ref)));
  const client::Container container = context.client.container(info.handle.container);
  if (info.handle.kind == "variable") {
    TY_ASSIGN_OR_RETURN(const client::Variable variable, container.OpenVariable(info.handle.name));
    return GetSlice(context, variable, selectors);
  }
  if (info.handle.kind != "table") {
    return Invalid(
        "only tables and variables can be read this way, got %s; try `describe` or `exec`",
        info.handle.ToString());
  }
  TY_ASSIGN_OR_RETURN(const client::Table table, container.OpenTable(info.handle.name));
  return GetRows(context, table, selectors);
}

}  // namespace tensoryard::cli
