#include "kernels/op_access.h"

#include <algorithm>

namespace tensoryard {
namespace {

std::optional<Handle> NamedByAttrs(const OpCall& call) {
  if (call.def->name_from_attrs != nullptr) return call.def->name_from_attrs(call);
  const auto* container = call.FindAttr<std::string>("container");
  if (container == nullptr) return std::nullopt;
  const auto* name = call.FindAttr<std::string>("shared_name");
  return Handle{*container, name != nullptr ? *name : ""};
}

}  // namespace

absl::Status Authorize(const Access& access, const OpCall& call) {
  const OpDef& def = *call.def;
  const Right right = def.writes && !def.only_opens ? Right::kWrite : Right::kRead;
  const bool names_its_targets = std::ranges::any_of(def.inputs, &ArgDef::is_written);
  for (size_t i = 0; i < call.inputs.size(); ++i) {
    const auto* handle = std::get_if<Handle>(&call.inputs[i]);
    if (handle == nullptr) continue;
    const bool is_source = names_its_targets && !def.inputs[i].is_written;
    TY_RETURN_IF_ERROR(access.Check(is_source ? Right::kRead : right, handle->container));
  }
  const std::optional<Handle> named = NamedByAttrs(call);
  return named ? access.Check(right, named->container) : absl::OkStatus();
}

std::optional<Handle> SubjectOf(const OpCall& call) {
  const auto input = std::ranges::find_if(
      call.inputs, [](const OpCall::Input& each) { return std::holds_alternative<Handle>(each); });
  std::optional<Handle> subject =
      input != call.inputs.end() ? std::get<Handle>(*input) : NamedByAttrs(call);
  if (subject && subject->container.empty()) subject->container = std::string(kDefaultContainer);
  return subject;
}

}  // namespace tensoryard
