#include "client/cpp/internal/split.h"

#include "tensor/status.h"

namespace tensoryard::client {
namespace {

constexpr char kKeepsFloat32[] = "keeps_float32";

}  // namespace

SplitRules SplitRulesOf(const v1::ListOpsResponse& ops) {
  SplitRules rules;
  for (const v1::OpDef& op : ops.ops()) {
    SplitRule rule = {.pooled_by = op.pooled_by()};
    rule.can_keep_float32 = std::ranges::count(op.attrs(), kKeepsFloat32, &v1::AttrDef::name) > 0;
    bool has_keys = false;
    bool is_understood = true;  // A later daemon may have further rules.
    for (const v1::ArgDef& input : op.inputs()) {
      rule.inputs[input.name()] = static_cast<Split>(input.split());
      has_keys |= input.split() == v1::ArgDef::KEYS;
      is_understood &= v1::ArgDef::Split_IsValid(input.split());
    }
    if (!has_keys || !is_understood) continue;
    rules[op.name()] = rule;
    for (const std::string& alias : op.aliases()) rules[alias] = rule;
  }
  return rules;
}

const Handle* KeyedOp::TableOf(const Op& op) {
  if (op.inputs.empty() || op.discard_outputs) return nullptr;
  return std::get_if<Handle>(&op.inputs.front().second);
}

std::optional<KeyedOp> KeyedOp::Of(const Op& op, const SplitRule& rule, const Layout& layout) {
  std::optional<KeySplit> split;
  for (size_t i = 1; i < op.inputs.size(); ++i) {
    const auto* tensor = std::get_if<Tensor>(&op.inputs[i].second);
    const auto declared = rule.inputs.find(op.inputs[i].first);
    if (tensor == nullptr || declared == rule.inputs.end()) return std::nullopt;
    if (declared->second != Split::kKeys) continue;
    split = KeySplit::Of(*tensor, layout.key.size());
    if (!split || tensor->shape() != Concat(split->batch(), layout.key)) return std::nullopt;
  }
  if (!split) return std::nullopt;
  KeyedOp keyed(op, *std::move(split));
  const auto combiner = op.attrs.find(rule.pooled_by);
  keyed.is_pooled_ = combiner != op.attrs.end() && combiner->second != AttrValue(std::string());
  if (keyed.is_pooled_ && layout.value_dtype != DType::kFloat32 && rule.can_keep_float32) {
    // An op that says for itself how to round is left to the daemon.
    if (op.attrs.contains(kKeepsFloat32)) return std::nullopt;
    keyed.rounds_to_ = layout.value_dtype;
  }
  for (size_t i = 1; i < op.inputs.size() && !keyed.is_pooled_; ++i) {
    const auto& tensor = std::get<Tensor>(op.inputs[i].second);
    const Split how = rule.inputs.at(op.inputs[i].first);
    if (!keyed.split_.Fits(tensor, how, layout.value)) return std::nullopt;
    if (KeySplit::IsDivided(tensor, how, layout.value)) keyed.columns_.push_back(i);
  }
  return keyed;
}

absl::StatusOr<Op> KeyedOp::PartFor(const HashSlotSet& hash_slots) const {
  Op part = *op_;
  if (rounds_to_) part.attrs[kKeepsFloat32] = true;
  if (is_pooled_) return part;
  const std::vector<int64_t> places = split_.PlacesIn(hash_slots);
  for (const size_t column : columns_) {
    auto& tensor = std::get<Tensor>(part.inputs[column].second);
    TY_ASSIGN_OR_RETURN(tensor, split_.Take(tensor, places));
  }
  return part;
}

absl::StatusOr<Tensor> KeyedOp::Join(absl::Span<const HashSlotSet> hash_slots,
                                     absl::Span<const Tensor> outputs) const {
  if (is_pooled_) return SumParts(outputs, rounds_to_.value_or(DType::kFloat32));
  std::vector<KeySplit::Part> parts;
  for (size_t i = 0; i < hash_slots.size(); ++i)
    parts.push_back({split_.PlacesIn(hash_slots[i]), outputs[i]});
  return split_.Join(parts);
}

}  // namespace tensoryard::client
