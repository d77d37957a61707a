// Relay::Split: divides an op on a sharded table among the shards, and merges their outputs.
#include "server/cluster/routing/relay.h"

#include "resources/table/search/neighbours.h"

namespace tensoryard::cluster {
namespace {

// Reduces each input that has one entry per key to the entries at `places`.
absl::Status KeepKeys(const Placement& placement, absl::Span<const int64_t> places,
                      const Allocator& allocator, OpCall& call) {
  for (size_t i = 0; i < call.inputs.size(); ++i) {
    auto* tensor = std::get_if<Tensor>(&call.inputs[i]);
    if (tensor == nullptr ||
        !KeySplit::IsDivided(*tensor, call.def->inputs[i].split, *placement.row_shape))
      continue;
    TY_ASSIGN_OR_RETURN(*tensor, placement.keys->Take(*tensor, places, allocator));
  }
  return absl::OkStatus();
}

struct Gathered {
  Placement placement;
  std::vector<std::pair<HashSlotSet, Outputs>> parts;
};

// Merges the parts' outputs number `index` into the output of the whole op.
absl::StatusOr<Tensor> Merge(const OpCall& call, const Gathered& gathered, size_t index,
                             const Allocator& allocator) {
  std::vector<Tensor> tensors;
  for (const auto& [hash_slots, outputs] : gathered.parts)
    tensors.push_back(std::get<Tensor>(outputs[index]));
  if (call.def->on_shards == OnShards::kCount) {
    int64_t size = 0;
    for (const Tensor& tensor : tensors) size += tensor.values<int64_t>().at(0);
    return Tensor::Scalar(size);
  }
  if (!gathered.placement.keys) return Tensor::Concatenate(tensors, allocator);
  if (IsPooled(call))
    return SumParts(
        tensors, call.attr<bool>("keeps_float32") ? DType::kFloat32 : gathered.placement.row_dtype,
        allocator);
  std::vector<KeySplit::Part> parts;
  for (size_t i = 0; i < tensors.size(); ++i)
    parts.push_back({gathered.placement.keys->PlacesIn(gathered.parts[i].first), tensors[i]});
  return gathered.placement.keys->Join(parts, allocator);
}

absl::StatusOr<Outputs> MergeAll(const OpCall& call, const Gathered& gathered,
                                 const Allocator& allocator) {
  if (call.def->on_shards == OnShards::kTopK) {
    std::vector<TopRows> parts;
    for (const auto& [hash_slots, outputs] : gathered.parts)
      parts.push_back({std::get<Tensor>(outputs.at(0)), std::get<Tensor>(outputs.at(1))});
    TY_ASSIGN_OR_RETURN(const Metric metric, ParseMetric(call.attr<std::string>("metric")));
    TY_ASSIGN_OR_RETURN(const TopRows top,
                        MergeTopRows(parts, call.attr<int64_t>("k"), metric, allocator));
    return Outputs{top.keys, top.scores};
  }
  Outputs outputs;
  for (size_t i = 0; i < call.def->outputs.size(); ++i) {
    TY_ASSIGN_OR_RETURN(outputs.emplace_back(), Merge(call, gathered, i, allocator));
  }
  return outputs;
}

}  // namespace

void Relay::Split(const Router::ForwardedOp& forwarded, Placement placement, Done done) {
  const auto gathered = std::make_shared<Gathered>(Gathered{std::move(placement)});
  const Allocator allocator = ForRequests(context_.manager.budget());
  FanOut fan_out = {.hash_slots = gathered->placement.hash_slots};
  fan_out.take = [gathered](const ShardCaller::Part& part, Outputs outputs) {
    gathered->parts.emplace_back(part.hash_slots, std::move(outputs));
    return absl::OkStatus();
  };
  if (gathered->placement.keys && !IsPooled(*forwarded.call)) {
    fan_out.shape = [gathered, allocator](const ShardCaller::Part& part, OpCall& call) {
      return KeepKeys(gathered->placement, gathered->placement.keys->PlacesIn(part.hash_slots),
                      allocator, call);
    };
  }
  if (IsPooled(*forwarded.call) && gathered->placement.row_dtype != DType::kFloat32 &&
      !forwarded.call->def->outputs.empty()) {
    // Only the whole sum is rounded to 16 bits. A part could overflow where the sum does not.
    fan_out.shape = [](const ShardCaller::Part&, OpCall& call) {
      return call.SetAttr("keeps_float32", true);
    };
  }
  Send(forwarded, std::move(fan_out),
       [gathered, allocator, &call = *forwarded.call,
        done = std::move(done)](const absl::Status& status) {
         absl::StatusOr<Outputs> outputs = status.ok()
                                               ? Annotate(MergeAll(call, *gathered, allocator),
                                                          gathered->placement.subject.ToString())
                                               : status;
         *gathered = {};
         done(std::move(outputs));
       });
}

}  // namespace tensoryard::cluster
