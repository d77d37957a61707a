// Splits one op on a sharded table among the shards, and joins their outputs.
#pragma once

#include <map>
#include <optional>
#include <vector>

#include "client/cpp/op.h"
#include "tensoryard/v1/ops.pb.h"
#include "wire/hash_slots.h"

namespace tensoryard::client {

// How one op is split, as the daemon declares it.
struct SplitRule {
  std::map<std::string, Split> inputs;  // The tensor inputs, by name.
  std::string pooled_by;
  bool can_keep_float32 = false;  // The op has the attribute `keeps_float32`.
};
// By the op's name or alias. It has only the ops that can be split.
using SplitRules = std::map<std::string, SplitRule>;

SplitRules SplitRulesOf(const v1::ListOpsResponse& ops);

// An op on the keys of a sharded table, with the hash slot of each key worked out.
class KeyedOp {
 public:
  struct Layout {
    Shape key;
    Shape value;
    DType value_dtype = DType::kFloat32;
  };

  // Returns the table or draft that `op` starts with, or null if it has none or discards its
  // outputs.
  static const Handle* TableOf(const Op& op);
  // Returns nullopt if the op's inputs are invalid, so that a daemon gets the whole op and reports
  // the error. `op` must outlive the result.
  static std::optional<KeyedOp> Of(const Op& op, const SplitRule& rule, const Layout& layout);

  const HashSlotSet& hash_slots() const { return split_.hash_slots(); }
  // Returns the op for the shard that owns `hash_slots`, with only that shard's keys. A pooled op
  // is returned whole, and asks for its part of the sum in float32.
  absl::StatusOr<Op> PartFor(const HashSlotSet& hash_slots) const;
  // Combines the shards' outputs, where outputs[i] came from the shard that owns hash_slots[i].
  absl::StatusOr<Tensor> Join(absl::Span<const HashSlotSet> hash_slots,
                              absl::Span<const Tensor> outputs) const;

 private:
  KeyedOp(const Op& op, KeySplit split) : op_(&op), split_(std::move(split)) {}

  const Op* op_;
  KeySplit split_;
  bool is_pooled_ = false;
  std::optional<DType>
      rounds_to_;                // Set if the sum of the pooled parts is to be rounded to 16 bits.
  std::vector<size_t> columns_;  // The inputs that have an entry for each key.
};

}  // namespace tensoryard::client
