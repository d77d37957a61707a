// The table resource: embedding tables and TensorFlow's lookup tables.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>

#include "absl/status/statusor.h"
#include "resources/resource.h"
#include "resources/sharded_resource.h"
#include "resources/table/bags.h"
#include "resources/table/eviction.h"
#include "resources/table/key_format.h"
#include "resources/table/row_store.h"
#include "resources/table/scans.h"
#include "resources/table/sightings.h"
#include "resources/table/table_spec.h"

namespace tensoryard {

// A hash table from keys to *rows*, which are tensors of one dtype and shape. Depending on its
// TableSettings, it also creates missing rows, trains rows with an optimizer, evicts rows to stay
// within a cap, and expires unused rows. A *static* table is filled once, by an import. A *sharded*
// table is spread over a cluster by hash slot, and this object is one shard's piece of it.
//
// Keys come shaped K + key_shape for any batch shape K, and values K + value_shape. Errors name the
// table.
//
// Thread-safe. Reads take the shared lock, so they wait only while the table is being changed or
// compacted. A method that returns a Write checks its arguments and changes no row: rows change
// when the caller commits the Write, and not at all if the commit fails.
class Table final : public Resource, public ShardedResource {
 public:
  static constexpr absl::string_view kKind = "table";

  struct Rows {
    Tensor keys;
    Tensor values;
    // The optimizer slots, float32 of shape K + [n]. A row that is stored without them gets the
    // optimizer's initial state.
    std::optional<Tensor> slots;
  };

  // Where a scan stands. The default is the start.
  struct Cursor {
    int64_t contents = 0;  // Identifies the contents being scanned. An import changes it.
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
  // Reads the rows of a prefix of `keys`, up to about `max_bytes`. Returns the rows that exist and
  // the length of the prefix. `keys` is shaped [n] + key_shape. Does not count as a use for
  // eviction or expiry.
  absl::StatusOr<std::pair<Rows, int64_t>> Peek(const Tensor& keys, int64_t max_bytes,
                                                const Allocator& allocator) const;

  // Returns the next rows, up to about `max_bytes`. A row that exists throughout a scan is returned
  // exactly once. ABORTED if an import has replaced the contents since the scan began, or if the
  // scan paused for Scans::kLongestPause and compaction moved rows.
  absl::StatusOr<Page> Scan(Cursor cursor, int64_t max_bytes, const Allocator& allocator,
                            bool with_slots = false) const;

  // If Insert gets a key twice, the last row wins. Insert and Remove are UNIMPLEMENTED on a static
  // table.
  absl::StatusOr<Write> Insert(const Tensor& keys, const Tensor& values);
  absl::StatusOr<Write> Remove(const Tensor& keys);

  // Replaces the contents. A static table refuses one key with two values, and once filled
  // accepts only the rows it has.
  absl::StatusOr<Write> Import(const Tensor& keys, const Tensor& values);
  // Adds one page of an import to a draft.
  absl::StatusOr<Write> ImportPage(const Tensor& keys, const Tensor& values,
                                   const std::optional<Tensor>& slots = std::nullopt);

  // Sets `values` to the keys' rows, or with `pooling` to one row for each bag. If every key has a
  // row, that happens at once and no Write is returned. Otherwise the returned Write creates the
  // missing rows and sets `values`, which must outlive the Write. If `stores` is false, the new
  // rows are used for `values` but not stored. FAILED_PRECONDITION without an initializer.
  absl::StatusOr<std::optional<Write>> Lookup(const Tensor& keys,
                                              const std::optional<Pooling>& pooling, bool stores,
                                              const Allocator& allocator, Tensor& values);
  // Takes one optimizer step for each distinct key, with the sum of that key's gradients.
  // `gradients` is shaped like Lookup's result, and is summed before this call returns.
  // FAILED_PRECONDITION without an optimizer.
  absl::StatusOr<Write> ApplyGradients(const Tensor& keys, const Tensor& gradients,
                                       const std::optional<Pooling>& pooling,
                                       std::optional<double> learning_rate,
                                       const Allocator& allocator);

  // These are only for sharded tables, and are defined in table_sharding.cc.
  //
  // Like Scan, but goes by hash slot, in an order that every copy of the table shares, so a cursor
  // stays valid across a failover or a move. The page ends at the first hash slot that is not in
  // `slots`; with `skips`, such hash slots are skipped instead. `with_slots` asks for the optimizer
  // slots.
  absl::StatusOr<Page> ScanHashSlots(Cursor cursor, const HashSlotSet& slots, bool skips,
                                     int64_t max_bytes, const Allocator& allocator,
                                     bool with_slots) const;
  // The hash slot at which a cursor of ScanHashSlots stands.
  static int HashSlotOf(Cursor cursor) { return (cursor.row >> 32) & (kHashSlotCount - 1); }

  ShardedResource* sharded() override { return spec_.is_sharded() ? this : nullptr; }
  uint64_t edition() const override { return spec_.edition; }
  absl::StatusOr<std::shared_ptr<Resource>> NewEdition(uint64_t edition) const override;
  int64_t SizeIn(const HashSlotSet& slots) const override;
  Snapshot StartSnapshotOf(const HashSlotSet& slots) const override;
  absl::StatusOr<Write> RemoveRowsOf(const Encoded& page) override {
    return Remove(page.tensors.front());
  }
  absl::StatusOr<Encoded> Restrict(Encoded effect, const HashSlotSet& slots, bool merges,
                                   const Allocator& allocator) const override;
  std::shared_ptr<void> HoldExpiry() override;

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
  // Calls RowStore::Compact, but moves no row while a scan is under way. Returns whether another
  // call could close more holes.
  bool CloseHoles(int64_t most_rows) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  bool is_static() const { return spec_.type == TableSpec::Type::kStatic; }
  std::unique_ptr<RowStore> NewStore() const;
  absl::StatusOr<std::unique_ptr<RowStore>> BuildStore(const Rows& rows, WritePlan& plan) const;
  // Plans an upsert of `rows` that keeps the table within its cap, by evicting rows other than
  // those of `used_keys`. If `used_keys` is null, fails instead of evicting.
  absl::Status PlanStore(Rows rows, const Tensor* used_keys, WritePlan& plan)
      ABSL_SHARED_LOCKS_REQUIRED(mu_);
  // Plans `eviction`, unless it is null, and then an upsert of `rows`. Does not check the cap.
  absl::Status PlanUpsert(Rows rows, std::unique_ptr<TableEffect> eviction, WritePlan& plan)
      ABSL_SHARED_LOCKS_REQUIRED(mu_);

  // Checks dtypes, shapes and reserved keys, and returns the batch shape. `values` may be null.
  absl::StatusOr<Shape> CheckArguments(const Tensor& keys, const Tensor* values) const;
  absl::Status CheckRows(const Rows& rows) const;
  absl::Status CheckMutable() const;
  absl::Status CheckFilled(absl::StatusCode code) const ABSL_SHARED_LOCKS_REQUIRED(mu_);
  absl::Status CheckNoConflict(const RowStore& store, const Rows& rows) const;
  absl::Status CheckRefill(const RowStore& store) const ABSL_SHARED_LOCKS_REQUIRED(mu_);

  // These are in table_bounds.cc.

  // How far `load` is above the cap, or zeros.
  RowStore::Load Excess(RowStore::Load load) const;
  absl::Status CheckWithinCap(RowStore::Load load, absl::string_view what) const;
  // Returns the eviction that makes room for `rows`, or null if they fit already.
  absl::StatusOr<std::unique_ptr<TableEffect>> MakeRoom(const Rows& rows, const Tensor* used_keys,
                                                        const Allocator& allocator) const
      ABSL_SHARED_LOCKS_REQUIRED(mu_);
  // Returns an effect that erases `rows` and adds their number to `counter`.
  absl::StatusOr<std::unique_ptr<TableEffect>> Removal(absl::Span<const RowNumber> rows,
                                                       int64_t Table::*counter,
                                                       const Allocator& allocator) const
      ABSL_SHARED_LOCKS_REQUIRED(mu_);
  bool NeedsUpkeep() const override { return sweep_.has_value(); }
  Instant UpkeepDue() const override { return sweep_ ? sweep_->due() : kNever; }
  absl::Status PlanUpkeep(WritePlan& plan) override;
  void EndUpkeep() override { sweep_->Restart(); }

  // These are in table_lookup.cc and, from SumGradients on, in table_training.cc.

  absl::StatusOr<Bags> CheckBags(const Tensor& keys, const std::optional<Pooling>& pooling) const;
  absl::StatusOr<Located> Locate(const Tensor& keys, const Allocator& allocator) const
      ABSL_SHARED_LOCKS_REQUIRED(mu_);
  // Like Locate, but sees the rows as the plan's pending effects will leave them.
  absl::StatusOr<Located> LocateLatest(const Tensor& keys, WritePlan& plan) const
      ABSL_SHARED_LOCKS_REQUIRED(mu_);
  // Copies the located rows out, pooling them if `bags` is pooled. An absent row is zeros.
  absl::StatusOr<Tensor> Combine(const Located& located, const Bags& bags,
                                 const Allocator& allocator) const;
  absl::StatusOr<Tensor> NewRows(absl::Span<const std::byte* const> keys,
                                 const Allocator& allocator) const;
  absl::Status PlanLookup(const Tensor& keys, const Bags& bags, bool stores,
                          const Allocator& for_reply, Tensor& values, WritePlan& plan);
  absl::StatusOr<Sums> SumGradients(const Tensor& keys, const Tensor& gradients, const Bags& bags,
                                    const Allocator& allocator) const;
  absl::Status PlanSteps(const Sums& sums, float rate, WritePlan& plan);
  // Computes the new values and optimizer slots into `stepped`. Its keys must already be set, one
  // for each row of `located` that is not absent.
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
  // How many rows have been evicted and have expired since this object was made. Not stored.
  int64_t evicted_ ABSL_GUARDED_BY(mu_) = 0;
  int64_t expired_ ABSL_GUARDED_BY(mu_) = 0;
  // Planners use these two, and run one at a time. `sweep_` exists only with a time_to_live, and
  // `sightings_` only with admit_after > 1.
  std::optional<ExpirySweep> sweep_;
  std::unique_ptr<Sightings> sightings_;
};

}  // namespace tensoryard
