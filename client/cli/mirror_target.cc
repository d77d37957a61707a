#include "client/cli/mirror_target.h"

#include <algorithm>

#include "tensor/status.h"
#include "wire/hash_slots.h"

namespace tensoryard::cli {
namespace {

using ChangeType = client::Change::Type;

// The most that one transaction may have.
constexpr size_t kMaxPendingOps = 4096;
constexpr size_t kMaxPendingResources = 1024;

// Joins one member of all `rows` along the first axis.
absl::StatusOr<Tensor> JoinRows(const std::vector<client::Rows>& rows,
                                Tensor client::Rows::*member) {
  const Tensor& first = rows.front().*member;
  if (rows.size() == 1) return first;
  Shape shape = first.shape();
  shape[0] = 0;
  for (const client::Rows& each : rows) shape[0] += (each.*member).shape()[0];
  TY_ASSIGN_OR_RETURN(Tensor joined, Tensor::Allocate(first.dtype(), shape));
  std::byte* next = joined.mutable_data();
  for (const client::Rows& each : rows)
    next = std::copy_n((each.*member).data(), (each.*member).data_bytes(), next);
  return std::move(joined).OwnText();
}

absl::StatusOr<client::Op> OpForRun(const Handle& copy, ChangeType type,
                                    const std::vector<client::Rows>& rows) {
  if (type == ChangeType::kAssigned)
    return client::Op{"AssignVariableOp", {{"resource", copy}, {"value", rows.back().values}}};
  TY_ASSIGN_OR_RETURN(const Tensor keys, JoinRows(rows, &client::Rows::keys));
  if (type == ChangeType::kRemoved)
    return client::Op{"LookupTableRemoveV2", {{"table_handle", copy}, {"keys", keys}}};
  TY_ASSIGN_OR_RETURN(const Tensor values, JoinRows(rows, &client::Rows::values));
  return client::Op{"LookupTableInsertV2",
                    {{"table_handle", copy}, {"keys", keys}, {"values", values}}};
}

}  // namespace

absl::Status SetMemoryBytes(const client::Table& copy, const client::TableLayout& layout) {
  const auto wanted = layout.settings.find("memory_bytes");
  return wanted != layout.settings.end() ? copy.Alter({*wanted}) : absl::OkStatus();
}

MirrorTarget::MirrorTarget(const client::Client& client, client::Container container,
                           const client::ServerInfo& info)
    : client_(client),
      container_(std::move(container)),
      max_message_bytes_(info.max_message_bytes),
      is_cluster_(!info.cluster.empty()) {}

MirrorTarget::~MirrorTarget() {
  while (!staged_.empty()) Forget(MirroredName(staged_.begin()->first));
}

void MirrorTarget::Forget(const MirroredName& name) {
  pending_.erase(name);
  const auto staged = staged_.extract(name);
  if (staged.empty() || staged.mapped().import || staged.mapped().handle.scope == 0) return;
  // A variable's draft would last as long as the connection. If this fails, that has ended.
  client_.Delete(staged.mapped().handle, {.timeout = absl::Seconds(1)}).IgnoreError();
}

void MirrorTarget::StageDeletion(const MirroredName& name) {
  Forget(name);
  staged_[name] = {HandleOf(name)};
}

absl::Status MirrorTarget::StageTable(const std::string& name, const client::TableLayout& layout) {
  Forget({name, "table"});
  const absl::StatusOr<client::Table> existing = container_.OpenTable(name);
  TY_RETURN_IF_ERROR(UnlessMissing(existing.status()));
  client::TableLayout draft_layout = layout;
  if (existing.ok()) {
    TY_ASSIGN_OR_RETURN(const ResourceInfo info, existing->Describe());
    const bool is_plain = std::get<std::string>(info.spec.at("type")) == "mutable";
    const auto without_memory_bytes = [](client::TableLayout each) {
      each.settings.erase("memory_bytes");
      return each;
    };
    const bool fits =
        is_plain && without_memory_bytes(existing->layout()) == without_memory_bytes(layout);
    if (fits) {
      TY_RETURN_IF_ERROR(SetMemoryBytes(*existing, layout));
    } else if (info.spec.contains("sharded") || layout.settings.contains("sharded")) {
      TY_RETURN_IF_ERROR(existing->Delete());  // Shards swap in only drafts of the same layout.
    } else {
      draft_layout.settings["ignore_existing"] = true;
    }
  }
  TY_ASSIGN_OR_RETURN(client::TableImport import, container_.ImportTable(name, draft_layout));
  staged_[{name, "table"}] = {import.draft(), std::move(import),
                              layout.settings.contains("sharded")};
  return absl::OkStatus();
}

absl::Status MirrorTarget::StageVariable(const std::string& name, const Tensor& value) {
  const MirroredName key = {name, "variable"};
  Forget(key);
  const absl::StatusOr<client::Variable> existing = container_.OpenVariable(name);
  TY_RETURN_IF_ERROR(UnlessMissing(existing.status()));
  if (existing.ok() && existing->dtype() != value.dtype()) TY_RETURN_IF_ERROR(existing->Delete());
  const Attrs attrs = {{"dtype", value.dtype()}, {"shape", PartialShape{value.shape()}}};
  TY_ASSIGN_OR_RETURN(const client::Outputs made,
                      client_.Run({"VariableDraft", {{"resource", HandleOf(key)}}, attrs}));
  const Handle& draft = staged_[key].handle = std::get<Handle>(made.at(0));
  const Tensor flat = value.Flatten();
  for (int64_t begin = 0, end = 0; begin < flat.size(); begin = end) {
    end = begin + flat.Rows(begin, flat.size()).RowsWithin(max_message_bytes_ / 4);
    const client::Op page = {
        "VariableAssignRange",
        {{"resource", draft}, {"start", Tensor::Scalar(begin)}, {"values", flat.Rows(begin, end)}}};
    TY_RETURN_IF_ERROR(client_.Run(page).status());
  }
  return absl::OkStatus();
}

absl::Status MirrorTarget::Add(const client::Change& change) {
  const MirroredName name = {change.handle.name, change.handle.kind};
  if (const auto staged = staged_.find(name); staged != staged_.end()) {
    auto& [handle, import, is_sharded] = staged->second;
    // The feed will report that a resource whose deletion is staged exists again.
    if (handle.scope == 0) return absl::OkStatus();
    if (!import) return client_.Run(*OpForRun(handle, change.type, {change.rows})).status();
    return change.type == ChangeType::kStored ? import->Append(change.rows)
                                              : import->Remove(change.rows.keys);
  }
  std::vector<Run>& runs = pending_[name];
  if (change.type == ChangeType::kAssigned) runs.clear();
  if (runs.empty() || runs.back().type != change.type) runs.push_back({change.type});
  runs.back().rows.push_back(change.rows);
  return absl::OkStatus();
}

std::vector<MirroredName> MirrorTarget::pending_names() const {
  std::vector<MirroredName> names;
  names.reserve(pending_.size());
  for (const auto& [name, runs] : pending_) names.push_back(name);
  return names;
}

bool MirrorTarget::PendingFits() const {
  constexpr int64_t kBytesPerOp = 256;
  size_t ops = 0;
  int64_t bytes = 0;
  for (const auto& [name, runs] : pending_) {
    ops += runs.size() + 1;
    for (const Run& run : runs) {
      bytes += kBytesPerOp + std::ssize(name.first);
      for (const client::Rows& rows : run.rows)
        bytes += rows.keys.PackedBytes() + rows.values.PackedBytes();
    }
  }
  return pending_.size() <= kMaxPendingResources && ops <= kMaxPendingOps &&
         bytes <= max_message_bytes_ / 4 * 3;
}

absl::StatusOr<std::optional<int>> MirrorTarget::GroupOf(const Handle& handle) const {
  if (!is_cluster_) return 0;
  const absl::StatusOr<ResourceInfo> info = client_.Describe(handle);
  TY_RETURN_IF_ERROR(UnlessMissing(info.status()));
  if (info.ok() && info->spec.contains("sharded")) return std::nullopt;
  return HashSlotOfName(handle);
}

absl::Status MirrorTarget::ApplyPending(bool as_transaction) {
  std::map<std::optional<int>, std::vector<client::Op>> groups;
  for (const auto& [name, runs] : std::exchange(pending_, {})) {
    TY_ASSIGN_OR_RETURN(const std::optional<int> group,
                        as_transaction ? GroupOf(HandleOf(name)) : std::nullopt);
    // An assignment would create a variable that the target has lost, and hide that loss.
    if (name.second == "variable")
      groups[group].push_back({"VariableShape", {{"input", HandleOf(name)}}});
    for (const Run& run : runs) {
      TY_ASSIGN_OR_RETURN(groups[group].emplace_back(),
                          OpForRun(HandleOf(name), run.type, run.rows));
    }
  }
  for (auto& [group, ops] : groups)
    TY_RETURN_IF_ERROR(
        (group ? container_.Transact(std::move(ops)) : client_.Execute(ops)).status());
  return absl::OkStatus();
}

absl::Status MirrorTarget::CommitStaged() {
  std::map<int, std::vector<MirroredName>> groups;
  for (auto& [name, staged] : staged_) {
    const bool is_sharded = is_cluster_ && staged.is_sharded;
    TY_ASSIGN_OR_RETURN(const std::optional<int> group, GroupOf(HandleOf(name)));
    if (group && !is_sharded) {
      groups[*group].push_back(name);
    } else {
      TY_RETURN_IF_ERROR(staged.import ? staged.import->Commit().status()
                                       : UnlessMissing(client_.Delete(staged.handle)));
    }
  }
  for (const auto& [group, members] : groups) {
    StringList names;
    StringList kinds;
    std::vector<int64_t> scopes;
    for (const MirroredName& member : members) {
      const Handle& handle = staged_.at(member).handle;
      names.push_back(handle.name);
      kinds.push_back(handle.kind);
      scopes.push_back(static_cast<int64_t>(handle.scope));
    }
    const client::Op replace = {"ReplaceResources",
                                {{"first", HandleOf({members.front().first, "variable"})},
                                 {"scopes", Tensor::Vector<int64_t>(scopes)}},
                                {{"names", names}, {"kinds", kinds}}};
    TY_RETURN_IF_ERROR(client_.Run(replace).status());
  }
  staged_.clear();
  return absl::OkStatus();
}

}  // namespace tensoryard::cli
