// The RowStore that keeps only its hot rows in memory.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "resources/resource.h"
#include "resources/table/rows/memory_row_store.h"
#include "resources/table/rows/row_codec.h"
#include "storage/cold_rows.h"

namespace tensoryard {

// The rows are on disk, in a ColdRows, behind a write-back *cache*, which is a MemoryRowStore with
// RowMarks. A key's entry in the cache, if it has one, is the truth about that key, and may say
// that the key is absent.
//
// - A *load* brings keys into the cache and pins them. Reads and changes use only pinned rows.
// - A *spill* writes changed rows to the disk, in the background or for a checkpoint.
// - *Eviction* drops little-used rows from the cache once the disk has them.
// - A scan reads the disk, lays the unsaved rows over it, and leaves the cache as it is.
//
// Once a checkpoint names the folder, each spill first syncs the journal. So the folder never has
// a write that the journal could lose, and replaying the journal over it gives the table.
//
// The store has a lock of its own, which it never holds while it waits for the disk. The methods
// that are not RowStore's are thread-safe.
class TieredRowStore final : public RowStore, public std::enable_shared_from_this<TieredRowStore> {
 public:
  using LoadOptions = Resource::LoadOptions;

  // Makes `rows` the cache of a new store, with nothing on disk. No row leaves the cache before the
  // first call of a const method or Compact, so changes until then need no pins.
  TieredRowStore(storage::DiskTier& tier, std::shared_ptr<MemoryRowStore> rows,
                 MemoryBudget& budget, uint64_t folder = NewId());
  // Opens the folder that Save has left. The caller must then call TrackUsage.
  static absl::StatusOr<std::shared_ptr<TieredRowStore>> Open(storage::DiskTier& tier,
                                                              const TableSpec& spec,
                                                              MemoryBudget& budget,
                                                              const Resource::DiskRows& saved);

  // Sets the size of the cache. It keeps below that while the budget is nearly full.
  void SetMemoryBytes(int64_t bytes);
  int64_t disk_bytes() const { return disk_bytes_; }
  // How many keys loads have had to ask the disk for.
  int64_t disk_reads() const { return disk_reads_; }
  // Roughly what Save would write.
  int64_t dirty_bytes() const { return BytesOfCached(dirty_rows_); }

  // Pins `keys` if all are in the cache, and returns null otherwise.
  std::shared_ptr<void> TryPin(const Tensor& keys) const;
  // Loads `keys` on the tier's threads, and calls `done` there with their pin.
  void StartLoad(Tensor keys, LoadOptions options, Resource::LoadCallback done) const;
  // Starts a load that nobody waits for, unless too many are under way. Returns whether it has.
  bool TryPrefetch(const Tensor& keys, const Allocator& allocator) const;

  // Spills every row that had changed before the call. Blocks. An error from `on_spill`, which gets
  // the size of each spill, ends it.
  absl::StatusOr<Resource::DiskRows> Save(const std::function<absl::Status(int64_t)>& on_spill);

  bool is_tiered() const override { return true; }
  int64_t id() const override { return id_; }
  Load load() const override;
  int64_t SizeOf(int hash_slot) const override { return counts_.by_hash_slot[hash_slot]; }
  int64_t bytes() const override { return cache_bytes_ + cold_bytes_; }
  int64_t dump_bytes() const override;
  absl::Status Pin(const Tensor& keys, bool adds, const Allocator& allocator,
                   Hints& hints) const override;
  absl::StatusOr<int64_t> Find(const Tensor& keys, const std::byte* defaults,
                               int64_t default_stride, bool counts_as_use,
                               Tensor& values) const override;
  absl::Status Contains(const Tensor& keys, Tensor& found) const override;
  absl::StatusOr<Fetched> Fetch(const Tensor& keys, bool counts_as_use,
                                const Allocator& allocator) const override;
  // Pin has made room for all but the strings.
  int64_t GrowthBound(const TableRows& rows) const override;
  int64_t Growth(const TableRows& rows, int64_t) const override { return GrowthBound(rows); }
  int64_t BytesOf(const std::byte* key, const std::byte* values) const override {
    return cache_->BytesOf(key, values);
  }
  absl::StatusOr<Load> LoadAfter(const TableRows& rows, const Allocator& allocator) const override;
  void TrackUsage(const TableSettings& settings, const ServiceClock& clock) override;
  int64_t GrowthToTrack(const TableSettings& settings) const override;
  absl::StatusOr<Tensor> UsageOf(const Tensor& keys, const Allocator& allocator) const override;
  void SetUsage(const TableUsage& usage) override;
  void Upsert(const TableRows& rows, const Hints& hints) override;
  void Erase(const Tensor& keys) override;
  bool needs_compaction() const override;
  bool Compact() override;

  // These are in tiered_scans.cc.
  absl::StatusOr<Page> Scan(Cursor cursor, int64_t max_bytes, bool with_optimizer_slots,
                            const Allocator& allocator) const override;
  absl::StatusOr<Page> ScanHashSlots(int64_t position, const HashSlotSet& hash_slots, bool skips,
                                     int64_t max_bytes, bool with_optimizer_slots,
                                     const Allocator& allocator) const override;
  PageReader ReadAll() const override { return ReadHashSlots(AllHashSlots()); }
  PageReader ReadHashSlots(const HashSlotSet& hash_slots) const override;
  Sweep StartSweep(int64_t rows_per_part) const override;
  absl::StatusOr<Victims> ChooseVictims(Load excess, Eviction policy, const Tensor& kept,
                                        const Allocator& allocator) const override;
  absl::StatusOr<Expired> FindExpired(std::optional<Cursor>& cursor, ServiceTime cutoff,
                                      const Allocator& allocator) const override;
  absl::StatusOr<TableUsage> ReadUsage(std::optional<Cursor>& cursor, ServiceTime since,
                                       const Allocator& allocator) const override;

 private:
  class Loading;
  struct Spill;
  struct Stretch;

  // Holds a pin on each of `rows` that is not kNoRow.
  struct Pinned {
    explicit Pinned(std::shared_ptr<TieredRowStore> store) : store(std::move(store)) {}
    Pinned(const Pinned&) = delete;
    ~Pinned();

    const std::shared_ptr<TieredRowStore> store;
    std::vector<RowNumber> rows;
    Reservation memory;
    Tensor keys;  // Only set by TryPin.
  };
  // An op pins its rows, and then reads them on the same thread. This lets the read take over that
  // pin, instead of finding each key again.
  static thread_local std::weak_ptr<Pinned> latest_pin_;

  struct Counts {
    int64_t rows = 0;
    int64_t text_bytes = 0;
    std::vector<int64_t> by_hash_slot;  // Empty unless the table is sharded.
  };

  // The latest period (see StoredUsage) in which uses, or writes, have been tracked.
  struct Period {
    void Set(bool is_tracked, ServiceTime now) {
      if (is_tracked && !is_open) *this = {number + 1, now};
      is_open = is_tracked;
    }

    uint32_t number = 0;
    ServiceTime start{0};
    bool is_open = false;
  };
  struct Periods {
    // Makes a row count as used or written at the start of each period that `usage` predates.
    StoredUsage Renewed(StoredUsage usage) const;

    Period uses;
    Period writes;
  };

  // How many rows of the cache one hold of the lock deals with.
  static constexpr int64_t kRowsPerLock = 2048;
  static constexpr RowNumber kNoRow = KeyIndex::kNoRow;

  // Reads change the cache, though not what the store holds.
  std::shared_ptr<TieredRowStore> self() const {
    return std::const_pointer_cast<TieredRowStore>(shared_from_this());
  }
  const TableSpec& spec() const { return cache_->spec_; }
  Allocator Overdrawing() const { return {.budget = &budget_, .overdraw = true}; }
  int64_t PositionOf(const std::byte* key) const;
  // Adds `sign` rows with `key` to `counts`.
  void Count(const std::byte* key, int64_t sign, Counts& counts) const;
  int64_t TextBytesOf(RowNumber row) const;
  void MarkDirty(RowNumber row) const;
  // Notes a read of a pinned row that has values.
  void Use(RowNumber row, ServiceTime now) const;
  ServiceTime TimeOfUse() const { return cache_->usage_ ? cache_->clock_->now() : ServiceTime(); }
  // Adds the cached `row` to `rows`, or its removal if it is absent. Needs the lock.
  void Encode(RowNumber row, EncodedRows& rows) const;

  // These are in tiered_loads.cc.

  // Pins those of `keys` that have an entry in the cache. Returns whether the cache answers for
  // all.
  bool PinCached(const Tensor& keys, Pinned& pinned) const;
  // Pins all `keys`, and blocks while any is loaded.
  absl::StatusOr<std::shared_ptr<Pinned>> PinAll(const Tensor& keys, LoadOptions options) const;
  // Gives `key` an entry in the cache if it has none. Needs the exclusive lock.
  RowNumber Admit(const std::byte* key, uint64_t mark);
  // The size to which the cache should keep now.
  int64_t cache_limit() const;
  int64_t BytesOfCached(int64_t rows) const {
    return rows * (cached_bytes_ / std::max<int64_t>(cached_rows_, 1));
  }
  // Evicts rows until `bytes` more fit, or it has passed `most_rows`. Returns whether passing more
  // could help. Needs the exclusive lock.
  bool Evict(int64_t bytes, int64_t most_rows);
  // Updates the figures of the cache's size. Needs the exclusive lock.
  void Measure();

  // These are in tiered_spills.cc.

  bool NeedsSpill() const;
  // Whether loads should wait for spills, because too little of the cache can be evicted.
  bool IsClogged() const;
  bool NeedsTrimming() const { return cached_bytes_ > cache_limit() || HasLargeHoles(); }
  // In a steady state, loads fill the holes that eviction leaves.
  bool HasLargeHoles() const;
  int64_t spill_bytes() const;
  void EvictAndCloseHoles();
  // Has a background task spill and evict until the cache is within its limit. That task calls
  // `on_spill`, unless it is null, with the outcome of its next attempt.
  void StartTrimming(Callback<absl::Status> on_spill = nullptr);
  void Trim();
  // Spills dirty rows from the row number `next` on, up to about `max_bytes`, and advances `next`.
  // First repeats a spill that has failed. Returns the bytes written.
  absl::StatusOr<int64_t> SpillFrom(int64_t& next, int64_t max_bytes, bool is_for_checkpoint);
  std::shared_ptr<Spill> TakeDirtyRows(int64_t& next, int64_t max_bytes)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(spill_mu_);
  absl::Status Write(const Spill& spill, bool is_for_checkpoint)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(spill_mu_);
  void MeasureDisk() ABSL_EXCLUSIVE_LOCKS_REQUIRED(spill_mu_);

  // Reads a page of rows as ScanHashSlots does, and advances `position`.
  absl::StatusOr<Stretch> ReadStretch(int64_t& position, const HashSlotSet& hash_slots, bool skips,
                                      int64_t max_bytes, bool with_optimizer_slots,
                                      const Allocator& allocator) const;
  // The same for FindExpired and ReadUsage, whose `cursor` it advances.
  absl::StatusOr<Stretch> ReadStretch(std::optional<Cursor>& cursor,
                                      const Allocator& allocator) const;
  // Returns the unsaved rows from `begin` on, sorted. Lowers `end` if they are too many.
  EncodedRows UnsavedRows(int64_t begin, int64_t& end, int64_t max_bytes) const;

  storage::DiskTier& tier_;
  MemoryBudget& budget_;
  const std::shared_ptr<MemoryRowStore> cache_;
  RowMarks& marks_;
  SharedMutex& mu_;  // Guards the cache. A pinned row can be read without it.
  const RowCodec codec_;
  const int64_t id_;
  storage::ColdRows cold_;

  // Only RowStore's changes write these two, under the lock.
  Counts counts_;
  Periods periods_;
  int64_t stored_floor_ = 0;  // From Open, for the first TrackUsage.
  int64_t eviction_hand_ = 0;

  std::atomic<int64_t> memory_bytes_ = INT64_MAX;
  std::atomic<int64_t> cached_rows_ = 0;
  std::atomic<int64_t> cached_bytes_ = 0;  // What the cached rows take, which the limit is for.
  std::atomic<int64_t> cache_bytes_ = 0;   // The same with the cache's holes.
  std::atomic<int64_t> hole_bytes_ = 0;
  mutable std::atomic<int64_t> dirty_rows_ = 0;
  std::atomic<int64_t> spilling_rows_ = 0;
  // After the limit has been lowered, so many unsaved bytes do not clog the cache. Spills reduce it
  // by half of what they write, so loads go on meanwhile.
  std::atomic<int64_t> excused_bytes_ = 0;
  std::atomic<int64_t> cold_bytes_ = 0;
  std::atomic<int64_t> disk_bytes_ = 0;
  std::atomic<int64_t> disk_reads_ = 0;
  mutable std::atomic<int64_t> prefetching_bytes_ = 0;

  Mutex spill_mu_;  // Held throughout a spill.
  Counts disk_counts_ ABSL_GUARDED_BY(spill_mu_);
  uint64_t spill_count_ ABSL_GUARDED_BY(spill_mu_) = 0;
  std::string stored_summary_ ABSL_GUARDED_BY(spill_mu_);
  std::shared_ptr<Spill> failed_spill_ ABSL_GUARDED_BY(spill_mu_);
  Reservation cold_memory_ ABSL_GUARDED_BY(spill_mu_);
  std::atomic<bool> is_in_checkpoint_ = false;
  std::atomic<bool> is_saving_ = false;  // No row may move meanwhile.

  Mutex trim_mu_;
  bool is_trimming_ ABSL_GUARDED_BY(trim_mu_) = false;
  bool trims_again_ ABSL_GUARDED_BY(trim_mu_) = false;
  std::vector<Callback<absl::Status>> awaiting_spill_ ABSL_GUARDED_BY(trim_mu_);
  absl::Status spill_error_ ABSL_GUARDED_BY(trim_mu_);
  Instant retry_due_ ABSL_GUARDED_BY(trim_mu_);
  int64_t spill_hand_ = 0;  // Only Trim uses it.
};

}  // namespace tensoryard
