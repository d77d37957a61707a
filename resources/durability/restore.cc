#include "absl/cleanup/cleanup.h"
#include "absl/container/flat_hash_set.h"
#include "base/await.h"
#include "resources/durability/backup.h"
#include "resources/durability/rebuilder.h"
#include "resources/names.h"
#include "resources/sharded_resource.h"
#include "storage/backup_file.h"

namespace tensoryard {
namespace {

// The share of the spare room that a restore may use. A container that filled the memory must fit
// again, although its records need memory while they are read and it may come back slightly larger.
constexpr double kSpareWhileRestoring = 0.75;
// An undo must not fail for memory that other containers have taken meanwhile.
constexpr double kSpareWhileUndoing = 1 << 20;

// The share of the spare room that may stay in use after a restore: a quarter, or 1/32 of the
// memory limit if that is less. What accounts hold is no stored data, and comes on top.
double SpareOnceRestored(const MemoryBudget& budget) {
  const int64_t bytes = std::min(budget.spare() / 4, budget.limit() / 32) +
                        std::min(budget.account_bytes(), budget.spare() / 2);
  return static_cast<double>(bytes) / static_cast<double>(std::max<int64_t>(budget.spare(), 1));
}

// Fills drafts from a backup's records. The drafts are written through the Committer, so they are
// journaled and checkpointed like any others.
class Restore final : public Rebuilder {
 public:
  Restore(ResourceManager& manager, const HashSlotSet& hash_slots, uint64_t scope,
          const Folders& folders, bool is_undoing,
          const std::function<absl::Status()>& check_wanted)
      : Rebuilder({.budget = &manager.budget(),
                   .share_of_spare = is_undoing ? kSpareWhileUndoing : kSpareWhileRestoring}),
        manager_(manager),
        folders_(folders),
        hash_slots_(hash_slots),
        scope_(scope),
        is_undoing_(is_undoing),
        check_wanted_(check_wanted) {}

  // Returns the drafts that are to be swapped in, and deletes all others that it made.
  absl::StatusOr<std::vector<EntryPtr>> Run(const std::string& container,
                                            storage::ByteSource& records) {
    for (bool has_ended = false; !has_ended;) {
      TY_ASSIGN_OR_RETURN(Record record, Record::Read(records, allocator_));
      has_ended = record.header.end();
      if (record.header.part()) TY_RETURN_IF_ERROR(EnterPart(record.header.resumed_part()));
      record.header.set_container(container);
      TY_RETURN_IF_ERROR(Play(record, record.header.position()));
    }
    TY_ASSIGN_OR_RETURN(const bool at_end, records.AtEnd());
    if (!at_end) return absl::DataLossError("the backup goes on after its last record");
    parts_[part_].swap(generations_);
    for (const auto& part : parts_) {
      for (const auto& [id, generation] : part) {
        if (generation.incarnation == 0) continue;
        named_.insert(generation.resource.get());
        generation.resource->set_backed_up_incarnation(generation.incarnation);
      }
    }

    std::vector<EntryPtr> named;
    for (const auto& [resource, draft] : drafts_) {
      if (!named_.contains(resource)) Delete(*draft);
      if (!named_.contains(resource)) continue;
      generations_[resource->generation()] = {draft->resource, /*incarnation=*/1};
      if (std::optional<Write> voiding = draft->resource->VoidLeases(); voiding && !is_undoing_)
        TY_RETURN_IF_ERROR(Commit(*std::move(voiding)));
      named.push_back(draft);
    }
    TY_RETURN_IF_ERROR(deletions_);
    TY_RETURN_IF_ERROR(CheckNames());
    const MemoryBudget& budget = manager_.budget().For(container);
    if (!named.empty() && !is_undoing_)
      TY_RETURN_IF_ERROR(budget.CheckHolds(0, SpareOnceRestored(budget)));
    return named;
  }

 private:
  // Sets the generations of the present part aside, and goes on with a new part or an earlier one.
  absl::Status EnterPart(uint32_t resumed) {
    if (resumed >= parts_.size() || (resumed == 0 && parts_.size() > kHashSlotCount))
      return absl::DataLossError("the backup names a part that it cannot have");
    parts_[part_].swap(generations_);
    if (resumed == 0) parts_.emplace_back();
    part_ = resumed != 0 ? resumed : parts_.size() - 1;
    parts_[part_].swap(generations_);
    return absl::OkStatus();
  }

  absl::StatusOr<std::shared_ptr<Resource>> Create(const Handle& handle, const storage::Binding&,
                                                   const Encoded& spec) override {
    TY_RETURN_IF_ERROR(check_wanted_());
    // Use a new generation: this daemon may still hold the backed-up one, or restore it twice.
    const Allocator allocator = allocator_.For(handle.container);
    TY_ASSIGN_OR_RETURN(const auto made, Resource::FromSpec(handle, NewId(), spec, allocator));
    const ShardedResource* sharded = made->sharded();
    if (sharded == nullptr) return hash_slots_[HashSlotOfName(handle)] ? AddDraft(made) : nullptr;

    // A cluster's backup has one piece of the table for each shard. Merge them into one draft.
    std::shared_ptr<Resource>& merged = sharded_[{handle.name, sharded->edition()}];
    if (merged != nullptr) return merged;
    TY_ASSIGN_OR_RETURN(const auto renewed,
                        sharded->NewEdition(MixBits(sharded->edition() ^ scope_) >> 1 | 1));
    TY_ASSIGN_OR_RETURN(merged, AddDraft(renewed));
    return merged;
  }

  absl::StatusOr<std::shared_ptr<Resource>> AddDraft(const std::shared_ptr<Resource>& resource) {
    const std::string name = std::to_string(resource->generation());
    const Origin origin = {.share_of_spare = allocator_.share_of_spare};
    TY_ASSIGN_OR_RETURN(const EntryPtr draft, manager_.AddDraft(resource, scope_, name, origin));
    drafts_[resource.get()] = draft;
    return resource;
  }

  absl::Status Apply(const std::shared_ptr<Resource>& resource, Encoded effect,
                     uint64_t /*position*/) override {
    TY_RETURN_IF_ERROR(check_wanted_());
    if (const ShardedResource* sharded = resource->sharded()) {
      TY_ASSIGN_OR_RETURN(effect,
                          sharded->Restrict(std::move(effect), hash_slots_, parts_.size() > 1,
                                            allocator_.For(resource->container())));
    }
    TY_RETURN_IF_ERROR(resource->Named(resource->Confine(folders_, effect)));
    Write write = {.targets = {resource},
                   .plan = [&](WritePlan& plan) { return resource->PlanEncoded(effect, plan); }};
    for (const Tensor& tensor : effect.tensors) write.cost_bytes += tensor.HeldBytes();
    return Commit(std::move(write));
  }

  absl::Status Commit(Write write) {
    return Await<absl::Status>([&](const auto& done) {
      manager_.committer().Submit(std::move(write), {.share_of_spare = allocator_.share_of_spare},
                                  done);
    });
  }

  void Drop(const Resource& resource) override {
    const bool may_come_again = std::ranges::any_of(
        sharded_, [&](const auto& table) { return table.second.get() == &resource; });
    if (!may_come_again) Delete(*drafts_.extract(&resource).mapped());
  }

  void Delete(const Entry& draft) {
    const auto remove = [&](const auto& done) { manager_.Delete(draft.handle, {}, done); };
    deletions_.Update(Await<absl::StatusOr<int64_t>>(remove).status());
  }

  ResourceManager& manager_;
  const Folders& folders_;
  const HashSlotSet hash_slots_;
  const uint64_t scope_;
  const bool is_undoing_;
  const std::function<absl::Status()>& check_wanted_;
  // The generations of each part but the present one. Part 0 is what comes before any `part`
  // record.
  std::vector<absl::flat_hash_map<uint64_t, Generation>> parts_{1};
  size_t part_ = 0;
  absl::Status deletions_;
  absl::flat_hash_map<const Resource*, EntryPtr> drafts_;
  absl::flat_hash_set<const Resource*> named_;
  // The drafts of sharded tables, by name and by their edition in the backup.
  std::map<std::pair<std::string, uint64_t>, std::shared_ptr<Resource>> sharded_;
};

}  // namespace

Outputs ToOutputs(const Restored& restored) {
  return {Handle{.container = restored.info.container},
          Tensor::Vector<int64_t>({restored.info.resource_count, restored.info.file_bytes,
                                   ToProto(restored.durability)})};
}

absl::StatusOr<Restored> RestoredFrom(const Receipt& receipt) {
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

absl::StatusOr<Restored> ReadBackupStart(storage::ByteSource& records, const std::string& container,
                                         MemoryBudget& budget) {
  TY_ASSIGN_OR_RETURN(const Record record,
                      Record::Read(records, {.budget = &budget, .share_of_spare = 1}));
  if (!record.header.has_start()) return absl::DataLossError("the backup has no first record");
  Restored restored = {{.container = container.empty() ? record.header.container() : container}};
  TY_RETURN_IF_ERROR(CheckContainerName(restored.info.container));
  TY_ASSIGN_OR_RETURN(restored.durability, FromProto(record.header.settings().durability()));
  return restored;
}

absl::StatusOr<int64_t> FillDrafts(ResourceManager& manager, const std::string& container,
                                   storage::ByteSource& records, const HashSlotSet& hash_slots,
                                   uint64_t commit, const Folders& folders, bool is_undoing,
                                   const std::function<absl::Status()>& check_wanted) {
  TY_ASSIGN_OR_RETURN(const std::vector<EntryPtr> drafts,
                      Restore(manager, hash_slots, commit, folders, is_undoing, check_wanted)
                          .Run(container, records));
  return std::ranges::count_if(drafts, [&](const EntryPtr& draft) {
    return hash_slots[HashSlotOfName(*draft->destination)];
  });
}

absl::StatusOr<Restored> RestoreBackup(
    ResourceManager& manager, const RestoreOptions& options, storage::ByteSource& bytes,
    const std::function<absl::Status(const Restored&)>& before_swap) {
  const Access& access = options.access;
  const std::string& given = options.container;
  const RequestId& id = options.id;
  if (!given.empty()) TY_RETURN_IF_ERROR(access.Check(Right::kAdmin, given));
  if (!given.empty()) TY_RETURN_IF_ERROR(CheckContainerName(given));
  const auto begin = [&](const auto& start) { manager.ledger().Begin(id, start); };
  TY_ASSIGN_OR_RETURN(const Receipt earlier, Await<absl::StatusOr<Receipt>>(begin));
  const absl::Cleanup end = [&] { manager.ledger().End(id); };
  if (earlier.ops_done > 0) return RestoredFrom(earlier);

  storage::BackupReader file(bytes);
  TY_ASSIGN_OR_RETURN(Restored restored, ReadBackupStart(file, given, manager.budget()));
  const std::string& container = restored.info.container;
  TY_RETURN_IF_ERROR(access.Check(Right::kAdmin, container));
  const uint64_t scope = manager.OpenScope();
  const absl::Cleanup close = [&] { manager.CloseScope(scope); };
  TY_ASSIGN_OR_RETURN(const std::vector<EntryPtr> drafts,
                      Restore(manager, AllHashSlots(), scope, access.folders(), options.is_undoing,
                              options.check_wanted)
                          .Run(container, file));
  std::vector<Handle> named;
  for (const EntryPtr& draft : drafts) named.push_back(draft->handle);
  restored.info.resource_count = std::ssize(named);
  restored.info.file_bytes = file.file_bytes();
  TY_RETURN_IF_ERROR(before_swap(restored));
  TY_RETURN_IF_ERROR(Await<absl::Status>([&](const auto& done) {
    manager.ReplaceContainer(container, std::move(named), options.undo != 0, ToOutputs(restored),
                             {.receipt = {id, 1}}, done);
  }));
  return restored;
}

}  // namespace tensoryard
