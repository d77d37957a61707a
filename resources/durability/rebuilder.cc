#include "resources/durability/rebuilder.h"

#include <algorithm>
#include <tuple>
#include <utility>

#include "absl/container/flat_hash_set.h"
#include "resources/names.h"

namespace tensoryard {

absl::Status Rebuilder::Play(Record& record, uint64_t position) {
  for (const uint64_t generation : record.header.dropped()) {
    if (auto dropped = generations_.extract(generation)) Drop(*dropped.mapped().resource);
  }
  for (const storage::Binding& binding : record.header.bindings()) {
    TY_RETURN_IF_ERROR(Bind(record, binding));
  }
  for (const storage::Change& change : record.header.changes()) {
    const auto found = generations_.find(change.generation());
    if (found == generations_.end()) continue;
    const Generation& target = found->second;
    if (position != 0 && position <= target.position) continue;
    TY_ASSIGN_OR_RETURN(Encoded effect,
                        target.resource->Named(record.Take(change.effect(), allocator_)));
    TY_RETURN_IF_ERROR(target.resource->Named(ChargeTo(target.resource->container(), effect)));
    TY_RETURN_IF_ERROR(
        Apply(target.resource, std::move(effect), std::max(position, target.position)));
  }
  return absl::OkStatus();
}

absl::Status Rebuilder::ChargeTo(absl::string_view container, Encoded& effect) const {
  const Allocator allocator = allocator_.For(container);
  int64_t bytes = 0;
  for (Tensor& tensor : effect.tensors) {
    TY_RETURN_IF_ERROR(tensor.ChargeTo(allocator));
    bytes += tensor.HeldBytes();
  }
  return allocator.overdraw ? absl::OkStatus() : allocator.budget->CheckHolds(bytes, 0);
}

absl::Status Rebuilder::Bind(Record& record, const storage::Binding& binding) {
  if (const auto found = generations_.find(binding.generation()); found != generations_.end()) {
    found->second.incarnation = binding.incarnation();
    return absl::OkStatus();
  }
  if (!binding.has_spec()) return absl::OkStatus();
  TY_ASSIGN_OR_RETURN(const Handle handle,
                      Canonical({record.header.container(), binding.name(), binding.kind()}, ""));
  TY_ASSIGN_OR_RETURN(const Encoded spec, record.Take(binding.spec(), allocator_));
  TY_ASSIGN_OR_RETURN(std::shared_ptr<Resource> resource,
                      Create(handle, binding.generation(), spec));
  generations_[binding.generation()] = {std::move(resource), binding.incarnation(),
                                        binding.position(), record.header.spool()};
  return absl::OkStatus();
}

absl::Status Rebuilder::CheckNames() const {
  absl::flat_hash_set<std::tuple<absl::string_view, absl::string_view, absl::string_view>> names;
  for (const auto& [id, generation] : generations_) {
    const Handle& handle = generation.resource->handle();
    if (generation.incarnation != 0 &&
        !names.emplace(handle.container, handle.name, handle.kind).second) {
      return absl::DataLossError(handle.ToString() + " is stored twice");
    }
  }
  return absl::OkStatus();
}

}  // namespace tensoryard
