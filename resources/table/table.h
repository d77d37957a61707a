#pragma once

#include <cstdint>
#include <memory>
#include <optional>

#include "absl/status/statusor.h"
#include "resources/resource.h"
#include "resources/table/bags.h"
#include "resources/table/eviction.h"
#include "resources/table/key_format.h"
#include "resources/table/row_store.h"
#include "resources/table/scans.h"
#include "resources/table/sightings.h"
#include "resources/table/table_spec.h"

namespace tensoryard {

// A hash table from keys to tensors of one dtype and shape. Thread-safe.
//
// Keys come shaped K + key_shape for any batch shape K, and values K + value_shape. Errors name
// the table.
class Table final : public Resource {
 public:
  static constexpr absl::string_view kKind = "table";

  struct Rows {
    Tensor keys;
    Tensor values;
    // The optimizer's state, float32 of shape K + [n]. A row that is stored without starts afresh.
    std::optional<Tensor> slots;
  };

  // Where a scan stands. The default is the start.
  struct Cursor {
    int64_t contents = 0;  // Tells the rows apart from those before and after an import.
    int64_t row = 0;
  };
  struct Page {
    Rows rows;
    Cursor next;
    bool last = false;
  };

  // A static table cannot be read until Import has filled it, unless it is a draft.
  static absl::StatusOr<std::shared_ptr<Table>> Create(Handle handle, TableSpec spec,
                                                       MemoryBudget& budget, bool is_draft = false);

  const TableSpec& spec() const { return spec_; }
  int64_t size() const;
  // Roughly the bytes that finding or storing `keys` touches.
  int64_t Cost(const Tensor& keys) const;

  // An absent key gets `default_value`: a scalar, one row, or a row for each key.
  absl::StatusOr<Tensor> Find(const Tensor& keys, const Tensor& default_value,
                              const Allocator& allocator) const;
  absl::StatusOr<Tensor> Contains(const Tensor& keys, const Allocator& allocator) const;

  // One row for each bag. An absent key counts as zeros.
  absl::StatusOr<Tensor> FindPooled(const Tensor& keys, const Pooling& pooling,
                                    const Allocator& allocator) const;
  // The rows that exist, for as many of the keys as come to about `max_bytes`, and how many keys
  // that was. `keys` is shaped [n] + key_shape. It counts as no use.
  absl::StatusOr<std::pair<Rows, int64_t>> Peek(const Tensor& keys, int64_t max_bytes,
                                                const Allocator& allocator) const;

  // The next rows, up to about `max_bytes`. A scan returns once each row that is there throughout,
  // and is ABORTED if an import overtakes it. It may also be if it pauses for Scans::kLongestPause.
  absl::StatusOr<Page> Scan(Cursor cursor, int64_t max_bytes, const Allocator& allocator,
                            bool with_slots = false) const;

  // The last of equal keys wins. Both are UNIMPLEMENTED on a static table.
  absl::StatusOr<Write> Insert(const Tensor& keys, const Tensor& values);
  absl::StatusOr<Write> Remove(const Tensor& keys);

  // Replaces the contents. A static table refuses one key with two values, and once filled
  // accepts only the rows it has.
  absl::StatusOr<Write> Import(const Tensor& keys, const Tensor& values);
  // Adds one page of an import to a draft.
  absl::StatusOr<Write> ImportPage(const Tensor& keys, const Tensor& values,
                                   const std::optional<Tensor>& slots = std::nullopt);

  // Sets `values` to the keys' rows, or to one for each bag. If rows have to be created first, it
  // gives a write that does both, which `values` must outlive. Unless it `stores`, that changes
  // nothing.
  absl::StatusOr<std::optional<Write>> Lookup(const Tensor& keys,
                                              const std::optional<Pooling>& pooling, bool stores,
                                              const Allocator& allocator, Tensor& values);
  // One step on each distinct key, by the sum of its gradients. They are of what Lookup gives, and
  // are summed before this returns.
  absl::StatusOr<Write> ApplyGradients(const Tensor& keys, const Tensor& gradients,
                                       const std::optional<Pooling>& pooling,
                                       std::optional<double> learning_rate,
                                       const Allocator& allocator);

  // Null unless `resource` is a sharded table. In a cluster it is then one shard's piece of that.
  static std::shared_ptr<Table> AsSharded(const std::shared_ptr<Resource>& resource);
  // These four are for such a table alone, and are in table_slots.cc.
  int64_t SizeIn(const HashSlotSet& slots) const;
  // As Scan, slot by slot and in an order that every copy of the table has. So a cursor outlasts a
  // failover and a move. A page ends at the first slot that is not among `slots`, unless it `skips`
  // those.
  absl::StatusOr<Page> ScanHashSlots(Cursor cursor, const HashSlotSet& slots, bool skips,
                                     int64_t max_bytes, const Allocator& allocator,
                                     bool with_slots) const;
  static int SlotOf(Cursor cursor) { return (cursor.row >> 32) & (kHashSlotCount - 1); }
  // As StartSnapshot, with upserts of the rows in `slots` alone.
  Snapshot StartSnapshotOf(const HashSlotSet& slots) const;
  // No row expires while the result lives, and each counts as used when that ends.
  std::shared_ptr<void> HoldExpiry();
  // What a stored effect does to `slots`. With `merges`, one that replaces all rows only adds its
  // own.
  absl::StatusOr<Encoded> Restrict(Encoded effect, const HashSlotSet& slots, bool merges,
                                   const Allocator& allocator) const;

  ResourceInfo Describe() const override;
  absl::Status CheckReplacement(const Resource& draft) const override;

  static absl::StatusOr<std::shared_ptr<Resource>> Decode(const Handle& handle, const Encoded& spec,
                                                          const Allocator& allocator);
  Encoded EncodeSpec() const override;
  Encoded EncodeEffect(const Effect& effect) const override;
  absl::Status PlanEncoded(const Encoded& effect, WritePlan& plan) override;
  int64_t SnapshotBytes() const override;
  bool needs_compaction() const override { return needs_compaction_; }
  bool Compact() override;
  std::optional<KeyChange> KeysOf(const Effect& effect) const override;

 private:
  struct TableEffect;
  struct Located;
  struct Pending;
  struct Sums;

  Table(Handle handle, TableSpec spec, MemoryBudget& budget, bool filled);

  void Apply(Effect& effect) override ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  PageReader ReadPages() const override ABSL_SHARED_LOCKS_REQUIRED(mu_);
  absl::StatusOr<Page> ReadPage(int64_t row, int64_t max_bytes, bool with_slots,
                                const Allocator& allocator) const ABSL_SHARED_LOCKS_REQUIRED(mu_);

  absl::StatusOr<Rows> CopyRows(absl::Span<const RowNumber> numbers, bool with_slots,
                                const Allocator& allocator) const ABSL_SHARED_LOCKS_REQUIRED(mu_);
  // As RowStore::Compact, but it moves no row under a scan.
  bool CloseHoles(int64_t most_rows) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  bool is_static() const { return spec_.type == TableSpec::Type::kStatic; }
  std::unique_ptr<RowStore> NewStore() const;
  absl::StatusOr<std::unique_ptr<RowStore>> BuildStore(const Rows& rows, WritePlan& plan) const;
  // Keeps within the cap by evicting rows other than those of `used_keys` or, if that is null, by
  // refusing.
  absl::Status PlanStore(Rows rows, const Tensor* used_keys, WritePlan& plan)
      ABSL_SHARED_LOCKS_REQUIRED(mu_);
  // Heeds no cap. `eviction`, which comes first, may be null.
  absl::Status PlanUpsert(Rows rows, std::unique_ptr<TableEffect> eviction, WritePlan& plan)
      ABSL_SHARED_LOCKS_REQUIRED(mu_);

  // The batch shape. `values` may be null.
  absl::StatusOr<Shape> CheckArguments(const Tensor& keys, const Tensor* values) const;
  absl::Status CheckRows(const Rows& rows) const;
  absl::Status CheckMutable() const;
  absl::Status CheckFilled(absl::StatusCode code) const ABSL_SHARED_LOCKS_REQUIRED(mu_);
  absl::Status CheckNoConflict(const RowStore& store, const Rows& rows) const;
  absl::Status CheckRefill(const RowStore& store) const ABSL_SHARED_LOCKS_REQUIRED(mu_);

  // These are in table_bounds.cc.

  RowStore::Load Excess(RowStore::Load load) const;
  absl::Status CheckWithinCap(RowStore::Load load, absl::string_view what) const;
  // Null if no row has to go.
  absl::StatusOr<std::unique_ptr<TableEffect>> MakeRoom(const Rows& rows, const Tensor* used_keys,
                                                        const Allocator& allocator) const
      ABSL_SHARED_LOCKS_REQUIRED(mu_);
  absl::StatusOr<std::unique_ptr<TableEffect>> Removal(absl::Span<const RowNumber> rows,
                                                       int64_t Table::*counter,
                                                       const Allocator& allocator) const
      ABSL_SHARED_LOCKS_REQUIRED(mu_);
  bool NeedsUpkeep() const override { return sweep_.has_value(); }
  Instant UpkeepDue() const override { return sweep_ ? sweep_->due() : kNever; }
  absl::Status PlanUpkeep(WritePlan& plan) override;
  void EndUpkeep() override { sweep_->Restart(); }

  // These are in table_training.cc.

  absl::StatusOr<Bags> CheckBags(const Tensor& keys, const std::optional<Pooling>& pooling) const;
  absl::StatusOr<Located> Locate(const Tensor& keys, const Allocator& allocator) const
      ABSL_SHARED_LOCKS_REQUIRED(mu_);
  // As the plan's pending effects leave them.
  absl::StatusOr<Located> LocateLatest(const Tensor& keys, WritePlan& plan) const
      ABSL_SHARED_LOCKS_REQUIRED(mu_);
  absl::StatusOr<Tensor> Combine(const Located& located, const Bags& bags,
                                 const Allocator& allocator) const;
  absl::StatusOr<Tensor> NewRows(absl::Span<const std::byte* const> keys,
                                 const Allocator& allocator) const;
  absl::Status PlanLookup(const Tensor& keys, const Bags& bags, bool stores,
                          const Allocator& for_reply, Tensor& values, WritePlan& plan);
  absl::StatusOr<Sums> SumGradients(const Tensor& keys, const Tensor& gradients, const Bags& bags,
                                    const Allocator& allocator) const;
  absl::Status PlanSteps(const Sums& sums, float rate, WritePlan& plan);
  // Fills in `stepped`, which has the keys of the rows that are not absent.
  absl::Status Step(const Located& located, const Sums& sums, float rate,
                    const Allocator& allocator, Rows& stepped) const;

  const TableSpec spec_;
  const KeyFormat key_format_;
  const OptimizerSlotLayout slots_;
  const bool began_filled_;
  MemoryBudget& budget_;
  std::unique_ptr<RowStore> store_ ABSL_GUARDED_BY(mu_);
  bool filled_ ABSL_GUARDED_BY(mu_);
  mutable Scans scans_;
  std::atomic<bool> needs_compaction_ = false;
  // Rows, since this object was made.
  int64_t evicted_ ABSL_GUARDED_BY(mu_) = 0;
  int64_t expired_ ABSL_GUARDED_BY(mu_) = 0;
  // For planners, in the tables that need them.
  std::optional<ExpirySweep> sweep_;
  std::unique_ptr<Sightings> sightings_;
};

}  // namespace tensoryard
