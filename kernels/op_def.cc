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

OpDef& OpDef::Doc(std::string text) {
  doc = std::move(text);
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

OpDef& OpDef::NameAttrs() { return AttrOr("container", "").AttrOr("shared_name", ""); }

OpDef& OpDef::Input(std::string input, std::string dtype_group) {
  inputs.push_back({.name = std::move(input), .dtype_group = std::move(dtype_group)});
  return *this;
}

OpDef& OpDef::OptionalInput(std::string input, std::string dtype_group) {
  Input(std::move(input), std::move(dtype_group)).inputs.back().optional = true;
  return *this;
}

OpDef& OpDef::ListInput(std::string input) {
  inputs.push_back({.name = std::move(input), .type = ValueType::kTensorList});
  return *this;
}

OpDef& OpDef::As(DType dtype) {
  inputs.back().dtype = dtype;
  return *this;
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

OpDef& OpDef::Creates() {
  writes = true;
  return *this;
}

OpDef& OpDef::Opens() {
  only_opens = true;
  return Creates();
}

OpDef& OpDef::NameFromAttrs(Handle (*name)(const OpCall&)) {
  name_from_attrs = name;
  return *this;
}

OpDef& OpDef::MostlyReads() {
  mostly_reads = true;
  return *this;
}

OpDef& OpDef::Frees() {
  frees = true;
  return *this;
}

OpDef& OpDef::CopiesInputs() {
  copies_inputs = true;
  return *this;
}

OpDef& OpDef::UsesScope() {
  uses_scope = true;
  return *this;
}

OpDef& OpDef::Optional() {
  inputs.back().optional = true;
  return *this;
}

OpDef& OpDef::Stateless() {
  is_stateless = true;
  return *this;
}

OpDef& OpDef::CheckAttrs(absl::Status (*check)(const OpCall&)) {
  check_attrs = check;
  return *this;
}

OpDef& OpDef::NamedAfterNode() {
  is_named_after_node = true;
  return *this;
}

OpDef& OpDef::Sharded(OnShards role) {
  on_shards = role;
  return *this;
}

OpDef& OpDef::SplitAs(Split rule) {
  inputs.back().split = rule;
  return rule == Split::kKeys ? Sharded(OnShards::kKeys) : *this;
}

OpDef& OpDef::PooledBy(std::string attr) {
  pooled_by = std::move(attr);
  return *this;
}

OpDef& OpDef::Waits() {
  waits = true;
  return *this;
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
  std::sort(ops.begin(), ops.end(),
            [](const OpDef* a, const OpDef* b) { return a->name < b->name; });
  return ops;
}

}  // namespace tensoryard
