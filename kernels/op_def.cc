#include "kernels/op_def.h"

#include <algorithm>
#include <cstdio>
#include <cstdlib>

#include "absl/container/flat_hash_map.h"
#include "base/text.h"

namespace tensoryard {
namespace {

// Maps names and aliases to ops. It never changes once main has started.
absl::flat_hash_map<std::string, const OpDef*>& Registry() {
  static auto* registry = new absl::flat_hash_map<std::string, const OpDef*>();
  return *registry;
}

}  // namespace

OpDef& OpDef::Alias(std::string alias) {
  aliases.push_back(std::move(alias));
  return *this;
}

OpDef& OpDef::Attr(std::string attr, AttrType type) {
  attrs.push_back({std::move(attr), type});
  return *this;
}

OpDef& OpDef::AttrOr(std::string attr, AttrValue default_value) {
  const AttrType type = TypeOf(default_value);
  attrs.push_back({std::move(attr), type, std::move(default_value)});
  return *this;
}

OpDef& OpDef::OptionalAttr(std::string attr, AttrType type) {
  attrs.push_back({.name = std::move(attr), .type = type, .optional = true});
  return *this;
}

OpDef& OpDef::NameAttrs() { return AttrOr("container", "").AttrOr("shared_name", ""); }

OpDef& OpDef::Input(std::string input, DTypeHint dtype) {
  ArgDef& added = inputs.emplace_back(ArgDef{.name = std::move(input)});
  if (const DType* one = std::get_if<DType>(&dtype)) return Set(added.dtype, *one);
  return Set(added.dtype_group, std::string(std::get<absl::string_view>(dtype)));
}

OpDef& OpDef::ListInput(std::string input, DTypeHint dtype) {
  Input(std::move(input), dtype);
  return Set(inputs.back().type, ValueType::kTensorList);
}

OpDef& OpDef::Reads(std::string input, absl::string_view kind) {
  inputs.push_back(
      {.name = std::move(input), .type = ValueType::kResource, .kind = std::string(kind)});
  return *this;
}

OpDef& OpDef::Writes(std::string input, absl::string_view kind) {
  writes = true;
  Reads(std::move(input), kind).inputs.back().is_written = true;
  return *this;
}

OpDef& OpDef::Output(std::string output) {
  outputs.push_back({.name = std::move(output)});
  return *this;
}

OpDef& OpDef::ListOutput(std::string output) {
  outputs.push_back({.name = std::move(output), .type = ValueType::kTensorList});
  return *this;
}

OpDef& OpDef::ResourceOutput(std::string output, absl::string_view kind) {
  outputs.push_back(
      {.name = std::move(output), .type = ValueType::kResource, .kind = std::string(kind)});
  return *this;
}

OpDef& OpDef::PinnedOutput(std::string output, absl::string_view kind) {
  ResourceOutput(std::move(output), kind).outputs.back().is_pinned = true;
  return *this;
}

OpDef& OpDef::SplitAs(Split rule) {
  inputs.back().split = rule;
  return rule == Split::kKeys ? Sharded(OnShards::kKeys) : *this;
}

bool RegisterOp(OpDef def, Kernel kernel) {
  def.kernel = kernel;
  const auto* kept = new OpDef(std::move(def));
  std::vector<std::string> names = kept->aliases;
  names.push_back(kept->name);
  for (const std::string& name : names) {
    if (Registry().emplace(name, kept).second) continue;
    std::fprintf(stderr, "the op %s is registered twice\n", name.c_str());
    std::abort();
  }
  return true;
}

absl::StatusOr<const OpDef*> FindOp(absl::string_view name) {
  const auto found = Registry().find(name);
  if (found != Registry().end()) return found->second;
  return Error(absl::StatusCode::kUnimplemented,
               "there is no op %s; ListOps or `tensoryard ops` lists them", Quote(name));
}

std::vector<const OpDef*> AllOps() {
  std::vector<const OpDef*> ops;
  for (const auto& [name, def] : Registry()) {
    if (name == def->name) ops.push_back(def);
  }
  std::ranges::sort(ops, {}, &OpDef::name);
  return ops;
}

}  // namespace tensoryard
