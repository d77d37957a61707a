// How a TieredRowStore reads and changes the rows that are pinned in its cache.
#include "resources/table/rows/tiered_row_store.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "tensor/status.h"

namespace tensoryard {

TieredRowStore::TieredRowStore(storage::DiskTier& tier, std::shared_ptr<MemoryRowStore> rows,
                               MemoryBudget& budget, uint64_t folder)
    : tier_(tier),
      budget_(budget),
      cache_(std::move(rows)),
      marks_(*(cache_->marks_ = std::make_unique<RowMarks>(spec().key_dtype == DType::kString ||
                                                           spec().value_dtype == DType::kString))),
      mu_(marks_.mutex()),
      codec_(spec()),
      id_(cache_->id()),
      cold_(tier, folder),
      counts_{cache_->size(), cache_->keys_.text_bytes() + cache_->values_.text_bytes()},
      dirty_rows_(cache_->size()),
      cold_memory_(&budget) {
  cache_->index_.Scatter();
  for (int64_t row = 0; row < cache_->numbers_.end(); ++row) {
    marks_.column().Grow();
    marks_[row] = cache_->numbers_.IsLive(row) ? RowMarks::kDirty : 0;
    marks_.SetDiskTextBytes(row, 0);
  }
  for (int hash_slot = 0; spec().is_sharded() && hash_slot < kHashSlotCount; ++hash_slot)
    counts_.by_hash_slot.push_back(cache_->SizeOf(hash_slot));
  // The cache has each row's usage, so the start of these periods stands in for none.
  periods_.uses.Set(cache_->usage_ != nullptr, ServiceTime());
  periods_.writes.Set(cache_->write_times_ != nullptr, ServiceTime());
  disk_counts_.by_hash_slot.resize(counts_.by_hash_slot.size());
  Measure();
}

RowStore::Load TieredRowStore::load() const {
  return {counts_.rows,
          counts_.rows * (cache_->fixed_row_bytes() + KeyIndex::kBytesPerKey) + counts_.text_bytes};
}

int64_t TieredRowStore::dump_bytes() const {
  return counts_.rows * codec_.FixedBytes(periods_.uses.is_open) + counts_.text_bytes;
}

int64_t TieredRowStore::PositionOf(const std::byte* key) const {
  const KeyHash hash = cache_->Hash(key);
  return int64_t{hash.sub_map} << 32 | hash.tag;
}

void TieredRowStore::Count(const std::byte* key, int64_t sign, Counts& counts) const {
  counts.rows += sign;
  if (spec().is_sharded()) counts.by_hash_slot[PositionOf(key) >> 32] += sign;
}

int64_t TieredRowStore::TextBytesOf(RowNumber row) const {
  return cache_->BytesOf(row) - cache_->fixed_row_bytes() - KeyIndex::kBytesPerKey;
}

void TieredRowStore::MarkDirty(RowNumber row) const {
  if ((marks_[row].fetch_or(RowMarks::kDirty) & RowMarks::kDirty) == 0) ++dirty_rows_;
}

void TieredRowStore::Use(RowNumber row, ServiceTime now) const {
  marks_.Warm(row);
  if (!cache_->usage_) return;
  // In this order, a spill that takes the row meanwhile either has the use or leaves the row dirty.
  cache_->usage_->Touch(row, now);
  MarkDirty(row);
}

StoredUsage TieredRowStore::Periods::Renewed(StoredUsage usage) const {
  if (usage.use_period != uses.number) usage = {.used_at = uses.start, .rank = 1};
  if (usage.write_period != writes.number) usage.written_at = writes.start;
  if (!writes.is_open) usage.written_at = usage.used_at;
  return usage;
}

void TieredRowStore::Encode(RowNumber row, EncodedRows& rows) const {
  thread_local std::string key;
  thread_local std::string contents;
  const MemoryRowStore& cache = *cache_;
  codec_.EncodeKey(PositionOf(cache.keys_.At(row)), cache.keys_.At(row), key);
  if (marks_.Has(row, RowMarks::kAbsent)) return rows.Add(key, "");
  std::optional<StoredUsage> usage;
  if (cache.usage_) {
    usage = {.use_period = periods_.uses.number,
             .write_period = cache.write_times_ ? periods_.writes.number : 0,
             .used_at = cache.usage_->UsedAt(row),
             .written_at = cache.write_times_ ? cache.WrittenAt(row) : ServiceTime(),
             .rank = cache.usage_->RankOf(row)};
  }
  codec_.EncodeRow(cache.values_.At(row),
                   cache.optimizer_slots_ ? cache.optimizer_slots_->At(row) : nullptr, usage,
                   contents);
  rows.Add(key, contents);
  if (contents.size() > kMaxInlineBytes) contents = std::string();
}

absl::Status TieredRowStore::Pin(const Tensor& keys, bool adds, const Allocator& allocator,
                                 Hints& hints) const {
  if (hints.pin != nullptr && hints.store_id == id_) return absl::OkStatus();
  TY_ASSIGN_OR_RETURN(const auto pinned, PinAll(keys, {.adds = adds, .allocator = allocator}));
  hints.store_id = id_;
  hints.places = pinned->rows;
  hints.pin = pinned;
  return absl::OkStatus();
}

absl::StatusOr<RowStore::Fetched> TieredRowStore::Fetch(const Tensor& keys, bool counts_as_use,
                                                        const Allocator& allocator) const {
  const int64_t count = cache_->key_format_.Count(keys);
  Fetched fetched;
  TY_ASSIGN_OR_RETURN(fetched.memory,
                      allocator.Reserve(count * (sizeof(Fetched::Row) + sizeof(RowNumber))));
  TY_RETURN_IF_ERROR(Pin(keys, /*adds=*/false, allocator, fetched.hints));
  fetched.rows.resize(count);
  const ServiceTime now = TimeOfUse();
  const Column* const slots = cache_->optimizer_slots_.get();
  for (int64_t i = 0; i < count; ++i) {
    const RowNumber row = fetched.hints.places[i];
    if (marks_.Has(row, RowMarks::kAbsent)) {
      ++fetched.absent_count;
      if (counts_as_use) marks_.Warm(row);
      continue;
    }
    if (counts_as_use) Use(row, now);
    fetched.rows[i] = {cache_->values_.At(row), slots != nullptr ? slots->At(row) : nullptr};
  }
  return fetched;
}

absl::StatusOr<int64_t> TieredRowStore::Find(const Tensor& keys, const std::byte* defaults,
                                             int64_t default_stride, bool counts_as_use,
                                             Tensor& values) const {
  constexpr int64_t kRowsAhead = 12;
  TY_ASSIGN_OR_RETURN(const auto pinned, PinAll(keys, {.allocator = Overdrawing()}));
  const std::vector<RowNumber>& rows = pinned->rows;
  const Column& column = cache_->values_;
  const int64_t row_bytes = column.row_bytes();
  const ServiceTime now = TimeOfUse();
  int64_t absent_count = 0;
  for (int64_t i = 0; i < std::ssize(rows); ++i) {
    if (i + kRowsAhead < std::ssize(rows)) column.Prefetch(rows[i + kRowsAhead]);
    const bool is_absent = marks_.Has(rows[i], RowMarks::kAbsent);
    absent_count += is_absent;
    counts_as_use && !is_absent ? Use(rows[i], now) : marks_.Warm(rows[i]);
    std::memcpy(values.mutable_data() + i * row_bytes,
                is_absent ? defaults + i * default_stride : column.At(rows[i]), row_bytes);
  }
  return absent_count;
}

absl::Status TieredRowStore::Contains(const Tensor& keys, Tensor& found) const {
  TY_ASSIGN_OR_RETURN(const auto pinned, PinAll(keys, {.allocator = Overdrawing()}));
  std::ranges::transform(pinned->rows, found.mutable_values<bool>().begin(),
                         [this](RowNumber row) { return !marks_.Has(row, RowMarks::kAbsent); });
  return absl::OkStatus();
}

int64_t TieredRowStore::GrowthBound(const TableRows& rows) const {
  return TextBytes(rows.values.dtype(), rows.values.data(), rows.values.size(),
                   Column::kStringOverheadBytes);
}

absl::StatusOr<RowStore::Load> TieredRowStore::LoadAfter(const TableRows& rows,
                                                         const Allocator& allocator) const {
  const KeyFormat& format = cache_->key_format_;
  TY_ASSIGN_OR_RETURN(const DistinctKeys distinct, DistinctKeys::Of(format, rows.keys, allocator));
  TY_ASSIGN_OR_RETURN(const Fetched fetched, Fetch(rows.keys, /*counts_as_use=*/false, allocator));
  Load after = load();
  std::vector<bool> is_counted(distinct.keys.size());
  // Backwards, because the last of equal keys wins.
  for (int64_t i = std::ssize(fetched.rows) - 1; i >= 0; --i) {
    if (is_counted[distinct.places[i]]) continue;
    is_counted[distinct.places[i]] = true;
    const std::byte* key = format.At(rows.keys, i);
    const std::byte* old = fetched.rows[i].values;
    after.rows += old == nullptr;
    after.bytes += BytesOf(key, rows.values.data() + i * spec().row_bytes()) -
                   (old == nullptr ? 0 : BytesOf(key, old));
  }
  return after;
}

void TieredRowStore::TrackUsage(const TableSettings& settings, const ServiceClock& clock) {
  const WriterLock lock(mu_);
  cache_->TrackUsage(settings, clock);
  periods_.uses.Set(cache_->usage_ != nullptr, clock.now());
  periods_.writes.Set(cache_->write_times_ != nullptr, clock.now());
  if (cache_->usage_) cache_->usage_->RaiseFloor(std::exchange(stored_floor_, 0));
  Measure();
}

int64_t TieredRowStore::GrowthToTrack(const TableSettings& settings) const {
  const ReaderLock lock(mu_);
  return cache_->GrowthToTrack(settings);
}

absl::StatusOr<Tensor> TieredRowStore::UsageOf(const Tensor& keys,
                                               const Allocator& allocator) const {
  if (!cache_->usage_) return cache_->UsageOf(keys, allocator);
  TY_ASSIGN_OR_RETURN(const auto pinned, PinAll(keys, {.allocator = allocator}));
  std::vector<RowNumber> rows = pinned->rows;
  std::ranges::replace_if(
      rows, [this](RowNumber row) { return marks_.Has(row, RowMarks::kAbsent); }, kNoRow);
  TY_ASSIGN_OR_RETURN(TableUsage usage, cache_->CopyUsage(rows, keys, allocator));
  return std::move(usage.rows);
}

void TieredRowStore::SetUsage(const TableUsage& usage) {
  if (!cache_->usage_) return;
  const WriterLock lock(mu_);
  cache_->SetUsage(usage);
  for (const RowNumber row : cache_->Locate(usage.keys)) {
    if (row != kNoRow && !marks_.Has(row, RowMarks::kNoValues)) MarkDirty(row);
  }
}

void TieredRowStore::Upsert(const TableRows& rows, const Hints& hints) {
  const WriterLock lock(mu_);
  Hints in_cache = {.store_id = cache_->id(),
                    .places = hints.store_id == id_ && hints.pin != nullptr
                                  ? hints.places
                                  : cache_->Locate(rows.keys),
                    .uses = hints.uses};
  for (size_t i = 0; i < in_cache.places.size(); ++i) {
    const std::byte* key = cache_->key_format_.At(rows.keys, i);
    RowNumber& row = in_cache.places[i];
    if (row == kNoRow) row = Admit(key, RowMarks::kAbsent);
    if (marks_.Has(row, RowMarks::kAbsent)) {
      marks_[row] &= ~RowMarks::kAbsent;
      Count(key, 1, counts_);
      counts_.text_bytes += TextBytesOf(row);
      if (cache_->usage_) cache_->usage_->Set(row, {}, /*rank=*/0);
    }
    if (!marks_.Has(row, RowMarks::kDirty)) MarkDirty(row);
  }
  counts_.text_bytes -= cache_->values_.text_bytes();
  cache_->Upsert(rows, in_cache);
  counts_.text_bytes += cache_->values_.text_bytes();
  Measure();
}

void TieredRowStore::Erase(const Tensor& keys) {
  const WriterLock lock(mu_);
  for (const RowNumber row : cache_->Locate(keys)) {
    if (row == kNoRow || marks_.Has(row, RowMarks::kAbsent)) continue;
    Count(cache_->keys_.At(row), -1, counts_);
    counts_.text_bytes -= TextBytesOf(row);
    cache_->values_.Release(row);
    marks_[row] |= RowMarks::kAbsent;
    marks_[row] &= ~RowMarks::kHeat;
    MarkDirty(row);
  }
  Measure();
}

bool TieredRowStore::needs_compaction() const {
  const ReaderLock lock(mu_);
  return NeedsTrimming() || cache_->needs_packing();
}

// Packing moves strings, also those of pinned rows. So it runs here, where no reader does.
bool TieredRowStore::Compact() {
  if (NeedsTrimming()) StartTrimming();
  const WriterLock lock(mu_);
  cache_->Pack();
  Measure();
  return cache_->needs_packing();
}

}  // namespace tensoryard
