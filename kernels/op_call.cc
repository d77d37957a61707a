#include "kernels/op_call.h"

#include <utility>

#include "absl/strings/str_join.h"
#include "base/text.h"

namespace tensoryard {
namespace {

template <typename Def>
absl::Status Unknown(absl::string_view what, absl::string_view name, const std::vector<Def>& defs) {
  const std::string known =
      absl::StrJoin(defs, ", ", [](std::string* out, const Def& def) { out->append(def.name); });
  return Invalid("there is no %s %s; the op has %s", what, Quote(name),
                 known.empty() ? "none" : known);
}

absl::Status CheckPartialShape(const PartialShape& shape) {
  if (shape.unknown_rank && !shape.dims.empty()) return Invalid("an unknown rank has no sizes");
  Shape known = shape.dims;
  for (int64_t& size : known) size = size == -1 ? 1 : size;
  return CheckShape(known);
}

}  // namespace

OpCall::OpCall(const OpDef& def, std::string node_name)
    : def(&def), node_name(std::move(node_name)), inputs(def.inputs.size()) {
  attrs.reserve(def.attrs.size());
  for (const AttrDef& attr : def.attrs) attrs.push_back(attr.default_value);
}

absl::Status OpCall::SetAttr(absl::string_view name, AttrValue value) {
  const size_t index = IndexOf(def->attrs, name);
  if (index == attrs.size()) return Unknown("attribute", name, def->attrs);
  const AttrType type = def->attrs[index].type;
  if (type == AttrType::kFloat && TypeOf(value) == AttrType::kInt) {
    value = static_cast<double>(std::get<int64_t>(value));
  }
  if (type == AttrType::kBytes && TypeOf(value) == AttrType::kString)
    value = Bytes{std::get<std::string>(value)};
  if (TypeOf(value) != type) {
    return Invalid("attribute %s must be of type %s, got the %s %s", name, AttrTypeName(type),
                   AttrTypeName(TypeOf(value)), AttrString(value));
  }
  if (const auto* shape = std::get_if<PartialShape>(&value)) {
    TY_RETURN_IF_ERROR(Annotate(CheckPartialShape(*shape), name));
  }
  attrs[index] = std::move(value);
  return absl::OkStatus();
}

absl::Status OpCall::SetInput(absl::string_view name, Input input,
                              absl::Span<const OpCall> earlier) {
  const size_t index = IndexOf(def->inputs, name);
  if (index == inputs.size()) return Unknown("input", name, def->inputs);
  if (std::holds_alternative<std::monostate>(input)) return Invalid("input %s is empty", name);
  ValueType type =
      std::holds_alternative<Handle>(input) ? ValueType::kResource : ValueType::kTensor;
  if (std::holds_alternative<TensorList>(input)) type = ValueType::kTensorList;
  if (const auto* ref = std::get_if<OutputRef>(&input)) {
    if (ref->op >= earlier.size() || ref->index >= earlier[ref->op].def->outputs.size()) {
      return Invalid("input %s refers to output %d of op %d, which no earlier op gives", name,
                     ref->index, ref->op);
    }
    type = earlier[ref->op].def->outputs[ref->index].type;
  }
  if (type != def->inputs[index].type) {
    return Invalid("input %s must be a %s, got a %s", name, ValueTypeName(def->inputs[index].type),
                   ValueTypeName(type));
  }
  inputs[index] = std::move(input);
  return absl::OkStatus();
}

absl::Status OpCall::CheckComplete() const {
  for (size_t i = 0; i < attrs.size(); ++i) {
    if (!attrs[i] && !def->attrs[i].optional)
      return Invalid("attribute %s is required", def->attrs[i].name);
  }
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (!def->inputs[i].optional && std::holds_alternative<std::monostate>(inputs[i])) {
      return Invalid("input %s is required", def->inputs[i].name);
    }
  }
  return def->check_attrs != nullptr ? def->check_attrs(*this) : absl::OkStatus();
}

}  // namespace tensoryard
