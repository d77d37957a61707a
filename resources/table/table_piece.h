#pragma once

#include "resources/sharded_resource.h"
#include "resources/table/rows/row_store.h"

namespace tensoryard {

class Table;

// A Table in its role as one shard's piece of a sharded table: it counts, scans and copies the
// table's rows by hash slot. It has no state of its own, and lives as long as the table.
// Thread-safe.
class TablePiece final : public ShardedResource {
 public:
  explicit TablePiece(Table& table) : table_(table) {}

  // Like Table::Scan, but in an order that every copy of the table shares, so a cursor stays valid
  // across a failover or a move. The page ends at the first hash slot that is not in `hash_slots`;
  // with `skips`, such hash slots are skipped instead.
  absl::StatusOr<RowStore::Page> Scan(RowStore::Cursor cursor, const HashSlotSet& hash_slots,
                                      bool skips, int64_t max_bytes, const Allocator& allocator,
                                      bool with_optimizer_slots) const;
  // The hash slot at which a cursor of Scan stands.
  static int HashSlotAt(int64_t position) { return (position >> 32) & (kHashSlotCount - 1); }

  uint64_t edition() const override;
  absl::StatusOr<std::shared_ptr<Resource>> NewEdition(uint64_t edition) const override;
  int64_t SizeIn(const HashSlotSet& hash_slots) const override;
  Resource::Dump StartDumpOf(const HashSlotSet& hash_slots) const override;
  absl::StatusOr<Write> RemoveRowsOf(const Encoded& page) override;
  absl::StatusOr<Encoded> Restrict(Encoded effect, const HashSlotSet& hash_slots, bool merges,
                                   const Allocator& allocator) const override;

 private:
  Table& table_;
};

}  // namespace tensoryard
