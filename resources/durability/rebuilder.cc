#include "resources/durability/rebuilder.h"

#include <algorithm>
#include <tuple>
#include <utility>

#include "absl/container/flat_hash_set.h"
#include "resources/names.h"
#include "resources/resource_manager.h"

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
  return allocator.overdraw ? absl::OkStatus()
                            : allocator.budget->CheckHolds(bytes, allocator.share_of_spare);
}

absl::Status Rebuilder::Bind(Record& record, const storage::Binding& binding) {
  if (const auto found = generations_.find(binding.generation()); found != generations_.end()) {
    Resource& resource = *found->second.resource;
    TY_RETURN_IF_ERROR(Canonical({resource.container_name(), binding.name()}, "").status());
    resource.SetName(binding.name());
    found->second.incarnation = binding.incarnation();
    return absl::OkStatus();
  }
  if (!binding.has_spec()) return absl::OkStatus();
  TY_ASSIGN_OR_RETURN(const Handle handle,
                      Canonical({record.header.container(), binding.name(), binding.kind()}, ""));
  TY_ASSIGN_OR_RETURN(const Encoded spec, record.Take(binding.spec(), allocator_));
  TY_ASSIGN_OR_RETURN(std::shared_ptr<Resource> resource, Create(handle, binding, spec));
  if (resource == nullptr) return absl::OkStatus();
  generations_[binding.generation()] = {
      std::move(resource),
      binding.incarnation(),
      binding.position(),
      record.header.spool(),
      {handle.container, binding.draft_name(), handle.kind, 0, binding.commit()}};
  return absl::OkStatus();
}

absl::StatusOr<EntryPtr> Rebuilder::EntryOf(const Generation& generation,
                                            uint64_t draft_scope) const {
  const Resource& resource = *generation.resource;
  Handle handle = resource.handle();
  handle.incarnation = generation.incarnation;
  if (handle.incarnation != 0)
    return MakeEntry(handle, generation.resource, std::nullopt, allocator_);
  Handle draft = generation.draft;
  if (draft.scope == 0) {
    draft.scope = draft_scope;
    draft.name = std::to_string(resource.generation());
  }
  return MakeEntry(draft, generation.resource, handle, allocator_);
}

absl::StatusOr<int64_t> Rebuilder::Replay(Resource& resource, const Encoded& effect,
                                          uint64_t position) const {
  WritePlan plan(allocator_.For(resource.container()));
  TY_RETURN_IF_ERROR(resource.PlanEncoded(effect, plan));
  int64_t repeated_bytes = 0;
  for (const Change& change : plan.changes()) repeated_bytes += change.effect->repeated_bytes;
  Committer::Replay(plan, position);
  return repeated_bytes;
}

absl::Status Rebuilder::CheckNames() const {
  absl::flat_hash_set<std::tuple<std::string, std::string, std::string>> names;
  for (const auto& [id, generation] : generations_) {
    const Handle handle = generation.resource->handle();
    if (generation.incarnation != 0 &&
        !names.emplace(handle.container, handle.name, handle.kind).second) {
      return absl::DataLossError(handle.ToString() + " is stored twice");
    }
  }
  return absl::OkStatus();
}

}  // namespace tensoryard
