#include "client/cpp/internal/split.h"

#include <algorithm>
#include <array>

#include "tensor/finite.h"
#include "tensor/status.h"

namespace tensoryard::client {

const Handle* KeyedOp::TableOf(const Op& op) {
  static constexpr std::array kNames = {
      "LookupTableFindV2", "LookupTableInsertV2", "LookupTableRemoveV2", "TableContains",
      "TableLookup",       "TableFindPooled",     "TableApplyGradients", "TableDraftAppend"};
  if (op.inputs.empty() || op.discard_outputs || std::ranges::find(kNames, op.name) == kNames.end())
    return nullptr;
  return std::get_if<Handle>(&op.inputs.front().second);
}

std::optional<KeyedOp> KeyedOp::Of(const Op& op, const Shapes& shapes) {
  const Tensor* keys = op.inputs.size() > 1 && op.inputs[1].first == "keys"
                           ? std::get_if<Tensor>(&op.inputs[1].second)
                           : nullptr;
  std::optional<KeySplit> split =
      keys != nullptr ? KeySplit::Of(*keys, shapes.key.size()) : std::nullopt;
  if (!split || keys->shape() != Concat(split->batch(), shapes.key)) return std::nullopt;
  KeyedOp keyed(op, *std::move(split));
  const auto combiner = op.attrs.find("combiner");
  keyed.is_pooled_ = combiner != op.attrs.end() && combiner->second != AttrValue(std::string());
  const Shape rows = Concat(keyed.split_.batch(), shapes.value);
  for (size_t i = 1; i < op.inputs.size(); ++i) {
    const std::string& name = op.inputs[i].first;
    const auto* tensor = std::get_if<Tensor>(&op.inputs[i].second);
    if (tensor == nullptr) return std::nullopt;
    const bool is_for_all =
        name == "default_value" && (tensor->rank() == 0 || tensor->shape() == shapes.value);
    if (keyed.is_pooled_ || is_for_all || name == "learning_rate") continue;
    if (name == "keys" || name == "slots" ? !keyed.split_.HasEntryForEachKey(*tensor)
                                          : tensor->shape() != rows)
      return std::nullopt;
    if (name == "gradients" && HasNanOrInfinity(*tensor)) return std::nullopt;
    keyed.columns_.push_back(i);
  }
  return keyed;
}

absl::StatusOr<Op> KeyedOp::PartFor(const HashSlotSet& slots) const {
  Op part = *op_;
  if (is_pooled_) return part;
  const std::vector<int64_t> places = split_.PlacesIn(slots);
  for (const size_t column : columns_) {
    auto& tensor = std::get<Tensor>(part.inputs[column].second);
    TY_ASSIGN_OR_RETURN(tensor, split_.Take(tensor, places));
  }
  return part;
}

absl::StatusOr<Tensor> KeyedOp::Join(absl::Span<const HashSlotSet> slots,
                                     absl::Span<const Tensor> outputs) const {
  if (is_pooled_) return SumParts(outputs);
  std::vector<KeySplit::Part> parts;
  for (size_t i = 0; i < slots.size(); ++i)
    parts.push_back({split_.PlacesIn(slots[i]), outputs[i]});
  return split_.Join(parts);
}

}  // namespace tensoryard::client
