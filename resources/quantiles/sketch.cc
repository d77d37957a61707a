#include "resources/quantiles/sketch.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>
#include <memory>
#include <string_view>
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
// wider than a limit. It also keeps the row before a heavy one, where the heavy value's bucket
// starts.
class Thinner {
 public:
  // `widest` is the widest gap allowed, or 0 to keep every row. A row that weighs more is heavy.
  // Gaps are made narrower by `light_share`, the share of the weight that is not in heavy rows. A
  // feature that is mostly zeros so keeps as many of its other values as if it had no zeros.
  Thinner(double widest, double light_share)
      : widest_(widest), limit_(widest > 0 ? widest * std::max(light_share, 0.0) : -1) {}

  // The widest gap that is opened. Negative if every row is kept.
  double limit() const { return limit_; }
  bool IsHeavy(const Row& row) const { return row.weight > widest_; }

  void Add(const Row& row) {
    if (has_candidate_ && (Gap(kept_.back(), row) > limit_ || IsHeavy(row)))
      kept_.push_back(candidate_);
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
  const double widest_;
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
  const double max_rows = std::min(static_cast<double>(height), 12 / epsilon);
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

    const Item* next = items.get();
    double passed = 0;
    const auto take_equal_values = [&]() -> Row {
      const uint64_t key = KeyOf(*next);
      double weight = 0;
      for (; next != end && KeyOf(*next) == key; ++next) weight += WeightOf(*next, weights[0]);
      const double below = std::exchange(passed, passed + weight);
      return {SortKey<T>::Back(key), weight, below, passed};
    };
    const double widest = Allowance(count, epsilon) * total;
    double light = 0;
    while (next != end) {
      if (const double weight = take_equal_values().weight; weight <= widest) light += weight;
    }
    Thinner thinner(widest, light / total);
    next = items.get();
    passed = 0;
    while (next != end) {
      // Of the rows that start within reach, the thinner needs to see only the last two.
      const double reach = next == items.get() ? -1 : passed + thinner.limit();
      Row row = take_equal_values();
      while (next != end && passed <= reach) {
        const Row before = std::exchange(row, take_equal_values());
        if (thinner.IsHeavy(row)) thinner.Add(before);
      }
      thinner.Add(row);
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

absl::StatusOr<Tensor> Thin(const Level& level, double epsilon, const Allocator& allocator) {
  const SummaryRows<double> rows = RowsOf<double>(level.summary);
  TY_ASSIGN_OR_RETURN(const Reservation scratch, allocator.Reserve(Thinner::Bytes(rows.size())));
  const double total = TotalWeight(rows);
  const double widest = Allowance(level.tag, epsilon) * total;
  const auto thin = [&](double light_share) {
    Thinner thinner(widest, light_share);
    for (const Row& row : rows) thinner.Add(row);
    return std::move(thinner).Finish(allocator);
  };
  double light = total;
  for (const Row& row : rows) light -= row.weight > widest ? row.weight : 0;
  TY_ASSIGN_OR_RETURN(Tensor thinned, thin(total > 0 ? light / total : 1));
  // Only the full allowance bounds the size, as values may be heavy here that were light before.
  return light == total || static_cast<double>(thinned.shape()[0]) * epsilon <= 16 ? thinned
                                                                                   : thin(1);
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
  TY_ASSIGN_OR_RETURN(level.summary, Thin(level, epsilon, allocator));
  return Restack{keep, std::move(level)};
}

absl::StatusOr<Levels> Settle(Levels levels, double epsilon, const Allocator& allocator) {
  const auto key = [](const Level& level) {
    const auto* bytes = reinterpret_cast<const char*>(level.summary.data());
    return std::pair(-level.tag, std::string_view(bytes, level.summary.data_bytes()));
  };
  std::ranges::sort(levels, {}, key);
  Levels settled;
  for (Level& level : levels) {
    TY_RETURN_IF_ERROR(CurrentWork::CheckWanted());
    TY_ASSIGN_OR_RETURN(const Restack restack, Push(settled, std::move(level), epsilon, allocator));
    restack.ApplyTo(settled);
  }
  return settled;
}

size_t RowAtRank(SummaryRows<double> rows, double rank) {
  // Each row answers for the ranks up to the middle of the gap above it.
  return std::partition_point(
             rows.begin(), rows.end() - 1,
             [&](const Row& row) { return row.after() + Gap(row, (&row)[1]) / 2 < rank; }) -
         rows.begin();
}

double Quantile(SummaryRows<double> rows, double probability) {
  if (rows.empty()) return std::numeric_limits<double>::quiet_NaN();
  if (probability == 1) return rows.back().value;
  return rows[RowAtRank(rows, probability * TotalWeight(rows))].value;
}

double ErrorBound(SummaryRows<double> rows) {
  double widest = 0;
  for (size_t i = 1; i < rows.size(); ++i) widest = std::max(widest, Gap(rows[i - 1], rows[i]));
  return widest == 0 ? 0 : std::min(1.0, widest / 2 / TotalWeight(rows));
}

}  // namespace tensoryard::sketch
