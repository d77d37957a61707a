// One invocation of an op: its declaration, attributes and inputs.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "absl/status/status.h"
#include "absl/types/span.h"
#include "kernels/op_def.h"

namespace tensoryard {

// Returns the index of `name` among AttrDefs or ArgDefs, or `defs.size()` if it is absent.
template <typename Def>
size_t IndexOf(const std::vector<Def>& defs, absl::string_view name) {
  size_t index = 0;
  while (index < defs.size() && defs[index].name != name) ++index;
  return index;
}

// An output of an earlier op in the same list.
struct OutputRef {
  uint32_t op = 0;
  uint32_t index = 0;
};

struct Transaction;

// An op with its arguments, checked against its declaration. Every door builds these.
struct OpCall {
  using Input = std::variant<std::monostate, Tensor, Handle, TensorList, OutputRef>;

  // Starts with the default attributes and no inputs.
  OpCall(const OpDef& def, std::string node_name);

  // Both setters fail for an unknown name or a value of the wrong type. `earlier` holds the calls
  // before this one in the request, to which an OutputRef may point.
  absl::Status SetAttr(absl::string_view name, AttrValue value);
  absl::Status SetInput(absl::string_view name, Input input, absl::Span<const OpCall> earlier);

  // Fails if a required attribute or input is missing, or if OpDef::check_attrs refuses the call.
  absl::Status CheckComplete() const;

  // Requires a complete call. Throws for an attribute that the op does not declare.
  template <typename T>
  const T& attr(absl::string_view name) const {
    return std::get<T>(*attrs.at(IndexOf(def->attrs, name)));
  }

  // Both return null if the op declares no such name, or the call has left it out. FindTensor also
  // returns null if the input is not a tensor.
  template <typename T>
  const T* FindAttr(absl::string_view name) const {
    const size_t index = IndexOf(def->attrs, name);
    return index < attrs.size() && attrs[index] ? &std::get<T>(*attrs[index]) : nullptr;
  }
  const Tensor* FindTensor(absl::string_view name) const {
    const size_t index = IndexOf(def->inputs, name);
    return index < inputs.size() ? std::get_if<Tensor>(&inputs[index]) : nullptr;
  }

  const OpDef* def;
  std::string node_name;
  bool discard_outputs = false;  // The reply omits the outputs. Later ops can still use them.
  // The resource that the attributes name is private to the request's scope.
  bool is_private = false;
  // Indexed like `def->attrs` and `def->inputs`.
  std::vector<std::optional<AttrValue>> attrs;
  std::vector<Input> inputs;
  std::shared_ptr<Transaction> transaction;  // Null unless MakeTransaction has made the call.
};

// The ops that a transaction runs, and its declaration as one op.
struct Transaction {
  OpDef def;
  std::vector<OpCall> calls;
};

}  // namespace tensoryard
