#include "server/cluster/routing/placement.h"

#include "absl/strings/str_join.h"
#include "kernels/op_access.h"
#include "resources/replication/shard_contents.h"

namespace tensoryard::cluster {
namespace {

using Kind = Placement::Kind;

// How the op is placed if its table is sharded. Nullopt for an op that sharding does not affect, or
// that opens a table.
std::optional<Kind> KindOnShardedTable(const OpDef& def) {
  using enum OnShards;
  switch (def.on_shards) {
    case kWhole:
    case kFeed:
    case kOpen:
      return std::nullopt;
    case kKeys:
      return Kind::kKeys;
    case kEveryRow:
    case kCount:
    case kTopK:
      return Kind::kEveryRow;
    case kPage:
      return Kind::kPage;
    default:
      return Kind::kSwap;
  }
}

bool IsSet(const OpCall& call, absl::string_view attr) {
  const bool* value = call.FindAttr<bool>(attr);
  return value != nullptr && *value;
}

// Returns nullopt for arguments that the kernel will refuse. The op is then not split, so that it
// fails without changing any shard.
std::optional<KeySplit> SplitKeys(const OpCall& call, const TableSpec& spec) {
  const std::vector<ArgDef>& inputs = call.def->inputs;
  const auto& keys = std::get<Tensor>(
      call.inputs[std::ranges::find(inputs, Split::kKeys, &ArgDef::split) - inputs.begin()]);
  if (!spec.BatchShape(keys).ok()) return std::nullopt;
  std::optional<KeySplit> split = KeySplit::Of(keys, spec.key_shape.size());
  if (IsPooled(call)) return split;
  for (size_t i = 0; i < inputs.size(); ++i) {
    const auto* input = std::get_if<Tensor>(&call.inputs[i]);
    if (input == nullptr) continue;
    if (!split->Fits(*input, inputs[i].split, spec.value_shape)) return std::nullopt;
    // Every shard would refuse a wrong dtype, but its message would give the shape of a part.
    if (inputs[i].split == Split::kRows && input->dtype() != spec.value_dtype) return std::nullopt;
  }
  return split;
}

void PlaceOnPiece(const OpCall& call, Kind kind, const TableSpec& spec, Placement& placement) {
  placement.kind = kind;
  if (kind == Kind::kSwap && placement.is_renamed)
    placement.hash_slots = OneHashSlot(HashSlotOfName(placement.subject));
  if (kind == Kind::kEveryRow) placement.hash_slots = AllHashSlots();
  if (kind == Kind::kKeys) {
    placement.keys = SplitKeys(call, spec);
    placement.hash_slots = placement.keys ? placement.keys->hash_slots() : HashSlotSet();
  }
  if (kind == Kind::kPage) {
    const Tensor* cursor = call.FindTensor("cursor");
    const bool goes_on =
        cursor != nullptr && cursor->dtype() == DType::kInt64 && cursor->size() == 2;
    placement.hash_slots =
        OneHashSlot(goes_on ? TablePiece::HashSlotAt(cursor->values<int64_t>()[1]) : 0);
  }
}

// Places an op that has no handle among its inputs. Returns false if it touches nothing shared.
bool PlaceByAttrs(const OpCall& call, Placement& placement) {
  const OpDef& def = *call.def;
  std::optional<Handle> named = SubjectOf(call);
  if (!named || call.is_private) return false;
  if (def.on_shards == OnShards::kFeed) {
    placement = {Kind::kFeed, *std::move(named), AllHashSlots()};
    return true;
  }
  if (!def.writes) return false;  // The op only builds a handle, or holds a tensor.
  // TensorFlow's rules for a resource without a name.
  if (named->name.empty() && IndexOf(def.attrs, "use_node_name_sharing") < def.attrs.size()) {
    if (!IsSet(call, "use_node_name_sharing")) return false;
    named->name = call.node_name;
  } else if (named->name.empty() && def.is_named_after_node) {
    named->name = call.node_name;
  }
  placement = {Kind::kWhole, *named, OneHashSlot(HashSlotOfName(*named))};
  return true;
}

}  // namespace

absl::Status SpansShardsError(const OpCall& call) {
  std::vector<std::string> names;
  for (const OpCall::Input& input : call.inputs) {
    if (const auto* handle = std::get_if<Handle>(&input)) names.push_back(handle->ToString());
  }
  return Error(absl::StatusCode::kFailedPrecondition,
               "one %s cannot use %s, which are not all on one shard; names in one container that "
               "are equal up to their first \"/\", such as \"w\" and \"w/momentum\", always are",
               call.transaction != nullptr ? "transaction" : "op", absl::StrJoin(names, " and "));
}

bool IsPooled(const OpCall& call) {
  return !call.def->pooled_by.empty() && !call.attr<std::string>(call.def->pooled_by).empty();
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
      placement.hash_slots.set(HashSlotOfName(*handle));
    }
  }
  if (placement.kind == Kind::kAnywhere &&
      (placement.is_bound_here || !PlaceByAttrs(call, placement)))
    return placement;
  Handle& subject = placement.subject;
  if (subject.container.empty()) subject.container = std::string(kDefaultContainer);

  const std::optional<Kind> kind = KindOnShardedTable(*call.def);
  const bool asks_for_shards = IsSet(call, "sharded");
  const bool may_be_renamed = subject.incarnation != 0 && subject.kind == Table::kKind;
  const EntryPtr piece =
      kind || asks_for_shards || may_be_renamed ? FindPiece(manager, subject) : nullptr;
  placement.is_renamed = piece != nullptr && subject.name != piece->handle.name;
  if (placement.is_renamed) subject.name = piece->handle.name;
  if (!kind && !asks_for_shards) return placement;
  if (piece != nullptr) {
    placement.row_shape = SpecOf(*piece).value_shape;
    placement.row_dtype = SpecOf(*piece).value_dtype;
  }
  if (kind && piece != nullptr) {
    PlaceOnPiece(call, *kind, SpecOf(*piece), placement);
  } else if (asks_for_shards) {
    const Handle table = {subject.container, subject.name, std::string(Table::kKind)};
    if (piece != nullptr || manager.catalog().Find(table) == nullptr) placement.kind = Kind::kSwap;
  } else if (call.def->on_shards == OnShards::kRename && subject.scope == 0 &&
             HashSlotOfName({subject.container, call.attr<std::string>("new_name")}) !=
                 HashSlotOfName(subject)) {
    // Without the table, the op stays whole, so that a retry is answered from the ledger.
    if (manager.FindEntry(subject, Table::kKind).ok()) placement.kind = Kind::kSwap;
  }
  return placement;
}

}  // namespace tensoryard::cluster
