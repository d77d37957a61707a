#include "resources/quantiles/buckets.h"

#include <algorithm>
#include <numeric>
#include <queue>
#include <utility>
#include <vector>

#include "resources/quantiles/sketch.h"

namespace tensoryard {
namespace {

// Neighbouring rows that share buckets: one heavy row, or the light rows between two heavy ones.
struct Stretch {
  size_t begin = 0;
  size_t end = 0;
  double low_rank = 0;
  double weight = 0;
  size_t buckets = 1;
};

// Marks rows as heavy from the heaviest down. Each one makes the remaining buckets lighter, which
// can make the next row heavy too.
std::vector<bool> FindHeavyRows(SummaryRows<double> rows, size_t buckets) {
  std::vector<size_t> order(rows.size());
  std::iota(order.begin(), order.end(), 0);
  const auto heaviest = absl::MakeSpan(order).first(buckets);
  std::ranges::partial_sort(order, order.begin() + std::ssize(heaviest), {},
                            [&](size_t i) { return std::pair(-rows[i].weight, i); });
  std::vector<bool> is_heavy(rows.size());
  double light_weight = TotalWeight(rows);
  size_t light_buckets = buckets;
  size_t stretches = 1;
  for (const size_t i : heaviest) {
    stretches +=
        (i > 0 && !is_heavy[i - 1] ? 1 : 0) + (i + 1 < rows.size() && !is_heavy[i + 1] ? 1 : 0);
    if (stretches > buckets || rows[i].weight * static_cast<double>(light_buckets) < light_weight)
      break;
    is_heavy[i] = true;
    light_weight -= rows[i].weight;
    --light_buckets;
  }
  return is_heavy;
}

std::vector<Stretch> FindStretches(SummaryRows<double> rows, const std::vector<bool>& is_heavy) {
  std::vector<Stretch> stretches;
  for (size_t i = 0; i < rows.size(); ++i) {
    if (i == 0 || is_heavy[i] || is_heavy[i - 1])
      stretches.push_back({.begin = i, .low_rank = i == 0 ? 0 : rows[i - 1].after()});
    Stretch& last = stretches.back();
    last.end = i + 1;
    last.weight = (last.end == rows.size() ? rows[i].hi : rows[i + 1].before()) - last.low_rank;
  }
  return stretches;
}

// Gives each spare bucket to the stretch whose buckets are heaviest, if it has a row to spare.
void ShareBuckets(std::vector<Stretch>& stretches, size_t buckets) {
  std::priority_queue<std::pair<double, size_t>> wanting;
  const auto offer = [&](size_t i) {
    const Stretch& stretch = stretches[i];
    if (stretch.buckets < stretch.end - stretch.begin)
      wanting.emplace(stretch.weight / static_cast<double>(stretch.buckets), i);
  };
  for (size_t i = 0; i < stretches.size(); ++i) offer(i);
  for (size_t given = stretches.size(); given < buckets; ++given) {
    const size_t i = wanting.top().second;
    wanting.pop();
    ++stretches[i].buckets;
    offer(i);
  }
}

}  // namespace

absl::StatusOr<Tensor> BucketBoundaries(const Tensor& summary, int64_t count,
                                        const Allocator& allocator) {
  const SummaryRows<double> rows = RowsOf<double>(summary);
  const size_t buckets = std::min<size_t>(count, rows.size());
  TY_ASSIGN_OR_RETURN(const Reservation scratch, allocator.Reserve(rows.size() * sizeof(size_t) +
                                                                   buckets * 2 * sizeof(Stretch)));
  std::vector<Stretch> stretches = FindStretches(rows, FindHeavyRows(rows, buckets));
  ShareBuckets(stretches, buckets);

  std::vector<double> ends;
  for (const Stretch& stretch : stretches) {
    size_t first_free = stretch.begin;
    for (size_t bucket = 1; bucket < stretch.buckets; ++bucket) {
      const double share = static_cast<double>(bucket) / static_cast<double>(stretch.buckets);
      // This bucket and each one after it must get a row.
      const size_t last =
          std::clamp(sketch::RowAtRank(rows, stretch.low_rank + share * stretch.weight), first_free,
                     stretch.end - 1 - (stretch.buckets - bucket));
      ends.push_back(rows[last].value);
      first_free = last + 1;
    }
    ends.push_back(rows[stretch.end - 1].value);
  }
  // TensorFlow's summaries may have a value in several rows.
  ends.erase(std::ranges::unique(ends).begin(), ends.end());
  return Tensor::Vector<double>(ends).Clone(allocator);
}

}  // namespace tensoryard
