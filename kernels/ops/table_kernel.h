// Helpers shared by the kernels of the table ops.
#pragma once

#include <optional>
#include <vector>

#include "kernels/op_context.h"
#include "resources/table/table.h"
#include "resources/table/training/bags.h"

namespace tensoryard {

// Refuses a name that is empty or starts with "_". Canonical checks the rest of the syntax.
absl::Status CheckTableName(const Handle& handle);
absl::Status CheckTableSpec(const Handle& handle, const TableSpec& spec, int64_t max_message_bytes);
// The table settings among the attributes that the caller has given.
Attrs GivenSettings(const OpCall& call);
// Builds and checks a spec from the attributes of OpenTable or TableDraft. A sharded table's spec
// gets a new edition, a random id that all its pieces share.
absl::StatusOr<TableSpec> TableSpecOf(const OpCall& call, const Handle& handle,
                                      int64_t max_message_bytes);

// The hash slots of `table` that the op covers on this shard, or null if it covers the whole table.
const ShardPart* PartOf(const OpContext& ctx, const Table& table);

// The subset of an op's `keys` that this daemon must process. Keys usually arrive split by shard
// already. But an op that pools rows brings every shard's keys, and a retry can bring keys that an
// earlier attempt has written. Those are left out.
class LocalKeys {
 public:
  static absl::StatusOr<LocalKeys> Of(const OpContext& ctx, const Table& table,
                                      const std::optional<Pooling>& pooling = std::nullopt);

  const Tensor& keys() const { return keys_; }
  // Pooling for keys(). It has the same bags as the op's, without the keys that were left out. Its
  // weights include a mean's divisor, so that the shards' results can be summed.
  const std::optional<Pooling>& pooling() const { return pooling_; }
  // Returns the entries of an input that belong to keys(). With pooling, the input has an entry for
  // each bag instead of each key, and is returned whole.
  absl::StatusOr<Tensor> Take(const Tensor& entries) const;

 private:
  Tensor keys_;
  std::optional<Pooling> pooling_;
  std::optional<KeySplit> split_;  // Set if entries have to be left out.
  std::vector<int64_t> places_;
  Allocator allocator_;
};

// For OpDef::RunsAhead: the cost of an op that touches the rows of its input `keys`.
int64_t CostOfKeys(const OpCall& call, const Resource& table);

}  // namespace tensoryard
