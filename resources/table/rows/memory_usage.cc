// How a MemoryRowStore tracks the use of its rows, and chooses by it those to evict and to expire.
#include <algorithm>
#include <numeric>
#include <tuple>
#include <utility>

#include "resources/resource.h"
#include "resources/table/rows/memory_row_store.h"

namespace tensoryard {
namespace {

constexpr int64_t kRowsSeenPerStep = 1 << 16;
constexpr int64_t kKeyBytesPerStep = 64 << 10;

// A backup can hold any numbers. Ages and ranks are kept within this, so that no sum overflows.
constexpr int64_t kLargestStored = int64_t{1} << 61;

bool TracksWrites(const TableSettings& settings) {
  return settings.time_to_live > 0 && settings.expiry == Expiry::kWrite;
}

struct Candidate {
  // Reversed, so that the top of a max-heap is the least used row.
  bool operator<(const Candidate& other) const {
    return std::tie(rank, used_at) > std::tie(other.rank, other.used_at);
  }

  int64_t rank = 0;
  ServiceTime used_at{0};
  RowNumber row = 0;
};

// Visits each number below `end` once, in an order whose every prefix is spread evenly.
class RandomWalk {
 public:
  explicit RandomWalk(int64_t end)
      : end_(std::max<int64_t>(end, 1)),
        left_(end),
        at_(NewId() % end_),
        stride_(end_ * RandomFraction()) {
    while (std::gcd(stride_, end_) != 1) ++stride_;
  }

  bool HasMore() const { return left_ > 0; }
  RowNumber Next() {
    --left_;
    return at_ = (at_ + stride_) % end_;
  }

 private:
  // A continued fraction of random ones and twos is far from all simple fractions, so its multiples
  // spread evenly. With one fixed stride, a walk could retrace rows that earlier ones had thinned.
  static double RandomFraction() {
    double fraction = 0;
    for (uint64_t bits = NewId() | uint64_t{1} << 63; bits != 0; bits >>= 1)
      fraction = 1 / (1 + static_cast<double>(bits & 1) + fraction);
    return fraction;
  }

  const int64_t end_;
  int64_t left_;
  int64_t at_;
  int64_t stride_;
};

}  // namespace

void MemoryRowStore::TrackUsage(const TableSettings& settings, const ServiceClock& clock) {
  clock_ = &clock;
  const ServiceTime now = clock.now();
  if (!settings.tracks_use()) usage_ = nullptr;
  if (!TracksWrites(settings)) write_times_ = nullptr;
  if (settings.tracks_use() && !usage_) {
    usage_ = std::make_unique<RowUsage>();
    for (int64_t row = 0; row < numbers_.end(); ++row) {
      usage_->column().Grow();
      usage_->Set(row, now, /*rank=*/1);
    }
  }
  if (TracksWrites(settings) && !write_times_) {
    write_times_ = std::make_unique<Column>(DType::kInt64, 1);
    for (int64_t row = 0; row < numbers_.end(); ++row) {
      write_times_->Grow();
      SetWrittenAt(row, now);
    }
  }
  memory_.Resize(bytes());
}

int64_t MemoryRowStore::GrowthToTrack(const TableSettings& settings) const {
  const int64_t cells =
      (settings.tracks_use() && !usage_ ? 2 : 0) + (TracksWrites(settings) && !write_times_);
  return numbers_.end() * cells * static_cast<int64_t>(sizeof(int64_t));
}

// The victims are the least used rows of a random sample, or any rows if use is not tracked.
absl::StatusOr<RowStore::Victims> MemoryRowStore::ChooseVictims(Load excess, Eviction policy,
                                                                const Tensor& kept,
                                                                const Allocator& allocator) const {
  Victims chosen;
  if (size() == 0) return chosen;
  TY_ASSIGN_OR_RETURN(const Reservation kept_memory,
                      allocator.Reserve(kept.size() * sizeof(RowNumber)));
  std::vector<RowNumber> kept_rows = Locate(kept);
  std::ranges::sort(kept_rows);
  const int64_t average_bytes = load().bytes / size();
  const auto is_enough = [&] {
    return chosen.load.rows >= excess.rows && chosen.load.bytes >= excess.bytes;
  };
  RandomWalk walk(numbers_.end());
  std::vector<Candidate> sample;
  std::vector<RowNumber> victims;
  int64_t highest_rank = 0;
  // Rows with strings differ in size, so one round of sampling may not free enough bytes.
  while (!is_enough()) {
    int64_t count =
        std::max({excess.rows - chosen.load.rows,
                  (excess.bytes - chosen.load.bytes) / average_bytes + 1, chosen.load.rows});
    const int64_t wanted = std::min(size(), count * kSamplesPerVictim + kLeastSamples);
    TY_ASSIGN_OR_RETURN(const Reservation memory, allocator.Reserve(wanted * sizeof(Candidate)));
    sample.reserve(wanted);
    const size_t known = sample.size();
    while (std::ssize(sample) < wanted && walk.HasMore()) {
      if (const RowNumber row = walk.Next(); numbers_.IsLive(row)) sample.push_back({.row = row});
    }
    for (Candidate& candidate : absl::MakeSpan(sample).subspan(known)) {
      if (!usage_) break;
      candidate.used_at = usage_->UsedAt(candidate.row);
      if (policy == Eviction::kLfu) candidate.rank = usage_->RankOf(candidate.row);
    }
    if (sample.empty()) return chosen;
    std::make_heap(sample.begin(), sample.end());
    while (count > 0 && !sample.empty() && !is_enough()) {
      std::pop_heap(sample.begin(), sample.end());
      const Candidate least = sample.back();
      sample.pop_back();
      if (std::ranges::binary_search(kept_rows, least.row)) continue;
      victims.push_back(least.row);
      highest_rank = std::max(highest_rank, least.rank);
      chosen.load = {chosen.load.rows + 1, chosen.load.bytes + BytesOf(least.row)};
      --count;
    }
  }
  if (usage_) usage_->RaiseFloor(highest_rank);
  TY_ASSIGN_OR_RETURN(chosen.keys, CopyKeys(victims, allocator));
  return chosen;
}

std::vector<RowNumber> MemoryRowStore::ListStretch(
    std::optional<Cursor>& cursor, absl::FunctionRef<bool(RowNumber)> is_wanted) const {
  std::vector<RowNumber> rows;
  int64_t row = cursor.value_or(Cursor()).position;
  const int64_t end = std::min(numbers_.end(), row + kRowsSeenPerStep);
  for (int64_t bytes = 0; row < end && bytes < kKeyBytesPerStep; ++row) {
    if (!numbers_.IsLive(row) || !is_wanted(row)) continue;
    rows.push_back(row);
    bytes += key_format_.BytesOf(keys_.At(row));
  }
  cursor = row < numbers_.end() ? std::optional(Cursor{id_, row}) : std::nullopt;
  return rows;
}

absl::StatusOr<RowStore::Expired> MemoryRowStore::FindExpired(std::optional<Cursor>& cursor,
                                                              ServiceTime cutoff,
                                                              const Allocator& allocator) const {
  // If rows have moved since the last stretch, the sweep may have missed one that is about to
  // expire.
  const bool have_moved = cursor && cursor->contents != id_;
  Expired expired = {.oldest = have_moved ? cutoff : ServiceTime::max()};
  const std::vector<RowNumber> rows = ListStretch(cursor, [&](RowNumber row) {
    const ServiceTime time = write_times_ ? WrittenAt(row) : usage_->UsedAt(row);
    if (time > cutoff) expired.oldest = std::min(expired.oldest, time);
    return time <= cutoff;
  });
  if (rows.empty()) return expired;
  TY_ASSIGN_OR_RETURN(expired.keys, CopyKeys(rows, allocator));
  return expired;
}

absl::StatusOr<TableUsage> MemoryRowStore::CopyUsage(absl::Span<const RowNumber> rows, Tensor keys,
                                                     const Allocator& allocator) const {
  TableUsage usage = {.keys = std::move(keys), .time = clock_->now(), .floor = usage_->floor()};
  TY_ASSIGN_OR_RETURN(
      usage.rows,
      Tensor::Allocate(DType::kInt64, {std::ssize(rows), TableUsage::kColumns}, allocator));
  int64_t* next = usage.rows.mutable_values<int64_t>().data();
  for (const RowNumber row : rows) {
    if (row == kNoRow) {
      next = std::fill_n(next, TableUsage::kColumns, 0);
      continue;
    }
    const ServiceTime used_at = usage_->UsedAt(row);
    *next++ = (usage.time - used_at).count();
    *next++ = (usage.time - (write_times_ ? WrittenAt(row) : used_at)).count();
    *next++ = usage_->RankOf(row) - usage.floor;
  }
  return usage;
}

absl::StatusOr<TableUsage> MemoryRowStore::ReadUsage(std::optional<Cursor>& cursor,
                                                     ServiceTime since,
                                                     const Allocator& allocator) const {
  const std::vector<RowNumber> rows =
      ListStretch(cursor, [&](RowNumber row) { return usage_->UsedAt(row) >= since; });
  TY_ASSIGN_OR_RETURN(Tensor keys, CopyKeys(rows, allocator));
  return CopyUsage(rows, std::move(keys), allocator);
}

absl::StatusOr<Tensor> MemoryRowStore::UsageOf(const Tensor& keys,
                                               const Allocator& allocator) const {
  const int64_t count = key_format_.Count(keys);
  if (!usage_) return Tensor::Zeros(DType::kInt64, {count, TableUsage::kColumns}, allocator);
  TY_ASSIGN_OR_RETURN(const Reservation memory,
                      allocator.ForTemporaries().Reserve(count * sizeof(RowNumber)));
  TY_ASSIGN_OR_RETURN(TableUsage usage, CopyUsage(Locate(keys), keys, allocator));
  return std::move(usage.rows);
}

void MemoryRowStore::SetUsage(const TableUsage& usage) {
  if (!usage_) return;
  const auto bounded = [](int64_t number) {
    return std::clamp(number, -kLargestStored, kLargestStored);
  };
  usage_->RaiseFloor(bounded(usage.floor));
  const ServiceTime now = clock_->now();
  const auto ago = [&](int64_t age) {
    return now - ServiceTime(std::max<int64_t>(bounded(age), 0));
  };
  const int64_t* numbers = usage.rows.values<int64_t>().data();
  for (const RowNumber row : Locate(usage.keys)) {
    const int64_t* stored = std::exchange(numbers, numbers + TableUsage::kColumns);
    if (row == kNoRow) continue;
    usage_->Set(row, ago(stored[0]), bounded(usage_->floor() + bounded(stored[2])));
    if (write_times_) SetWrittenAt(row, ago(stored[1]));
  }
}

}  // namespace tensoryard
