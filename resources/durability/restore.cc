#include <utility>

#include "absl/cleanup/cleanup.h"
#include "resources/await.h"
#include "resources/durability/backup.h"
#include "resources/durability/rebuilder.h"
#include "resources/names.h"
#include "storage/backup_file.h"

namespace tensoryard {
namespace {

// For the receipt, from which a retry is answered.
Outputs ToOutputs(const Restored& restored) {
  return {Handle{.container = restored.info.container},
          Tensor::Vector<int64_t>({restored.info.resource_count, restored.info.file_bytes,
                                   ToProto(restored.durability)})};
}

absl::StatusOr<Restored> FromReceipt(const Receipt& receipt) {
  const Outputs outputs = receipt.results.empty() ? Outputs() : receipt.results.front().outputs;
  const Handle* handle = outputs.size() == 2 ? std::get_if<Handle>(&outputs[0]) : nullptr;
  const Tensor* tensor = outputs.size() == 2 ? std::get_if<Tensor>(&outputs[1]) : nullptr;
  if (handle == nullptr || tensor == nullptr || tensor->spec() != "int64[3]") {
    return Invalid("request %d of this client was not a restore", receipt.id.sequence);
  }
  const Dims numbers = tensor->values<int64_t>();
  Restored restored = {{handle->container, numbers[0], numbers[1]}};
  TY_ASSIGN_OR_RETURN(restored.durability, FromProto(static_cast<v1::Durability>(numbers[2])));
  return restored;
}

// Its drafts go through the committer like any others, so they are journaled and checkpointed.
class Restore final : public Rebuilder {
 public:
  Restore(ResourceManager& manager, const RestoreHooks& hooks)
      : Rebuilder({.budget = &manager.budget()}),
        manager_(manager),
        hooks_(hooks),
        scope_(manager.OpenScope()) {}
  ~Restore() override { manager_.CloseScope(scope_); }

  absl::StatusOr<Restored> Run(const std::string& given, const RequestId& id,
                               storage::ByteSource& bytes) {
    storage::BackupReader file(bytes);
    TY_ASSIGN_OR_RETURN(Record record, Record::Read(file, allocator_));
    if (!record.header.has_start()) return absl::DataLossError("the backup has no first record");
    Restored restored = {{.container = given.empty() ? record.header.container() : given}};
    const std::string& container = restored.info.container;
    TY_RETURN_IF_ERROR(CheckContainerName(container));
    TY_RETURN_IF_ERROR(hooks_.check_container(container));
    TY_ASSIGN_OR_RETURN(restored.durability, FromProto(record.header.settings().durability()));
    while (!record.header.end()) {
      TY_ASSIGN_OR_RETURN(record, Record::Read(file, allocator_));
      record.header.set_container(container);
      TY_RETURN_IF_ERROR(Play(record, record.header.position()));
    }
    TY_ASSIGN_OR_RETURN(const bool at_end, file.AtEnd());
    if (!at_end) return absl::DataLossError("the backup goes on after its last record");
    TY_RETURN_IF_ERROR(CheckNames());

    std::vector<Handle> named;
    for (const auto& [generation, rebuilt] : generations_) {
      if (rebuilt.incarnation != 0) named.push_back(drafts_.at(rebuilt.resource.get()));
    }
    restored.info.resource_count = std::ssize(named);
    restored.info.file_bytes = file.file_bytes();
    TY_RETURN_IF_ERROR(hooks_.before_swap(restored));
    TY_RETURN_IF_ERROR(Await<absl::Status>([&](const auto& done) {
      manager_.ReplaceContainer(container, std::move(named), ToOutputs(restored),
                                {.receipt = {id, 1}}, done);
    }));
    return restored;
  }

 private:
  absl::StatusOr<std::shared_ptr<Resource>> Create(const Handle& handle, uint64_t /*generation*/,
                                                   const Encoded& spec) override {
    TY_RETURN_IF_ERROR(hooks_.check_wanted());
    // A new generation, because this daemon may hold the old one, or restore it twice.
    const auto make = [&](const Handle& name, WritePlan& plan) {
      return Resource::FromSpec(name, NewId(), spec, plan.allocator());
    };
    TY_ASSIGN_OR_RETURN(const ResourceManager::Opened draft,
                        Await<absl::StatusOr<ResourceManager::Opened>>([&](const auto& done) {
                          manager_.CreateDraft(handle, scope_, make, {}, done);
                        }));
    drafts_[draft.entry->resource.get()] = draft.entry->handle;
    return draft.entry->resource;
  }

  absl::Status Apply(const std::shared_ptr<Resource>& resource, Encoded effect,
                     uint64_t /*position*/) override {
    TY_RETURN_IF_ERROR(hooks_.check_wanted());
    Write write = {.targets = {resource},
                   .plan = [&](WritePlan& plan) { return resource->PlanEncoded(effect, plan); }};
    for (const Tensor& tensor : effect.tensors) write.cost_bytes += tensor.HeldBytes();
    return Await<absl::Status>(
        [&](const auto& done) { manager_.committer().Submit(std::move(write), {}, done); });
  }

  void Drop(const Resource& resource) override {
    Await<absl::StatusOr<int64_t>>([&](const auto& done) {
      manager_.Delete(drafts_.extract(&resource).mapped(), {}, done);
    }).IgnoreError();  // Closing the scope frees it in any case.
  }

  ResourceManager& manager_;
  const RestoreHooks& hooks_;
  const uint64_t scope_;
  absl::flat_hash_map<const Resource*, Handle> drafts_;
};

}  // namespace

absl::StatusOr<Restored> RestoreBackup(ResourceManager& manager, const std::string& container,
                                       const RequestId& id, storage::ByteSource& file,
                                       const RestoreHooks& hooks) {
  if (!container.empty()) TY_RETURN_IF_ERROR(CheckContainerName(container));
  TY_ASSIGN_OR_RETURN(const Receipt earlier, Await<absl::StatusOr<Receipt>>([&](const auto& start) {
                        manager.ledger().Begin(id, start);
                      }));
  const absl::Cleanup end = [&] { manager.ledger().End(id); };
  if (earlier.ops_done > 0) return FromReceipt(earlier);
  return Restore(manager, hooks).Run(container, id, file);
}

}  // namespace tensoryard
