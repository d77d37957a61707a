#pragma once

#include <optional>
#include <vector>

#include "client/cpp/op.h"
#include "wire/hash_slots.h"

namespace tensoryard::client {

// An op on the keys of a sharded table, for dividing among the shards. Private to the library.
class KeyedOp {
 public:
  struct Shapes {
    Shape key;
    Shape value;
  };

  // The table or draft that it names, if it is an op that can be divided.
  static const Handle* TableOf(const Op& op);
  // None if its inputs are wrong, which a daemon is better at saying. `op` must outlive it.
  static std::optional<KeyedOp> Of(const Op& op, const Shapes& shapes);

  const HashSlotSet& slots() const { return split_.slots(); }
  absl::StatusOr<Op> PartFor(const HashSlotSet& slots) const;
  // From each shard's output.
  absl::StatusOr<Tensor> Join(absl::Span<const HashSlotSet> slots,
                              absl::Span<const Tensor> outputs) const;

 private:
  KeyedOp(const Op& op, KeySplit split) : op_(&op), split_(std::move(split)) {}

  const Op* op_;
  KeySplit split_;
  bool is_pooled_ = false;
  std::vector<size_t> columns_;  // The inputs that have an entry for each key.
};

}  // namespace tensoryard::client
