#include "kernels/ops/table_kernel.h"

#include <numeric>

#include "absl/strings/match.h"
#include "base/text.h"

namespace tensoryard {

absl::Status CheckTableSpec(const Handle& handle, const TableSpec& spec,
                            int64_t max_message_bytes) {
  TY_RETURN_IF_ERROR(Annotate(spec.Check(), handle.ToString()));
  // Refuse a table whose rows could never fit a message now, rather than on first use.
  const int64_t bytes = spec.row_bytes() + spec.optimizer_slot_bytes();
  if (bytes <= max_message_bytes / 2) return absl::OkStatus();
  return Invalid("%s: a row may take at most %s, half the message limit, but %s takes %s%s",
                 handle.ToString(), FormatBytes(max_message_bytes / 2),
                 SpecString(spec.value_dtype, spec.value_shape), FormatBytes(bytes),
                 spec.optimizer_slot_bytes() > 0 ? " with its slots" : "");
}

absl::Status CheckTableName(const Handle& handle) {
  if (handle.name.empty()) return Invalid("a table needs a name");
  if (!absl::StartsWith(handle.name, "_")) return absl::OkStatus();
  return Invalid("a table's name must not start with \"_\", got %s", Quote(handle.name));
}

Attrs GivenSettings(const OpCall& call) {
  Attrs given;
  for (size_t i = 0; i < call.attrs.size(); ++i) {
    if (call.def->attrs[i].optional && call.attrs[i])
      given[call.def->attrs[i].name] = *call.attrs[i];
  }
  return given;
}

absl::StatusOr<TableSpec> TableSpecOf(const OpCall& call, const Handle& handle,
                                      int64_t max_message_bytes) {
  TY_RETURN_IF_ERROR(CheckTableName(handle));
  TableSpec spec = {.key_dtype = call.attr<DType>("key_dtype"),
                    .value_dtype = call.attr<DType>("value_dtype"),
                    .edition = call.attr<bool>("sharded") ? NewId() : 0};
  TY_ASSIGN_OR_RETURN(spec.key_shape, KnownShapeOf(call, "key_shape"));
  TY_ASSIGN_OR_RETURN(spec.value_shape, KnownShapeOf(call, "value_shape"));
  TY_ASSIGN_OR_RETURN(
      spec.settings,
      Annotate(TableSettings::ForNewTable(GivenSettings(call), handle.name), handle.ToString()));
  TY_RETURN_IF_ERROR(CheckTableSpec(handle, spec, max_message_bytes));
  return spec;
}

int64_t CostOfKeys(const OpCall& call, const Resource& table) {
  const Tensor* offsets = call.FindTensor("offsets");
  const auto cost = std::bind_front(&Table::Cost, &static_cast<const Table&>(table));
  return std::max(cost(*call.FindTensor("keys")), offsets != nullptr ? cost(*offsets) : 0);
}

const ShardPart* PartOf(const OpContext& ctx, const Table& table) {
  return table.spec().is_sharded() ? ctx.part() : nullptr;
}

absl::StatusOr<LocalKeys> LocalKeys::Of(const OpContext& ctx, const Table& table,
                                        const std::optional<Pooling>& pooling) {
  LocalKeys local;
  local.keys_ = ctx.input("keys");
  local.pooling_ = pooling;
  const ShardPart* part = PartOf(ctx, table);
  if (part == nullptr || !(pooling || part->has_other_keys)) return local;
  TY_RETURN_IF_ERROR(table.Named(table.spec().BatchShape(local.keys_).status()));
  KeySplit split = *KeySplit::Of(local.keys_, table.spec().key_shape.size());
  if (Includes(part->hash_slots, split.hash_slots())) return local;
  local.allocator_ = ctx.scratch();
  local.places_ = split.PlacesIn(part->hash_slots);
  TY_ASSIGN_OR_RETURN(local.keys_, split.Take(local.keys_, local.places_, local.allocator_));
  if (!pooling) {
    local.split_ = std::move(split);
    return local;
  }

  // Rebuild the bags with only this shard's keys. Each key's weight becomes its factor in the whole
  // bag, which includes a mean's divisor, so that the shards' results can simply be summed.
  TY_ASSIGN_OR_RETURN(const Bags bags, table.Named(Bags::Of(split.batch(), pooling)));
  TY_ASSIGN_OR_RETURN(Tensor offsets,
                      Tensor::Zeros(DType::kInt64, {NumElements(bags.shape())}, local.allocator_));
  TY_ASSIGN_OR_RETURN(Tensor weights, Tensor::Allocate(DType::kFloat32, {std::ssize(local.places_)},
                                                       local.allocator_));
  const absl::Span<int64_t> starts = offsets.mutable_values<int64_t>();
  float* weight = weights.mutable_values<float>().data();
  const auto take_if_mine = [&](int64_t bag, int64_t key, float factor) {
    if (!part->hash_slots[split.HashSlotAt(key)]) return;
    ++starts[bag];
    *weight++ = factor;
  };
  TY_RETURN_IF_ERROR(bags.ForEachKey(take_if_mine));
  std::exclusive_scan(starts.begin(), starts.end(), starts.begin(), int64_t{0});
  local.pooling_ = {.offsets = offsets,
                    .weights = weights,
                    .keeps_float32 = pooling->keeps_float32,
                    .bag_shape = bags.shape()};
  return local;
}

absl::StatusOr<Tensor> LocalKeys::Take(const Tensor& entries) const {
  if (!split_) return entries;
  if (!split_->HasEntryForEachKey(entries)) {
    return Invalid("expected an entry for each key of shape %s, got %s",
                   ShapeString(split_->batch()), entries.spec());
  }
  return split_->Take(entries, places_, allocator_);
}

}  // namespace tensoryard
