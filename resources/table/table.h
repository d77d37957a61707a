// The table resource: embedding tables and TensorFlow's lookup tables.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <optional>

#include "absl/status/statusor.h"
#include "resources/resource.h"
#include "resources/table/expiry_sweep.h"
#include "resources/table/rows/key_format.h"
#include "resources/table/rows/row_store.h"
#include "resources/table/table_piece.h"
#include "resources/table/table_spec.h"
#include "resources/table/training/sightings.h"
#include "resources/table/usage_saver.h"

namespace tensoryard {

class TieredRowStore;

// A hash table from keys to *rows*, which are tensors of one dtype and shape. Depending on its
// TableSettings, it evicts rows to stay within a cap, and expires unused rows. A *static* table is
// filled once, by an import. A *tiered* table keeps its cold rows on disk.
//
// This class checks arguments, plans effects and applies them. A RowStore holds the rows. The
// functions in training/ create, pool and train rows, and TablePiece adds what sharding needs.
//
// Keys come shaped K + key_shape for any batch shape K, and values K + value_shape. Errors name the
// table.
//
// Thread-safe. Reads take the shared lock, so they wait only while the table is being changed or
// compacted. A method that returns a Write checks its arguments and changes no row: rows change
// when the caller commits the Write, and not at all if the commit fails.
class Table final : public Resource {
 public:
  static constexpr absl::string_view kKind = "table";

  using Rows = TableRows;
  using Cursor = RowStore::Cursor;
  using Page = RowStore::Page;

  // What has happened to a table's rows since its object was made. Not stored.
  struct Counters {
    std::atomic<int64_t> hits = 0;    // Keys that a read has found.
    std::atomic<int64_t> misses = 0;  // Keys that a read has not found.
    std::atomic<int64_t> evicted = 0;
    std::atomic<int64_t> expired = 0;
  };
  using Counter = std::atomic<int64_t> Counters::*;
  // The sums over all tables that this process has had.
  static Counters& Totals();

  // A static table cannot be read until Import has filled it, unless it is a draft.
  static absl::StatusOr<std::shared_ptr<Table>> Create(Handle handle, const TableSpec& spec,
                                                       MemoryBudget& budget, bool is_draft = false);

  // In spec(), only the fixed settings are set. CurrentSpec has the alterable ones too.
  const TableSpec& spec() const { return spec_; }
  TableSpec CurrentSpec() const;
  int64_t size() const;
  // For a transaction: the size once the plan's pending effects have been applied.
  absl::StatusOr<int64_t> LatestSize(WritePlan& plan) const;
  // Roughly the bytes that finding or storing `keys` touches.
  int64_t Cost(const Tensor& keys) const;
  // The cost of a scan that touches `bytes`, which for a tiered table is always long work.
  int64_t CostOfScan(int64_t bytes) const;

  // An absent key gets `default_value`: a scalar, one row, or a row for each key.
  absl::StatusOr<Tensor> Find(const Tensor& keys, const Tensor& default_value,
                              const Allocator& allocator, bool counts_as_use = true) const;
  absl::StatusOr<Tensor> Contains(const Tensor& keys, const Allocator& allocator) const;

  // For each key, its row of TableUsage::rows. That is no use of it.
  absl::StatusOr<Tensor> UsageOf(const Tensor& keys, const Allocator& allocator) const;

  // Reads the rows of a prefix of `keys`, up to about `max_bytes`. Returns the rows that exist and
  // the length of the prefix. `keys` is shaped [n] + key_shape. Does not count as a use for
  // eviction or expiry.
  absl::StatusOr<std::pair<Rows, int64_t>> Peek(const Tensor& keys, int64_t max_bytes,
                                                const Allocator& allocator) const;

  // Returns the next rows, up to about `max_bytes`. A row that exists throughout a scan is returned
  // exactly once. ABORTED if an import has replaced the contents since the scan began, or if the
  // scan paused for Scans::kLongestPause and compaction moved rows.
  absl::StatusOr<Page> Scan(Cursor cursor, int64_t max_bytes, const Allocator& allocator,
                            bool with_optimizer_slots = false) const;

  // Starts to load the rows of `keys` in the background, if the table is tiered. Returns false if
  // it is too busy with earlier prefetches.
  absl::StatusOr<bool> TryPrefetch(const Tensor& keys, const Allocator& allocator) const;

  // If Insert gets a key twice, the last row wins. Insert and Remove are UNIMPLEMENTED on a static
  // table.
  absl::StatusOr<Write> Insert(const Tensor& keys, const Tensor& values);
  absl::StatusOr<Write> Remove(const Tensor& keys);

  // Replaces the contents. A static table refuses one key with two values, and once filled
  // accepts only the rows it has.
  absl::StatusOr<Write> Import(const Tensor& keys, const Tensor& values);
  // Fails if an import of this load would exceed the cap of `settings`.
  static absl::Status CheckImportFits(const TableSettings& settings, RowStore::Load load);
  // Adds one page of an import to a draft. `usage` is as UsageOf gives it.
  absl::StatusOr<Write> ImportPage(const Tensor& keys, const Tensor& values,
                                   const std::optional<Tensor>& optimizer_slots = std::nullopt,
                                   const std::optional<Tensor>& usage = std::nullopt);

  // Changes alterable settings. If that lowers a cap, the write evicts the first rows, and upkeep
  // evicts the rest. With `overdraws`, it is not refused for lack of memory.
  Write Alter(Attrs changes, bool overdraws = false);
  // Fails as the Write of Alter would now.
  absl::Status CheckAlter(const Attrs& changes) const;

  // Null unless the table is sharded.
  TablePiece* sharded() override { return spec_.is_sharded() ? &piece_ : nullptr; }
  std::shared_ptr<void> HoldExpiry() override;
  void StartFlush() override;
  bool is_flushing() const override { return usage_saver_.is_flushing(); }

  bool is_tiered() const override { return is_tiered_; }
  bool MayWaitForDisk(bool has_rows) const override;
  std::shared_ptr<void> TryPin(const Tensor& keys) const override;
  void StartLoad(const Tensor& keys, const LoadOptions& options,
                 const LoadCallback& done) const override;
  Saving StartSave() const override;
  int64_t UnsavedBytes() const override;
  absl::Status OpenDiskRows(const DiskRows& saved) override;

  bool MayRunAhead() const override;
  ResourceInfo Describe() const override;
  absl::Status CheckReplacement(const Resource& draft) const override;
  absl::Status CheckImport(const Resource& draft) const override;

  static absl::StatusOr<std::shared_ptr<Resource>> Decode(const Handle& handle, const Encoded& spec,
                                                          const Allocator& allocator);
  Encoded EncodeSpec() const override;
  Encoded EncodeEffect(const Effect& effect) const override;
  absl::Status PlanEncoded(const Encoded& effect, WritePlan& plan) override;
  // Whether a stored effect only says how rows were used, which differs between equal copies.
  static bool IsUsage(const Encoded& effect);
  int64_t DumpBytes() const override;
  bool needs_compaction() const override { return needs_compaction_; }
  bool Compact() override;
  std::optional<KeyChange> KeysOf(const Effect& effect) const override;
  absl::StatusOr<std::shared_ptr<Resource>> Preview(const Tensor* keys,
                                                    WritePlan& plan) const override;

  // The rest is for code that reads rows or plans writes of its own: training/, search/ and
  // TablePiece.

  using Resource::MakeWrite;
  SharedMutex& mutex() const ABSL_LOCK_RETURNED(mu_) { return mu_; }
  const RowStore& store() const ABSL_SHARED_LOCKS_REQUIRED(mu_) { return *store_; }
  std::shared_ptr<const RowStore> shared_store() const ABSL_SHARED_LOCKS_REQUIRED(mu_) {
    return store_;
  }
  const TableSettings& settings() const ABSL_SHARED_LOCKS_REQUIRED(mu_) { return settings_; }
  const KeyFormat& key_format() const { return key_format_; }
  MemoryBudget& budget() const { return budget_; }
  // Null unless admit_after > 1. Only planners may use it, since they run one at a time.
  Sightings* sightings() { return sightings_.get(); }

  // Checks dtypes, shapes and reserved keys, and returns the batch shape. `values` may be null.
  absl::StatusOr<Shape> CheckArguments(const Tensor& keys, const Tensor* values = nullptr) const;
  // Fails with `code` if this is a static table that no import has filled.
  absl::Status CheckFilled(absl::StatusCode code) const ABSL_SHARED_LOCKS_REQUIRED(mu_);
  // Returns the page that `scan` reads from the store, within the size that it is given. Takes the
  // lock, but does not hold it while it waits for the disk, unless the page has no limit.
  absl::StatusOr<Page> ReadPage(
      int64_t max_bytes, const Allocator& allocator,
      absl::FunctionRef<absl::StatusOr<Page>(const RowStore&, int64_t max_bytes)> scan) const;
  // Fetches rows for an op that reads them, and counts its hits and misses.
  absl::StatusOr<RowStore::Fetched> FetchToRead(const Tensor& keys, bool counts_as_use,
                                                const Allocator& allocator) const
      ABSL_SHARED_LOCKS_REQUIRED(mu_);
  // Fetches rows as the plan's pending effects will leave them. That is no use of them.
  absl::StatusOr<RowStore::Fetched> FetchLatest(const Tensor& keys, WritePlan& plan) const
      ABSL_SHARED_LOCKS_REQUIRED(mu_);
  // Plans an upsert of `rows` that keeps the table within its cap, by evicting rows other than
  // those of `used_keys`. If `used_keys` is null, fails instead of evicting.
  absl::Status PlanStore(Rows rows, const Tensor* used_keys, WritePlan& plan,
                         RowStore::Hints hints = {}) ABSL_SHARED_LOCKS_REQUIRED(mu_);
  // Plans new values for numeric rows that FetchLatest has found, which takes no further memory.
  absl::Status PlanOverwrite(Rows rows, RowStore::Hints hints, WritePlan& plan)
      ABSL_SHARED_LOCKS_REQUIRED(mu_);
  // Turns a reader of the current store into one of effects, which takes the lock for each
  // page. With `replaces`, its first page replaces all rows instead.
  PageReader EncodePages(RowStore::PageReader read, bool replaces) const
      ABSL_SHARED_LOCKS_REQUIRED(mu_);

 private:
  struct PendingRows;
  // What a table will hold: `store` with changes to some of `keys`, which come to `load`.
  struct Forecast {
    const RowStore* store = nullptr;
    Tensor keys = {};
    RowStore::Load load = {};
  };

  Table(Handle handle, const TableSpec& spec, MemoryBudget& budget, bool filled);
  static absl::StatusOr<std::shared_ptr<Table>> Make(Handle handle, const TableSpec& spec,
                                                     const Allocator& allocator, bool is_draft);

  void Apply(Effect& effect) override ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  PageReader ReadPages() const override ABSL_SHARED_LOCKS_REQUIRED(mu_);
  bool NeedsUpkeep() const override { return spec_.type == TableSpec::Type::kMutable; }
  Instant UpkeepDue() const override;
  absl::Status PlanUpkeep(WritePlan& plan) override;
  void EndUpkeep() override { clock_.Stop(); }

  // Makes `settings` the current ones.
  void Adopt(const TableSettings& settings) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  // Puts the store behind a TieredRowStore if the table is tiered, or `memory_bytes` makes it so.
  void Tier(int64_t memory_bytes) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  // Fails if `settings` need a disk tier that `budget` has none of.
  static absl::Status CheckHasTier(const TableSettings& settings, const MemoryBudget& budget);
  // Null unless the table is tiered.
  std::shared_ptr<TieredRowStore> TieredStore() const;
  // Returns `rows`, which have been checked, as the store holds them.
  absl::StatusOr<Rows> ToStored(Rows rows, const Allocator& allocator) const;
  // Find for 8-bit rows. Returns how many keys are absent.
  absl::StatusOr<int64_t> FindQuantized(const Tensor& keys, const std::byte* defaults,
                                        int64_t default_stride, bool counts_as_use,
                                        const Allocator& allocator, Tensor& values) const
      ABSL_SHARED_LOCKS_REQUIRED(mu_);
  absl::Status PlanSettings(const TableSettings& settings, const Allocator& allocator,
                            WritePlan& plan) ABSL_SHARED_LOCKS_REQUIRED(mu_);
  absl::StatusOr<TableSettings> AlteredSettings(const Attrs& changes) const
      ABSL_SHARED_LOCKS_REQUIRED(mu_);
  absl::Status PlanStoredUsage(const Encoded& effect, WritePlan& plan)
      ABSL_SHARED_LOCKS_REQUIRED(mu_);
  // Replay dates a write by the last time in the journal. So every write that dates rows calls this
  // first, which plans an effect with the present time unless the journal has nearly that.
  void PlanTick(WritePlan& plan);
  // A read calls NoteUse before it uses rows, and CountRead after.
  void NoteUse() const ABSL_SHARED_LOCKS_REQUIRED(mu_);
  void CountRead(const Tensor& keys, int64_t misses, bool counts_as_use) const;
  void Count(Counter counter, int64_t amount) const;

  bool is_static() const { return spec_.type == TableSpec::Type::kStatic; }
  absl::StatusOr<std::unique_ptr<RowStore>> BuildStore(const Rows& rows, WritePlan& plan) const;
  // Plans the eviction of the rows with the keys `evicted`, if there are any, and then an upsert of
  // `rows`. Does not check the cap.
  absl::Status PlanUpsert(Rows rows, Tensor evicted, WritePlan& plan, RowStore::Hints hints = {})
      ABSL_SHARED_LOCKS_REQUIRED(mu_);
  // Plans the replacement of all rows by `rows`, from which BuildStore has made `store`.
  void PlanReplace(const Rows& rows, std::unique_ptr<RowStore> store, WritePlan& plan);
  // Plans the removal of `keys`, whose number is added to `counter` unless that is null.
  absl::Status PlanErase(Tensor keys, Counter counter, WritePlan& plan)
      ABSL_SHARED_LOCKS_REQUIRED(mu_);

  // Checks stored `rows`, and returns them with all optimizer slots. They may lack the count of
  // steps.
  absl::StatusOr<Rows> CheckRows(Rows rows, const Allocator& allocator) const;
  absl::Status CheckMutable() const;
  // Fails if `store` has one of the keys of `rows` with other values. Returns how many keys it
  // lacks.
  absl::StatusOr<int64_t> CheckNoConflict(const RowStore& store, const Rows& rows) const;
  // Fails if this is a filled static table, and `store` has other rows.
  absl::Status CheckRefill(const RowStore& store) const ABSL_SHARED_LOCKS_REQUIRED(mu_);
  // The part of the cap of `settings` that this daemon's rows may fill.
  RowStore::Load ShareOfCap(const TableSettings& settings, const WritePlan& plan) const
      ABSL_SHARED_LOCKS_REQUIRED(mu_);
  // Like ShareOfCap, but if the table is far above that, the load after `most_rows` are evicted.
  RowStore::Load Allowance(const TableSettings& settings, int64_t most_rows,
                           const WritePlan& plan) const ABSL_SHARED_LOCKS_REQUIRED(mu_);
  // Plans the eviction of up to `most_rows` rows that exceed the cap of `settings`. Returns whether
  // there were any. Nothing may be pending.
  absl::StatusOr<bool> PlanTrim(const TableSettings& settings, int64_t most_rows, WritePlan& plan)
      ABSL_SHARED_LOCKS_REQUIRED(mu_);
  // Returns the keys to evict so that `rows` fit within the cap. `used_keys` is as in PlanStore. No
  // row that a pending effect has stored is evicted either.
  absl::StatusOr<Tensor> MakeRoom(const Rows& rows, const Tensor* used_keys, WritePlan& plan) const
      ABSL_SHARED_LOCKS_REQUIRED(mu_);
  absl::StatusOr<const PendingRows*> IndexPending(WritePlan& plan) const
      ABSL_SHARED_LOCKS_REQUIRED(mu_);
  // The state after the pending effects and an upsert of `rows`. Its keys include `used_keys`. Both
  // may be null.
  absl::StatusOr<Forecast> ForecastAfter(const Rows* rows, const Tensor* used_keys,
                                         WritePlan& plan) const ABSL_SHARED_LOCKS_REQUIRED(mu_);

  // How many rows of an excess over the cap one short write evicts.
  static constexpr int64_t kTrimmedRowsPerWrite = 1 << 14;

  const TableSpec spec_;
  const TableSpec stored_spec_;
  const KeyFormat key_format_;
  const bool began_filled_;
  MemoryBudget& budget_;
  TablePiece piece_{*this};
  ServiceClock clock_;
  TableSettings settings_ ABSL_GUARDED_BY(mu_);
  std::shared_ptr<RowStore> store_ ABSL_GUARDED_BY(mu_);
  // The latest `memory_bytes` that was set. Replay can meet settings from before the first.
  int64_t memory_bytes_ ABSL_GUARDED_BY(mu_) = 0;
  std::atomic<bool> is_tiered_ = false;
  std::atomic<bool> is_capped_ = false;
  bool filled_ ABSL_GUARDED_BY(mu_);
  std::atomic<bool> needs_compaction_ = false;
  mutable Counters counters_;
  const Table* previewed_ = nullptr;  // In a preview, the table whose reads it serves.
  mutable UsageSaver usage_saver_;
  ServiceTime journaled_time_{0};  // Apply sets it, and planners read it.
  // Only Apply replaces these three, and only planners change what they hold.
  std::optional<ExpirySweep> sweep_;  // Exists with a time_to_live.
  std::unique_ptr<Sightings> sightings_;
  bool is_trimming_ = false;  // A cap has been lowered, and the table may still exceed it.
};

}  // namespace tensoryard
