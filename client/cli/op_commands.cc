// The commands ops and exec.
#include <algorithm>

#include "absl/strings/numbers.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "base/text.h"
#include "client/cli/commands.h"
#include "client/cli/json.h"
#include "client/cli/shape_text.h"
#include "client/cli/terminal.h"
#include "tensor/status.h"
#include "wire/conversion.h"

namespace tensoryard::cli {
namespace {

absl::StatusOr<v1::OpDef> FindOp(const v1::ListOpsResponse& all, const std::string& name) {
  for (const v1::OpDef& op : all.ops()) {
    if (op.name() == name || std::count(op.aliases().begin(), op.aliases().end(), name) > 0)
      return op;
  }
  return Error(absl::StatusCode::kUnimplemented, "there is no op %s; `tensoryard ops` lists them",
               Quote(name));
}

template <typename Defs>
const typename Defs::value_type* FindNamed(const Defs& defs, const std::string& name) {
  const auto found =
      std::ranges::find_if(defs, [&](const auto& def) { return def.name() == name; });
  return found == defs.end() ? nullptr : &*found;
}

Json OpToJson(const v1::OpDef& op) {
  Json json = {{"name", op.name()},
               {"aliases", std::vector<std::string>(op.aliases().begin(), op.aliases().end())},
               {"doc", op.doc()},
               {"writes", op.writes()},
               {"waits", op.waits()},
               {"stateless", op.stateless()},
               {"inputs", Json::array()},
               {"attrs", Json::array()},
               {"outputs", Json::array()}};
  for (const v1::ArgDef& arg : op.inputs()) {
    json["inputs"].push_back(
        {{"name", arg.name()}, {"type", arg.type()}, {"optional", arg.optional()}});
  }
  for (const v1::AttrDef& attr : op.attrs()) {
    Json& entry = json["attrs"].emplace_back(Json{{"name", attr.name()}, {"type", attr.type()}});
    if (const auto value = FromProto(attr.default_value()); value.ok())
      entry["default"] = ToJson(*value);
    if (attr.optional()) entry["optional"] = true;
  }
  for (const v1::ArgDef& arg : op.outputs()) {
    json["outputs"].push_back({{"name", arg.name()}, {"type", arg.type()}});
  }
  return json;
}

void PrintOp(const v1::OpDef& op) {
  absl::PrintF("%s\n%s\n\n", op.name(), op.doc());
  std::vector<std::vector<std::string>> rows;
  for (const std::string& alias : op.aliases()) rows.push_back({"alias", alias});
  for (const v1::ArgDef& arg : op.inputs()) {
    rows.push_back({"input", arg.name(), arg.type() + (arg.optional() ? ", optional" : "")});
  }
  for (const v1::AttrDef& attr : op.attrs()) {
    const absl::StatusOr<AttrValue> value = FromProto(attr.default_value());
    const std::string if_omitted = value.ok()        ? " = " + AttrString(*value)
                                   : attr.optional() ? ", optional"
                                                     : "";
    rows.push_back({"attr", attr.name(), attr.type() + if_omitted});
  }
  for (const v1::ArgDef& arg : op.outputs()) rows.push_back({"output", arg.name(), arg.type()});
  PrintColumns(rows);
}

absl::StatusOr<AttrValue> ParseAttr(const std::string& type, const std::string& text) {
  if (type == "string" || type == "bytes") return text;
  if (type == "int_list") {
    TY_ASSIGN_OR_RETURN(const Shape numbers, ParseShape(text));
    return IntList(numbers.begin(), numbers.end());
  }
  if (type == "dtype") return DTypeFromName(text);
  if (type == "string_list") return StringList(absl::StrSplit(text, ',', absl::SkipEmpty()));
  if (type == "dtype_list") {
    DTypeList dtypes;
    for (const absl::string_view name :
         absl::StrSplit(text, absl::ByAnyChar("[, ]"), absl::SkipEmpty())) {
      TY_ASSIGN_OR_RETURN(dtypes.emplace_back(), DTypeFromName(name));
    }
    return dtypes;
  }
  if (type == "shape") {
    TY_ASSIGN_OR_RETURN(Shape shape, ParseShape(text));
    return PartialShape{std::move(shape)};
  }
  if (int64_t number = 0; type == "int" && absl::SimpleAtoi(text, &number)) return number;
  if (double number = 0; type == "float" && absl::SimpleAtod(text, &number)) return number;
  if (bool flag = false; type == "bool" && absl::SimpleAtob(text, &flag)) return flag;
  return Invalid("%s is not a valid %s", Quote(text), type);
}

// Parses "[DTYPE:]JSON".
absl::StatusOr<Tensor> ParseTensor(absl::string_view text, std::optional<DType> dtype) {
  const size_t colon = text.find(':');
  if (const auto named = DTypeFromName(text.substr(0, colon)); colon != text.npos && named.ok()) {
    dtype = *named;
    text.remove_prefix(colon + 1);
  }
  const Json json = Json::parse(text, nullptr, /*allow_exceptions=*/false);
  if (json.is_discarded()) {
    return Invalid(R"(expected JSON such as [1,2], ["a"] or float64:0.5, got %s)", Quote(text));
  }
  return ElementsFromJson(json, dtype);
}

// The dtype that the resource with this `spec` implies for the op's input `name`, if any.
std::optional<DType> ExpectedDType(const Attrs& spec, const std::string& name) {
  for (const char* integral : {"begin", "cursor", "end", "indices", "start", "strides"}) {
    if (name == integral) return std::nullopt;
  }
  auto found = spec.find(name == "keys" ? "key_dtype" : "value_dtype");
  if (found == spec.end()) found = spec.find("dtype");
  return found == spec.end() ? std::nullopt : std::optional(std::get<DType>(found->second));
}

absl::StatusOr<client::Op> BuildOp(const Context& context, const v1::OpDef& def,
                                   const std::vector<std::string>& arguments) {
  client::Op op = {def.name()};
  std::vector<std::pair<std::string, std::string>> tensors;
  Attrs spec;
  for (const std::string& argument : arguments) {
    if (argument.find('=') == std::string::npos) {
      return Invalid("an argument must be NAME=VALUE, got %s", Quote(argument));
    }
    const auto [name, text] =
        std::pair<std::string, std::string>(absl::StrSplit(argument, absl::MaxSplits('=', 1)));
    const v1::ArgDef* input = FindNamed(def.inputs(), name);
    if (const v1::AttrDef* attr = FindNamed(def.attrs(), name)) {
      TY_ASSIGN_OR_RETURN(op.attrs[name], Annotate(ParseAttr(attr->type(), text), name));
    } else if (input == nullptr) {
      return Invalid("%s has no argument %s; see `tensoryard ops %s`", def.name(), Quote(name),
                     def.name());
    } else if (input->type() == "resource") {
      Handle handle = context.Resolve(text);
      if (handle.kind.empty()) handle.kind = input->kind();
      if (const auto info = context.client.Describe(handle); info.ok()) spec = info->spec;
      op.inputs.emplace_back(name, std::move(handle));
    } else {
      tensors.emplace_back(name, text);
    }
  }
  if (!context.container.empty() && FindNamed(def.attrs(), "container") != nullptr) {
    op.attrs.try_emplace("container", context.container);
  }
  std::map<std::string, TensorList> lists;
  for (const auto& [name, text] : tensors) {
    const v1::ArgDef& input = *FindNamed(def.inputs(), name);
    const absl::StatusOr<DType> fixed = DTypeFromNumber(input.dtype());
    const std::optional<DType> dtype = fixed.ok() ? *fixed : ExpectedDType(spec, name);
    TY_ASSIGN_OR_RETURN(Tensor tensor, Annotate(ParseTensor(text, dtype), name));
    if (input.type() == "tensor_list") {
      lists[name].push_back(std::move(tensor));
    } else {
      op.inputs.emplace_back(name, std::move(tensor));
    }
  }
  op.inputs.insert(op.inputs.end(), lists.begin(), lists.end());
  return op;
}

}  // namespace

absl::Status ShowOps(const Context& context, const std::string& name) {
  TY_ASSIGN_OR_RETURN(const v1::ListOpsResponse all, context.client.ListOps());
  if (!name.empty()) {
    TY_ASSIGN_OR_RETURN(const v1::OpDef op, FindOp(all, name));
    context.json ? PrintJson(OpToJson(op)) : PrintOp(op);
    return absl::OkStatus();
  }
  Json json = Json::array();
  std::vector<std::vector<std::string>> rows = {{"OP", "WRITES", "INPUTS"}};
  for (const v1::OpDef& op : all.ops()) {
    json.push_back(OpToJson(op));
    const auto append_name = [](std::string* out, const v1::ArgDef& arg) { *out += arg.name(); };
    rows.push_back({op.name(), op.writes() ? "yes" : "no",
                    op.inputs().empty() ? "-" : absl::StrJoin(op.inputs(), ", ", append_name)});
  }
  context.json ? PrintJson(json) : PrintColumns(rows);
  return absl::OkStatus();
}

absl::Status Exec(const Context& context, const std::string& op,
                  const std::vector<std::string>& arguments) {
  TY_ASSIGN_OR_RETURN(const v1::ListOpsResponse all, context.client.ListOps());
  TY_ASSIGN_OR_RETURN(const v1::OpDef def, FindOp(all, op));
  TY_ASSIGN_OR_RETURN(client::Op call, BuildOp(context, def, arguments));
  call.name = op;
  TY_ASSIGN_OR_RETURN(const client::Outputs outputs, context.client.Run(call, context.waiting));
  Json json = Json::object();
  std::vector<std::vector<std::string>> rows;
  for (int i = 0; i < def.outputs_size(); ++i) {
    const std::string& name = def.outputs(i).name();
    if (const auto* handle = std::get_if<Handle>(&outputs.at(i))) {
      if (handle->scope != 0) PrintNotice("a private resource is freed when this command ends");
      json[name] = ToJson(*handle);
      rows.push_back({name, handle->ToString()});
    } else if (const auto* list = std::get_if<TensorList>(&outputs[i])) {
      json[name] = Json::array();
      for (const Tensor& tensor : *list) {
        rows.push_back(
            {name, tensor.spec(), Dump(json[name].emplace_back(ToJson(tensor))["data"])});
      }
    } else {
      const auto& tensor = std::get<Tensor>(outputs[i]);
      json[name] = ToJson(tensor);
      rows.push_back({name, tensor.spec(), Dump(json[name]["data"])});
    }
  }
  context.json ? PrintJson(json) : PrintColumns(rows);
  return absl::OkStatus();
}

}  // namespace tensoryard::cli
