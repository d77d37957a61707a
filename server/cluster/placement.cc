#include "server/cluster/placement.h"

#include "absl/container/flat_hash_map.h"
#include "absl/strings/str_join.h"
#include "kernels/op_access.h"
#include "resources/replication/shard_contents.h"
#include "tensor/finite.h"

namespace tensoryard::cluster {
namespace {

using Kind = Placement::Kind;

// What an op is if its table is sharded. Any other is served by the piece in the slot of its name.
std::optional<Kind> KindOnShardedTable(const OpDef& def) {
  static const auto* const kinds = [] {
    auto* all = new absl::flat_hash_map<const OpDef*, Kind>();
    const auto add = [&](Kind kind, std::initializer_list<const char*> names) {
      for (const char* name : names) all->emplace(FindOp(name).value(), kind);
    };
    add(Kind::kKeys,
        {"LookupTableFindV2", "LookupTableInsertV2", "LookupTableRemoveV2", "TableContains",
         "TableLookup", "TableFindPooled", "TableApplyGradients", "TableDraftAppend"});
    add(Kind::kEveryRow, {"LookupTableSizeV2", "LookupTableExportV2"});
    add(Kind::kPage, {"TableScan", "TableScanWithSlots"});
    add(Kind::kSwap, {"LookupTableImportV2", "InitializeTableV2", "TableDraft", "CommitDraft",
                      "DestroyResourceOp"});
    return all;
  }();
  const auto found = kinds->find(&def);
  return found == kinds->end() ? std::nullopt : std::optional(found->second);
}

bool IsSet(const OpCall& call, absl::string_view attr) {
  const size_t index = IndexOf(call.def->attrs, attr);
  return index < call.attrs.size() && std::get<bool>(*call.attrs[index]);
}

// None for arguments that the kernel refuses. It then gets them whole, so that no shard changes.
std::optional<KeySplit> SplitKeys(const OpCall& call, const TableSpec& spec) {
  const Tensor& keys = *TensorInput(call, "keys");
  const Tensor* values = TensorInput(call, "values");
  if (!(values != nullptr ? spec.BatchShape(keys, *values) : spec.BatchShape(keys)).ok())
    return std::nullopt;
  std::optional<KeySplit> split = KeySplit::Of(keys, spec.key_shape.size());
  for (const char* name : {"gradients", "slots"}) {
    const Tensor* entries = TensorInput(call, name);
    if (entries != nullptr && !IsPooled(call) && !split->HasEntryForEachKey(*entries))
      return std::nullopt;
  }
  const Tensor* gradients = TensorInput(call, "gradients");
  if (gradients != nullptr && HasNanOrInfinity(*gradients)) return std::nullopt;
  const Tensor* fill = TensorInput(call, "default_value");
  if (fill != nullptr && fill->rank() > 0 && fill->shape() != spec.value_shape &&
      fill->shape() != Concat(split->batch(), spec.value_shape)) {
    return std::nullopt;
  }
  return split;
}

void PlaceOnPiece(const OpCall& call, Kind kind, Placement& placement) {
  placement.kind = kind;
  if (kind == Kind::kEveryRow) placement.slots = AllSlots();
  if (kind == Kind::kKeys) {
    placement.keys = SplitKeys(call, Table::AsSharded(placement.piece->resource)->spec());
    placement.slots = placement.keys ? placement.keys->slots() : SlotSet();
  }
  if (kind == Kind::kPage) {
    const Tensor* cursor = TensorInput(call, "cursor");
    const bool goes_on =
        cursor != nullptr && cursor->dtype() == DType::kInt64 && cursor->size() == 2;
    placement.slots = OneSlot(goes_on ? Table::SlotOf({.row = cursor->values<int64_t>()[1]}) : 0);
  }
}

// For an op that has no handle among its inputs. False if it touches nothing shared.
bool PlaceByAttrs(const OpCall& call, Placement& placement) {
  const OpDef& def = *call.def;
  std::optional<Handle> named = SubjectOf(call);
  if (!named || call.is_private) return false;
  if (def.name == "ReadChanges") {
    placement = {Kind::kFeed, *std::move(named), AllSlots()};
    return true;
  }
  if (!def.writes) return false;  // It only spells a handle, or holds a tensor.
  // TensorFlow's rules for a resource without a name.
  if (named->name.empty() && IndexOf(def.attrs, "use_node_name_sharing") < def.attrs.size()) {
    if (!IsSet(call, "use_node_name_sharing")) return false;
    named->name = call.node_name;
  } else if (named->name.empty() &&
             (def.name.starts_with("Map") || def.name.starts_with("OrderedMap"))) {
    named->name = call.node_name;
  }
  placement = {Kind::kWhole, *named, OneSlot(SlotOfName(*named))};
  return true;
}

}  // namespace

const Tensor* TensorInput(const OpCall& call, absl::string_view name) {
  const size_t index = IndexOf(call.def->inputs, name);
  return index < call.inputs.size() ? std::get_if<Tensor>(&call.inputs[index]) : nullptr;
}

absl::Status Divided(const OpCall& call) {
  std::vector<std::string> names;
  for (const OpCall::Input& input : call.inputs) {
    if (const auto* handle = std::get_if<Handle>(&input)) names.push_back(handle->ToString());
  }
  return Error(absl::StatusCode::kFailedPrecondition,
               "one op cannot use %s, which are not all on one shard; names in one container that "
               "are equal up to their first \"/\", such as \"w\" and \"w/momentum\", always are",
               absl::StrJoin(names, " and "));
}

bool IsPooled(const OpCall& call) {
  const size_t index = IndexOf(call.def->attrs, "combiner");
  return index < call.attrs.size() &&
         (!std::get<std::string>(*call.attrs[index]).empty() || TensorInput(call, "offsets") ||
          TensorInput(call, "weights"));
}

Placement Placement::Of(const OpCall& call, const ResourceManager& manager) {
  Placement placement;
  for (const OpCall::Input& input : call.inputs) {
    const auto* handle = std::get_if<Handle>(&input);
    if (handle == nullptr) continue;
    if (handle->scope != 0 && !IsBeside(*handle)) {
      placement.is_bound_here = true;
    } else {
      if (std::exchange(placement.kind, Kind::kWhole) != Kind::kWhole) placement.subject = *handle;
      placement.slots.set(SlotOfName(*handle));
    }
  }
  if (placement.kind == Kind::kAnywhere &&
      (placement.is_bound_here || !PlaceByAttrs(call, placement)))
    return placement;
  Handle& subject = placement.subject;
  if (subject.container.empty()) subject.container = std::string(kDefaultContainer);

  const std::optional<Kind> kind = KindOnShardedTable(*call.def);
  const bool asks_for_shards = IsSet(call, "sharded");
  if (kind || asks_for_shards) placement.piece = FindPiece(manager, subject);
  if (kind && placement.piece != nullptr) {
    PlaceOnPiece(call, *kind, placement);
  } else if (asks_for_shards) {
    const Handle table = {subject.container, subject.name, std::string(Table::kKind)};
    if (placement.piece != nullptr || manager.catalog().Find(table) == nullptr)
      placement.kind = Kind::kSwap;
  }
  return placement;
}

}  // namespace tensoryard::cluster
