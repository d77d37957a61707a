// The RowStore that keeps all rows in memory.
#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "absl/functional/function_ref.h"
#include "resources/table/rows/column.h"
#include "resources/table/rows/key_format.h"
#include "resources/table/rows/key_index.h"
#include "resources/table/rows/row_marks.h"
#include "resources/table/rows/row_numbers.h"
#include "resources/table/rows/row_store.h"
#include "resources/table/rows/row_usage.h"
#include "resources/table/rows/scans.h"
#include "resources/table/table_spec.h"
#include "resources/table/training/row_optimizers.h"

namespace tensoryard {

// Each row has a *row number*, which indexes parallel Columns: keys, values and, if needed,
// optimizer slots and usage. A KeyIndex finds a key's row number. Erasing a row leaves a *hole*,
// which a later insert fills, or compaction does by moving the last row there. Scans go by row
// number, so no row moves while one is under way. No method blocks.
//
// In a sharded table the index has one sub-map for each hash slot, and all stores of one edition
// give a key the same KeyHash::tag.
//
// A TieredRowStore uses one as its cache, and gives its rows RowMarks.
class MemoryRowStore final : public RowStore {
 public:
  // `budget`, which may be null, must outlive the store.
  MemoryRowStore(const TableSpec& spec, MemoryBudget* budget);

  int64_t id() const override { return id_; }
  Load load() const override {
    return {numbers_.size(), content_bytes() + numbers_.size() * KeyIndex::kBytesPerKey};
  }
  int64_t SizeOf(int hash_slot) const override { return index_.SizeOf(hash_slot); }
  int64_t bytes() const override;
  int64_t dump_bytes() const override;

  absl::StatusOr<int64_t> Find(const Tensor& keys, const std::byte* defaults,
                               int64_t default_stride, bool counts_as_use,
                               Tensor& values) const override;
  absl::Status Contains(const Tensor& keys, Tensor& found) const override;
  absl::StatusOr<Fetched> Fetch(const Tensor& keys, bool counts_as_use,
                                const Allocator& allocator) const override;
  int64_t GrowthBound(const TableRows& rows) const override;
  int64_t Growth(const TableRows& rows, int64_t leaving) const override;
  int64_t BytesOf(const std::byte* key, const std::byte* values) const override;
  absl::StatusOr<Load> LoadAfter(const TableRows& rows, const Allocator& allocator) const override;
  void Upsert(const TableRows& rows, const Hints& hints) override;
  void Erase(const Tensor& keys) override;
  bool needs_compaction() const override { return has_many_holes_ || needs_packing(); }
  bool Compact() override;

  // These are in memory_scans.cc.
  absl::StatusOr<Page> Scan(Cursor cursor, int64_t max_bytes, bool with_optimizer_slots,
                            const Allocator& allocator) const override;
  absl::StatusOr<Page> ScanHashSlots(int64_t position, const HashSlotSet& hash_slots, bool skips,
                                     int64_t max_bytes, bool with_optimizer_slots,
                                     const Allocator& allocator) const override;
  PageReader ReadAll() const override;
  PageReader ReadHashSlots(const HashSlotSet& hash_slots) const override;
  Sweep StartSweep(int64_t rows_per_part) const override;

  // These are in memory_usage.cc.
  void TrackUsage(const TableSettings& settings, const ServiceClock& clock) override;
  int64_t GrowthToTrack(const TableSettings& settings) const override;
  absl::StatusOr<Victims> ChooseVictims(Load excess, Eviction policy, const Tensor& kept,
                                        const Allocator& allocator) const override;
  absl::StatusOr<Expired> FindExpired(std::optional<Cursor>& cursor, ServiceTime cutoff,
                                      const Allocator& allocator) const override;
  absl::StatusOr<TableUsage> ReadUsage(std::optional<Cursor>& cursor, ServiceTime since,
                                       const Allocator& allocator) const override;
  absl::StatusOr<Tensor> UsageOf(const Tensor& keys, const Allocator& allocator) const override;
  void SetUsage(const TableUsage& usage) override;

 private:
  friend class TieredRowStore;

  static constexpr RowNumber kNoRow = KeyIndex::kNoRow;
  static_assert(kNoRow == Hints::kNone && KeyIndex::kSubMapCount == kHashSlotCount);

  int64_t optimizer_slot_bytes() const { return slot_layout_.width * sizeof(float); }
  int64_t fixed_row_bytes() const {
    return keys_.row_bytes() + values_.row_bytes() + optimizer_slot_bytes() + tracked_row_bytes();
  }
  int64_t tracked_row_bytes() const {
    return (usage_ ? usage_->column().row_bytes() : 0) +
           (write_times_ ? write_times_->row_bytes() : 0);
  }
  // What the keys and rows come to, without the index and the holes.
  int64_t content_bytes() const {
    return numbers_.size() * fixed_row_bytes() + keys_.text_bytes() + values_.text_bytes();
  }
  // Both need `write_times_`.
  ServiceTime WrittenAt(RowNumber row) const {
    return *reinterpret_cast<const ServiceTime*>(write_times_->At(row));
  }
  void SetWrittenAt(RowNumber row, ServiceTime time) {
    write_times_->Store(row, reinterpret_cast<const std::byte*>(&time));
  }
  int64_t BytesOf(RowNumber row) const { return BytesOf(keys_.At(row), values_.At(row)); }
  // What a row takes in a page.
  int64_t PageBytesOf(RowNumber row, bool with_optimizer_slots) const;

  template <typename Self, typename Visitor>
  static void ForEachColumn(Self& store, Visitor visit) {
    visit(store.keys_);
    visit(store.values_);
    if (store.optimizer_slots_) visit(*store.optimizer_slots_);
    if (store.usage_) visit(store.usage_->column());
    if (store.write_times_) visit(*store.write_times_);
    if (store.marks_) visit(store.marks_->column());
  }

  // A scan may have begun before this store became a cache. It then has to take the cache's lock,
  // and to pass over the keys that are only cached as absent.
  std::optional<ReaderLock> LockIfCache() const {
    return marks_ ? std::optional<ReaderLock>(std::in_place, marks_->mutex()) : std::nullopt;
  }
  bool HasValues(int64_t row) const {
    return numbers_.IsLive(row) && !(marks_ && marks_->Has(row, RowMarks::kNoValues));
  }

  KeyHash Hash(const std::byte* key) const;
  RowNumber Locate(const std::byte* key, KeyHash hash) const;
  // Each key's row number, or kNoRow.
  std::vector<RowNumber> Locate(const Tensor& keys) const;
  RowNumber FindOrAddRow(const std::byte* key);
  void RemoveRow(RowNumber row);
  // Calls `visit(i, key, row)` for each key in order. `row`, or kNoRow, may have been found before
  // the visits to the last few keys, so a visitor that erases must check that it is live.
  template <bool kPrefetchValues, typename Visitor>
  void ForEachKey(const Tensor& keys, Visitor visit, int64_t begin = 0,
                  int64_t end = INT64_MAX) const;

  // Lists the live rows from the row number `position` on that fill a page, and advances `position`
  // past them.
  std::vector<RowNumber> ListPage(int64_t& position, int64_t max_bytes,
                                  bool with_optimizer_slots) const;
  // Lists the live rows of a short stretch for which `is_wanted` holds. `cursor` is as in
  // FindExpired.
  std::vector<RowNumber> ListStretch(std::optional<Cursor>& cursor,
                                     absl::FunctionRef<bool(RowNumber)> is_wanted) const;
  absl::StatusOr<TableRows> CopyRows(absl::Span<const RowNumber> rows, bool with_optimizer_slots,
                                     const Allocator& allocator) const;
  absl::StatusOr<DumpPage> CopyForDump(absl::Span<const RowNumber> rows,
                                       const Allocator& allocator) const;
  // `keys` are the keys of `rows`.
  absl::StatusOr<TableUsage> CopyUsage(absl::Span<const RowNumber> rows, Tensor keys,
                                       const Allocator& allocator) const;
  absl::StatusOr<Tensor> CopyKeys(absl::Span<const RowNumber> rows,
                                  const Allocator& allocator) const;

  // Whether holes make up more than `share` of the row numbers, and closing them would free a few
  // pages or the store is empty.
  bool HasHoles(double share) const;
  // Moves up to `most_rows` rows from the end into holes, unless a scan is under way, and gives the
  // memory beyond the last row back. Returns whether another call could close more holes.
  bool CloseHoles(int64_t most_rows);
  // Whether the index or the strings lie scattered among memory that has been freed (see
  // SmallHeap).
  bool needs_packing() const {
    return index_.needs_packing() || keys_.needs_packing() || values_.needs_packing();
  }
  // Packs a little of the index or the strings. Row numbers do not change.
  void Pack();

  const TableSpec spec_;
  const KeyFormat key_format_;
  const OptimizerSlotLayout slot_layout_;
  uint64_t seed_;
  int64_t id_;
  KeyIndex index_;
  Column keys_;
  Column values_;
  const std::unique_ptr<Column> optimizer_slots_;  // Null if rows have none.
  std::unique_ptr<RowUsage> usage_;                // Null unless the store tracks use.
  std::unique_ptr<Column> write_times_;            // Null unless rows expire by their last write.
  std::unique_ptr<RowMarks> marks_;                // Null unless the store is a cache.
  const ServiceClock* clock_ = nullptr;            // Set if `usage_` is.
  RowNumbers numbers_;
  bool has_many_holes_ = false;
  mutable Scans scans_;
  Reservation memory_;
};

}  // namespace tensoryard
