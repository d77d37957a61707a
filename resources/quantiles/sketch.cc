#include "resources/quantiles/sketch.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>
#include <memory>
#include <type_traits>
#include <utility>

#include "base/cancellation.h"
#include "hwy/contrib/sort/vqsort.h"

namespace tensoryard::sketch {
namespace {

using Row = SummaryRow<double>;

int Magnitude(int64_t count) { return std::bit_width(static_cast<uint64_t>(count)); }

// The widest gap that a summary of `count` values may have, as a share of its weight. Up to
// 1/epsilon values are kept exactly.
double Allowance(int64_t count, double epsilon) {
  if (static_cast<double>(count) * epsilon <= 1) return 0;
  const double doublings = Magnitude(count) + std::floor(std::log2(epsilon));
  return 1.9 * epsilon * (doublings + 1) / (doublings + 5);
}

// Takes rows in order. Keeps the first, the last, and as few others as it can without opening a gap
// wider than a limit.
class Thinner {
 public:
  Thinner(double allowance, double total_weight)
      : limit_(allowance > 0 ? allowance * total_weight : -1) {}

  // The widest gap allowed. Negative if every row is kept.
  double limit() const { return limit_; }

  void Add(const Row& row) {
    if (has_candidate_ && Gap(kept_.back(), row) > limit_) kept_.push_back(candidate_);
    has_candidate_ = !kept_.empty();
    candidate_ = row;
    if (!has_candidate_) kept_.push_back(row);
  }

  absl::StatusOr<Tensor> Finish(const Allocator& allocator) && {
    if (has_candidate_) kept_.push_back(candidate_);
    return BuildSummary<double>(std::ssize(kept_), allocator,
                                [&](Row* out) { return std::ranges::copy(kept_, out).out; });
  }

  // Roughly the memory that a Thinner needs.
  static int64_t Bytes(double max_rows) { return static_cast<int64_t>(max_rows) * 2 * sizeof(Row); }

 private:
  const double limit_;
  std::vector<Row> kept_;
  Row candidate_ = {};
  bool has_candidate_ = false;
};

// Maps floats to unsigned integers that sort in the same order. The sort then needs no special case
// for infinities, and a weight can be carried in the low half of a 128-bit item.
template <typename T>
struct SortKey {
  using Bits = std::conditional_t<sizeof(T) == 4, uint32_t, uint64_t>;
  static constexpr Bits kSign = Bits{1} << (8 * sizeof(T) - 1);

  static Bits Of(T value) {
    const auto bits = std::bit_cast<Bits>(value + T{0});  // Makes -0 into 0.
    return bits ^ ((bits & kSign) != 0 ? ~Bits{0} : kSign);
  }
  static T Back(Bits key) {
    return std::bit_cast<T>(key ^ ((key & kSign) != 0 ? kSign : ~Bits{0}));
  }
};

uint64_t KeyOf(uint64_t item) { return item; }
uint64_t KeyOf(const hwy::uint128_t& item) { return item.hi; }
double WeightOf(uint64_t /*item*/, double common) { return common; }
double WeightOf(const hwy::uint128_t& item, double /*common*/) {
  return std::bit_cast<double>(item.lo);
}

// `Item` is the sort key alone if all values weigh the same. Otherwise it is 128 bits, with the key
// in the high half and the weight in the low half.
template <typename T, typename Item>
absl::StatusOr<std::vector<Batch>> SummarizeAs(const Tensor& matrix,
                                               absl::Span<const double> weights, double epsilon,
                                               const Allocator& allocator) {
  constexpr bool kIsWeighted = std::is_same_v<Item, hwy::uint128_t>;
  const int64_t height = matrix.shape()[0];
  const int64_t width = matrix.shape()[1];
  const double max_rows = std::min(static_cast<double>(height), 6 / epsilon);
  TY_ASSIGN_OR_RETURN(const Reservation scratch,
                      allocator.Reserve(height * int64_t{sizeof(Item)} + Thinner::Bytes(max_rows)));
  const auto items = std::make_unique_for_overwrite<Item[]>(height);
  thread_local const hwy::Sorter sorter;
  std::vector<Batch> batches(width);
  for (int64_t column = 0; column < width; ++column) {
    TY_RETURN_IF_ERROR(CurrentWork::CheckWanted());
    Batch& batch = batches[column];
    const T* const values = matrix.values<T>().data();
    Item* end = items.get();
    double total = 0;
    for (int64_t i = 0; i < height; ++i) {
      const T value = values[i * width + column];
      if (std::isnan(value)) {
        ++batch.nan_count;
      } else if constexpr (!kIsWeighted) {
        *end++ = SortKey<T>::Of(value);
      } else if (weights[i] > 0) {
        *end++ = {.lo = std::bit_cast<uint64_t>(weights[i]), .hi = SortKey<T>::Of(value)};
        total += weights[i];
      }
    }
    const int64_t count = batch.level.tag = kIsWeighted || weights[0] > 0 ? end - items.get() : 0;
    if (count == 0) continue;
    if (!kIsWeighted) total = static_cast<double>(count) * weights[0];
    sorter(items.get(), count, hwy::SortAscending());

    Thinner thinner(Allowance(count, epsilon), total);
    double passed = 0;
    for (const Item* next = items.get(); next != end;) {
      // Of the runs of equal values that start within reach, only the last becomes a row.
      const double reach =
          next == items.get() || thinner.limit() < 0 ? -1 : passed + thinner.limit();
      const Item* run = nullptr;
      double below = 0;
      double weight = 0;
      do {
        run = next;
        below = passed;
        for (weight = 0; next != end && KeyOf(*next) == KeyOf(*run); ++next) {
          weight += WeightOf(*next, weights[0]);
        }
        passed += weight;
      } while (next != end && passed <= reach);
      thinner.Add({SortKey<T>::Back(KeyOf(*run)), weight, below, passed});
    }
    TY_ASSIGN_OR_RETURN(batch.level.summary, std::move(thinner).Finish(allocator));
  }
  return batches;
}

template <typename T>
absl::StatusOr<std::vector<Batch>> SummarizeOf(const Tensor& matrix,
                                               absl::Span<const double> weights, double epsilon,
                                               const Allocator& allocator) {
  return weights.size() == 1
             ? SummarizeAs<T, typename SortKey<T>::Bits>(matrix, weights, epsilon, allocator)
             : SummarizeAs<T, hwy::uint128_t>(matrix, weights, epsilon, allocator);
}

// Merging levels whose counts have the same bit width is what bounds the sketch's size. Merging
// small summaries of similar size early cannot break that bound, and in practice keeps the sketch
// far below it.
bool ShouldMerge(const Level& older, const Level& newer, double epsilon) {
  if (Magnitude(older.tag) <= Magnitude(newer.tag)) return true;
  const int64_t older_rows = older.summary.size() / 4;
  const int64_t newer_rows = newer.summary.size() / 4;
  return older_rows <= 4 * newer_rows &&
         static_cast<double>(older_rows + newer_rows) * epsilon <= 16;
}

}  // namespace

absl::StatusOr<std::vector<Batch>> Summarize(const Tensor& values, absl::Span<const double> weights,
                                             double epsilon, const Allocator& allocator) {
  return values.dtype() == DType::kFloat32
             ? SummarizeOf<float>(values, weights, epsilon, allocator)
             : SummarizeOf<double>(values, weights, epsilon, allocator);
}

absl::StatusOr<Restack> Push(const Levels& levels, Level level, double epsilon,
                             const Allocator& allocator) {
  size_t keep = levels.size();
  for (; keep > 0 && ShouldMerge(levels[keep - 1], level, epsilon); --keep) {
    TY_ASSIGN_OR_RETURN(level.summary,
                        Merge<double>(level.summary, levels[keep - 1].summary, allocator));
    level.tag += levels[keep - 1].tag;
  }
  const SummaryRows<double> rows = RowsOf<double>(level.summary);
  TY_ASSIGN_OR_RETURN(const Reservation scratch, allocator.Reserve(Thinner::Bytes(rows.size())));
  Thinner thinner(Allowance(level.tag, epsilon), TotalWeight(rows));
  for (const Row& row : rows) thinner.Add(row);
  TY_ASSIGN_OR_RETURN(level.summary, std::move(thinner).Finish(allocator));
  return Restack{keep, std::move(level)};
}

double Quantile(SummaryRows<double> rows, double probability) {
  if (rows.empty()) return std::numeric_limits<double>::quiet_NaN();
  if (probability == 1) return rows.back().value;
  const double rank = probability * TotalWeight(rows);
  // Each row answers for the ranks up to the middle of the gap above it.
  return std::partition_point(
             rows.begin(), rows.end() - 1,
             [&](const Row& row) { return row.after() + Gap(row, (&row)[1]) / 2 < rank; })
      ->value;
}

double ErrorBound(SummaryRows<double> rows) {
  double widest = 0;
  for (size_t i = 1; i < rows.size(); ++i) widest = std::max(widest, Gap(rows[i - 1], rows[i]));
  return widest == 0 ? 0 : std::min(1.0, widest / 2 / TotalWeight(rows));
}

absl::StatusOr<Tensor> Boundaries(const Tensor& summary, int64_t count,
                                  const Allocator& allocator) {
  const SummaryRows<double> rows = RowsOf<double>(summary);
  std::vector<double> ends;
  for (int64_t bucket = 1; bucket <= count && !rows.empty(); ++bucket) {
    const double end = Quantile(rows, static_cast<double>(bucket) / static_cast<double>(count));
    if (ends.empty() || end > ends.back()) {
      ends.push_back(end);
      continue;
    }
    // A value that fills a bucket gets a bucket to itself. Otherwise a rare value just below would
    // share the heavy value's bucket.
    const auto* heavy = std::ranges::lower_bound(rows, end, {}, &Row::value);
    if (heavy != rows.begin() && (ends.size() == 1 || heavy[-1].value > ends.end()[-2])) {
      ends.insert(ends.end() - 1, heavy[-1].value);
    }
  }
  return Tensor::Vector<double>(ends).Clone(allocator);
}

}  // namespace tensoryard::sketch
