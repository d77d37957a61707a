// What the ops on tables have in common.
#pragma once

#include <optional>
#include <vector>

#include "kernels/op_context.h"
#include "resources/table/table.h"

namespace tensoryard {

absl::Status CheckTableName(const Handle& handle);
absl::Status CheckTableSpec(const Handle& handle, const TableSpec& spec, int64_t max_message_bytes);
// From the attributes of OpenTable or TableDraft, and checked. A sharded one has a new edition.
absl::StatusOr<TableSpec> TableSpecOf(const OpCall& call, const Handle& handle,
                                      int64_t max_message_bytes);

// Null if the op is about all of `table`.
const ShardPart* PartOf(const OpContext& ctx, const Table& table);

// Those of an op's `keys` that this daemon is to deal with, which outside a cluster are all.
class Share {
 public:
  static absl::StatusOr<Share> Of(const OpContext& ctx, const Table& table,
                                  const std::optional<Pooling>& pooling = std::nullopt);

  const Tensor& keys() const { return keys_; }
  // It has the same bags, which may have lost keys.
  const std::optional<Pooling>& pooling() const { return pooling_; }
  // Of an input that has an entry for each key or, with pooling, for each bag.
  absl::StatusOr<Tensor> Take(const Tensor& entries) const;

 private:
  Tensor keys_;
  std::optional<Pooling> pooling_;
  std::optional<KeySplit> split_;  // Set if entries have to be left out.
  std::vector<int64_t> places_;
  Allocator allocator_;
};

}  // namespace tensoryard
