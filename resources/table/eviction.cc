#include "resources/table/eviction.h"

#include <algorithm>
#include <numeric>
#include <tuple>

#include "resources/resource.h"

namespace tensoryard {
namespace {

constexpr int64_t kSamplesPerVictim = 8;
constexpr int64_t kLeastSamples = 32;

constexpr int64_t kRowsSeenPerStep = 1 << 16;
constexpr int64_t kKeyBytesPerStep = 64 << 10;
constexpr Instant::duration kShortestPause = std::chrono::milliseconds(100);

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

absl::StatusOr<std::optional<std::vector<RowNumber>>> ChooseVictims(const RowStore& store,
                                                                    Eviction policy,
                                                                    RowStore::Load excess,
                                                                    std::vector<RowNumber> kept,
                                                                    const Allocator& allocator) {
  if (store.size() == 0) return std::nullopt;
  std::ranges::sort(kept);
  RowUsage& usage = *store.usage();
  const int64_t average_bytes = store.load().bytes / store.size();
  RandomWalk walk(store.end_of_rows());
  std::vector<Candidate> sample;
  std::vector<RowNumber> victims;
  int64_t highest_rank = 0;
  // Rows with strings differ in size, so one round of sampling may not free enough bytes.
  while (excess.rows > 0 || excess.bytes > 0) {
    int64_t count = std::max({excess.rows, excess.bytes / average_bytes + 1, std::ssize(victims)});
    const int64_t wanted = std::min(store.size(), count * kSamplesPerVictim + kLeastSamples);
    TY_ASSIGN_OR_RETURN(const Reservation memory, allocator.Reserve(wanted * sizeof(Candidate)));
    sample.reserve(wanted);
    const size_t known = sample.size();
    while (std::ssize(sample) < wanted && walk.HasMore()) {
      if (const RowNumber row = walk.Next(); store.IsLive(row)) sample.push_back({.row = row});
    }
    for (Candidate& candidate : absl::MakeSpan(sample).subspan(known)) {
      candidate.used_at = usage.UsedAt(candidate.row);
      if (policy == Eviction::kLfu) candidate.rank = usage.RankOf(candidate.row);
    }
    if (sample.empty()) return std::nullopt;
    std::make_heap(sample.begin(), sample.end());
    while (count > 0 && !sample.empty() && (excess.rows > 0 || excess.bytes > 0)) {
      std::pop_heap(sample.begin(), sample.end());
      const Candidate least = sample.back();
      sample.pop_back();
      if (std::ranges::binary_search(kept, least.row)) continue;
      victims.push_back(least.row);
      highest_rank = std::max(highest_rank, least.rank);
      excess = {excess.rows - 1, excess.bytes - store.BytesOf(least.row)};
      --count;
    }
  }
  usage.RaiseFloor(highest_rank);
  return victims;
}

ExpirySweep::ExpirySweep(double seconds_to_live)
    : time_to_live_(std::chrono::duration_cast<Instant::duration>(
          std::chrono::duration<double>(seconds_to_live))) {}

std::vector<RowNumber> ExpirySweep::Step(const RowStore& store) {
  const Instant now = Now();
  if (holds_ > 0) {
    due_ = now + kShortestPause;
    return {};
  }
  first_step_ = std::max(first_step_.value_or(now), released_.load());
  if (next_row_ == 0) {
    started_ = oldest_ = now;
    moved_rows_ = store.moved_rows();
  }
  std::vector<RowNumber> expired;
  const int64_t end = std::min(store.end_of_rows(), next_row_ + kRowsSeenPerStep);
  for (int64_t bytes = 0; next_row_ < end && bytes < kKeyBytesPerStep; ++next_row_) {
    if (!store.IsLive(next_row_)) continue;
    const Instant used_at = std::max(store.usage()->UsedAt(next_row_), *first_step_);
    if (used_at + time_to_live_ > now) {
      oldest_ = std::min(oldest_, used_at);
    } else {
      expired.push_back(next_row_);
      bytes += store.KeyBytesOf(next_row_);
    }
  }
  due_ = now;
  if (next_row_ >= store.end_of_rows()) {
    next_row_ = 0;
    // A row that has moved to a lower number may have been missed.
    if (store.moved_rows() != moved_rows_) oldest_ = started_ - time_to_live_;
    due_ =
        std::max(oldest_ + time_to_live_, started_ + std::max(time_to_live_ / 10, kShortestPause));
  }
  return expired;
}

}  // namespace tensoryard
