// How a TieredRowStore writes rows to its folder, and opens that folder again.
#include <algorithm>
#include <cstring>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "base/log.h"
#include "base/text.h"
#include "resources/table/rows/tiered_row_store.h"
#include "tensor/status.h"

namespace tensoryard {
namespace {

constexpr int64_t kSmallestSpillBytes = 512 << 10;
constexpr int64_t kLargestSpillBytes = 64 << 20;
constexpr std::chrono::milliseconds kPauseAfterFailedSpill(500);

// Each spill also stores a *summary* of the folder, as int64 numbers. Its key sorts after all rows.
constexpr absl::string_view kSummaryKey = "\xff";
enum SummaryNumber : size_t {
  kSpillCount,
  kSeed,
  kRowCount,
  kTextBytes,
  kFloor,
  kUsePeriod,                     // Its number, its start, and whether it is open.
  kWritePeriod = kUsePeriod + 3,  // The same.
  kHashSlotSizes = kWritePeriod + 3,
};

}  // namespace

// The rows of one spill. If it fails, it may still have reached the disk, and later summaries count
// its rows. So the same spill is repeated until it succeeds.
struct TieredRowStore::Spill {
  EncodedRows entries;
  std::vector<RowNumber> rows;
  std::string summary;
  Reservation memory;
};

absl::StatusOr<std::shared_ptr<TieredRowStore>> TieredRowStore::Open(
    storage::DiskTier& tier, const TableSpec& spec, MemoryBudget& budget,
    const Resource::DiskRows& saved) {
  const auto store = std::make_shared<TieredRowStore>(
      tier, std::make_shared<MemoryRowStore>(spec, &budget), budget, saved.folder);
  const MutexLock lock(store->spill_mu_);
  std::string summary;
  TY_RETURN_IF_ERROR(store->cold_.OpenExisting());
  TY_RETURN_IF_ERROR(store->cold_.Read(
      {kSummaryKey}, [&](size_t, absl::string_view found) { summary = std::string(found); }));
  std::vector<int64_t> numbers(kHashSlotSizes + store->counts_.by_hash_slot.size());
  if (summary.size() == numbers.size() * sizeof(int64_t))
    std::memcpy(numbers.data(), summary.data(), summary.size());
  // RocksDB takes a damaged end of its MANIFEST for a torn write, and opens an earlier state.
  if (static_cast<uint64_t>(numbers[kSpillCount]) < saved.spill_count) {
    return Error(absl::StatusCode::kDataLoss, "its rows on disk, in %s, have %d of their %d writes",
                 Printable(tier.PathOf(saved.folder)), numbers[kSpillCount], saved.spill_count);
  }
  const auto period_at = [&](size_t first) {
    return Period{static_cast<uint32_t>(numbers[first]), ServiceTime(numbers[first + 1]),
                  numbers[first + 2] != 0};
  };
  store->stored_summary_ = std::move(summary);
  store->spill_count_ = numbers[kSpillCount];
  store->cache_->seed_ = numbers[kSeed];
  store->counts_ = store->disk_counts_ = {
      numbers[kRowCount], numbers[kTextBytes], {numbers.begin() + kHashSlotSizes, numbers.end()}};
  store->stored_floor_ = numbers[kFloor];
  store->periods_ = {period_at(kUsePeriod), period_at(kWritePeriod)};
  store->is_in_checkpoint_ = true;
  store->MeasureDisk();
  return store;
}

bool TieredRowStore::NeedsSpill() const {
  const int64_t limit = cache_limit();
  return !tier_.is_read_only() && cached_bytes_ > limit / 8 * 7 && dirty_bytes() > limit / 2;
}

bool TieredRowStore::IsClogged() const {
  const int64_t limit = cache_limit();
  return !tier_.is_read_only() && cached_bytes_ >= limit &&
         BytesOfCached(dirty_rows_ + spilling_rows_) >
             std::max(limit / 4 * 3, excused_bytes_.load());
}

bool TieredRowStore::HasLargeHoles() const {
  return hole_bytes_ > std::max<int64_t>(cache_limit() / 8, 1 << 20);
}

// A spill copies its rows, into memory that the budget's headroom has to hold.
int64_t TieredRowStore::spill_bytes() const {
  return std::clamp(std::min(memory_bytes_ / 4, budget_.limit() / 32), kSmallestSpillBytes,
                    kLargestSpillBytes);
}

void TieredRowStore::StartTrimming(Callback<absl::Status> on_spill) {
  absl::Status recent_error;
  {
    const MutexLock lock(trim_mu_);
    if (Now() < retry_due_) recent_error = spill_error_;
    if (on_spill != nullptr && recent_error.ok())
      awaiting_spill_.push_back(std::exchange(on_spill, nullptr));
    trims_again_ = true;
    if (!std::exchange(is_trimming_, true)) tier_.ScheduleLong([store = self()] { store->Trim(); });
  }
  if (on_spill != nullptr) on_spill(recent_error);
}

void TieredRowStore::EvictAndCloseHoles() {
  // Dirty rows can fill long stretches, so only a whole round without progress ends this.
  for (int64_t idle_rows = 0; cached_bytes_ > cache_limit(); idle_rows += kRowsPerLock) {
    const WriterLock lock(mu_);
    if (Evict(0, kRowsPerLock)) idle_rows = -kRowsPerLock;
    if (idle_rows >= cache_->numbers_.end()) break;
  }
  for (bool goes_on = HasLargeHoles(); goes_on;) {
    const WriterLock lock(mu_);
    goes_on = !is_saving_ && cache_->CloseHoles(kRowsPerLock);
    Measure();
  }
}

void TieredRowStore::Trim() {
  while (true) {
    absl::Status status;
    bool is_awaited = false;
    bool may_spill = false;
    {
      const MutexLock lock(trim_mu_);
      is_trimming_ = std::exchange(trims_again_, false);
      if (!is_trimming_) return;
      is_awaited = !awaiting_spill_.empty();
      may_spill = Now() >= retry_due_;
      status = may_spill ? absl::OkStatus() : spill_error_;
    }
    // A table that has been deleted or replaced needs no more spills.
    const bool is_wanted = !tier_.is_stopping() && weak_from_this().use_count() > 1;
    const bool spills = may_spill && is_wanted && (is_awaited || NeedsSpill());
    if (spills)
      status = SpillFrom(spill_hand_, spill_bytes(), /*is_for_checkpoint=*/false).status();
    if (is_wanted) EvictAndCloseHoles();
    std::vector<Callback<absl::Status>> awaiting;
    {
      const MutexLock lock(trim_mu_);
      awaiting.swap(awaiting_spill_);
      if (spills && !status.ok() && spill_error_.ok() && !tier_.is_stopping())
        LogWarning("a table cannot move rows to the disk: %s", status.message());
      if (spills) spill_error_ = status;
      if (spills && !status.ok()) retry_due_ = Now() + kPauseAfterFailedSpill;
      trims_again_ |= spills && status.ok();
    }
    for (const auto& on_spill : awaiting) on_spill(status);
  }
}

absl::StatusOr<Resource::DiskRows> TieredRowStore::Save(
    const std::function<absl::Status(int64_t)>& on_spill) {
  is_in_checkpoint_ = true;
  // One round over the row numbers then meets every dirty row.
  is_saving_ = true;
  const absl::Cleanup end_saving = [this] { is_saving_ = false; };
  int64_t next = 0;
  do {
    TY_ASSIGN_OR_RETURN(const int64_t bytes,
                        SpillFrom(next, spill_bytes(), /*is_for_checkpoint=*/true));
    TY_RETURN_IF_ERROR(on_spill(bytes));
  } while (next != 0);
  const MutexLock lock(spill_mu_);
  return Resource::DiskRows{.folder = cold_.id(), .spill_count = spill_count_};
}

absl::StatusOr<int64_t> TieredRowStore::SpillFrom(int64_t& next, int64_t max_bytes,
                                                  bool is_for_checkpoint) {
  const MutexLock lock(spill_mu_);
  if (failed_spill_ != nullptr) TY_RETURN_IF_ERROR(Write(*failed_spill_, is_for_checkpoint));
  failed_spill_ = TakeDirtyRows(next, max_bytes);
  TY_RETURN_IF_ERROR(Write(*failed_spill_, is_for_checkpoint));
  return std::exchange(failed_spill_, nullptr)->entries.bytes();
}

std::shared_ptr<TieredRowStore::Spill> TieredRowStore::TakeDirtyRows(int64_t& next,
                                                                     int64_t max_bytes) {
  auto spill = std::make_shared<Spill>(Spill{.memory = Reservation(&budget_)});
  spill->entries.Reserve(std::min(dirty_bytes(), max_bytes));
  const auto take = [&](RowNumber row) ABSL_NO_THREAD_SAFETY_ANALYSIS {
    const uint64_t mark = marks_[row].fetch_xor(RowMarks::kDirty | RowMarks::kSpilling);
    ++spilling_rows_;
    --dirty_rows_;
    spill->rows.push_back(row);
    const bool was_there = (mark & RowMarks::kOnDisk) != 0;
    const bool is_there = (mark & RowMarks::kAbsent) == 0;
    if (was_there || is_there) Encode(row, spill->entries);
    if (was_there != is_there) {
      marks_[row] ^= RowMarks::kOnDisk;
      Count(cache_->keys_.At(row), is_there ? 1 : -1, disk_counts_);
    }
    const int64_t text_bytes = is_there ? TextBytesOf(row) : 0;
    disk_counts_.text_bytes += text_bytes - marks_.DiskTextBytes(row);
    marks_.SetDiskTextBytes(row, text_bytes);
  };
  const auto is_full = [&] { return !spill->rows.empty() && spill->entries.bytes() >= max_bytes; };
  do {
    const ReaderLock lock(mu_);
    const RowNumbers& numbers = cache_->numbers_;
    const int64_t end = std::min(numbers.end(), next + kRowsPerLock);
    for (; next < end && !is_full(); ++next) {
      if (numbers.IsLive(next) && marks_.Has(next, RowMarks::kDirty)) take(next);
    }
    if (next >= numbers.end()) next = 0;
  } while (next != 0 && !is_full());
  spill->entries.Sort();
  spill->memory.Resize(spill->entries.bytes() +
                       spill->rows.size() * (sizeof(RowNumber) + sizeof(storage::ColdRows::Entry)));

  const ReaderLock lock(mu_);
  const auto& [uses, writes] = periods_;
  std::vector<int64_t> numbers = {static_cast<int64_t>(spill_count_ + 1),
                                  static_cast<int64_t>(cache_->seed_),
                                  disk_counts_.rows,
                                  disk_counts_.text_bytes,
                                  cache_->usage_ ? cache_->usage_->floor() : 0,
                                  uses.number,
                                  uses.start.count(),
                                  uses.is_open,
                                  writes.number,
                                  writes.start.count(),
                                  writes.is_open};
  numbers.insert(numbers.end(), disk_counts_.by_hash_slot.begin(), disk_counts_.by_hash_slot.end());
  spill->summary.assign(reinterpret_cast<const char*>(numbers.data()),
                        numbers.size() * sizeof(int64_t));
  return spill;
}

absl::Status TieredRowStore::Write(const Spill& spill, bool is_for_checkpoint) {
  const EncodedRows& rows = spill.entries;
  const auto without_count = [](absl::string_view summary) {
    return absl::ClippedSubstr(summary, sizeof(int64_t));
  };
  if (rows.size() > 0 || without_count(spill.summary) != without_count(stored_summary_)) {
    // A checkpoint has claimed its room. Other spills also leave some for RocksDB's compactions.
    TY_RETURN_IF_ERROR(
        tier_.room().Check(rows.bytes() * (is_for_checkpoint ? 1 : 4), is_for_checkpoint));
    if (is_in_checkpoint_) TY_RETURN_IF_ERROR(tier_.SyncJournal());
    std::vector<storage::ColdRows::Entry> entries(rows.size());
    for (size_t i = 0; i < rows.size(); ++i) {
      entries[i].key = rows.KeyOf(i);
      if (!rows.RowOf(i).empty()) entries[i].value = rows.RowOf(i);
    }
    entries.push_back({kSummaryKey, spill.summary});
    TY_RETURN_IF_ERROR(cold_.Write(
        entries, {.entry = codec_.FixedBytes(/*has_usage=*/false), .write = spill_bytes()}));
    ++spill_count_;
    stored_summary_ = spill.summary;
  }
  for (const RowNumber row : spill.rows) marks_[row] &= ~RowMarks::kSpilling;
  spilling_rows_ = 0;
  excused_bytes_ = std::max<int64_t>(excused_bytes_ - rows.bytes() / 2, 0);
  const bool has_usage = [this] {
    const ReaderLock lock(mu_);
    return periods_.uses.number > 0;
  }();
  cold_.ShrinkTo(disk_counts_.rows,
                 disk_counts_.rows * codec_.FixedBytes(has_usage) + disk_counts_.text_bytes);
  MeasureDisk();
  return absl::OkStatus();
}

void TieredRowStore::MeasureDisk() {
  constexpr int64_t kDatabaseBytes = 256 << 10;
  // A filter takes 10 bits for a row, and an index about 24 bytes for a block of 4 KiB. Files are
  // opened as they are needed, so this counts them ahead.
  const int64_t bytes = cold_.disk_bytes();
  const int64_t expected = disk_counts_.rows * 10 / 8 + bytes / 4096 * 24;
  cold_memory_.Resize(cold_bytes_ = kDatabaseBytes + std::max(expected, cold_.memory_bytes()));
  disk_bytes_ = bytes;
}

}  // namespace tensoryard
