// How a MemoryRowStore chooses the rows to evict, and finds those that have gone unused.
#include <algorithm>
#include <numeric>
#include <tuple>

#include "resources/resource.h"
#include "resources/table/rows/memory_row_store.h"

namespace tensoryard {
namespace {

constexpr int64_t kSamplesPerVictim = 8;
constexpr int64_t kLeastSamples = 32;

constexpr int64_t kRowsSeenPerStep = 1 << 16;
constexpr int64_t kKeyBytesPerStep = 64 << 10;

struct Candidate {
  // Reversed, so that the top of a max-heap is the least used row.
  bool operator<(const Candidate& other) const {
    return std::tie(rank, used_at) > std::tie(other.rank, other.used_at);
  }

  int64_t rank = 0;
  Instant used_at;
  RowNumber row = 0;
};

// Visits each number below `end` once, in an order whose every prefix is spread evenly.
class RandomWalk {
 public:
  explicit RandomWalk(int64_t end)
      : end_(std::max<int64_t>(end, 1)), left_(end), at_(NewId() % end_), stride_(end_ * 0.618) {
    while (std::gcd(stride_, end_) != 1) ++stride_;
  }

  bool HasMore() const { return left_ > 0; }
  RowNumber Next() {
    --left_;
    return at_ = (at_ + stride_) % end_;
  }

 private:
  const int64_t end_;
  int64_t left_;
  int64_t at_;
  int64_t stride_;
};

}  // namespace

// The victims are the least used rows of a random sample.
absl::StatusOr<RowStore::Victims> MemoryRowStore::ChooseVictims(Load excess, const Tensor& kept,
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
      candidate.used_at = usage_->UsedAt(candidate.row);
      if (spec_.settings.eviction == Eviction::kLfu) candidate.rank = usage_->RankOf(candidate.row);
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
  usage_->RaiseFloor(highest_rank);
  TY_ASSIGN_OR_RETURN(chosen.keys, CopyKeys(victims, allocator));
  return chosen;
}

absl::StatusOr<RowStore::Unused> MemoryRowStore::FindUnused(Cursor cursor, Instant cutoff,
                                                            const Allocator& allocator) const {
  // If rows have moved since the last stretch, the sweep may have missed one that is about to
  // expire.
  const bool have_moved = cursor.position != 0 && cursor.contents != id_;
  Unused unused = {.oldest_use = have_moved ? cutoff : kNever};
  std::vector<RowNumber> rows;
  int64_t row = cursor.position;
  const int64_t end = std::min(numbers_.end(), row + kRowsSeenPerStep);
  for (int64_t bytes = 0; row < end && bytes < kKeyBytesPerStep; ++row) {
    if (!numbers_.IsLive(row)) continue;
    if (const Instant used_at = usage_->UsedAt(row); used_at > cutoff) {
      unused.oldest_use = std::min(unused.oldest_use, used_at);
    } else {
      rows.push_back(row);
      bytes += key_format_.BytesOf(keys_.At(row));
    }
  }
  if (row < numbers_.end()) unused.next = {id_, row};
  if (rows.empty()) return unused;
  TY_ASSIGN_OR_RETURN(unused.keys, CopyKeys(rows, allocator));
  return unused;
}

}  // namespace tensoryard
