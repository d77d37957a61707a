#include "resources/quantiles/summary.h"

#include <cmath>

namespace tensoryard {
namespace {

// One input of a merge.
template <typename T>
struct Side {
  explicit Side(const Tensor& summary) : rest(RowsOf<T>(summary)), total(TotalWeight(rest)) {}

  const SummaryRow<T>& Pop() {
    const SummaryRow<T>& row = rest.front();
    rest.remove_prefix(1);
    passed = row.after();
    return row;
  }

  // Returns `row`, which is from the other input, with this input's weight added to its rank
  // bounds.
  SummaryRow<T> Surround(const SummaryRow<T>& row) const {
    return {row.value, row.weight, row.lo + passed,
            row.hi + (rest.empty() ? total : rest.front().before())};
  }

  SummaryRows<T> rest;
  T total;
  T passed = 0;
};

}  // namespace

template <typename T>
absl::StatusOr<Tensor> Merge(const Tensor& first, const Tensor& second,
                             const Allocator& allocator) {
  if (second.size() == 0) return first;
  if (first.size() == 0) return second;
  return BuildSummary<T>((first.size() + second.size()) / 4, allocator, [&](SummaryRow<T>* out) {
    Side<T> a(first);
    Side<T> b(second);
    while (!a.rest.empty() || !b.rest.empty()) {
      if (b.rest.empty() || (!a.rest.empty() && a.rest.front().value < b.rest.front().value)) {
        *out++ = b.Surround(a.Pop());
      } else if (a.rest.empty() || b.rest.front().value < a.rest.front().value) {
        *out++ = a.Surround(b.Pop());
      } else {
        const SummaryRow<T>& x = a.Pop();
        const SummaryRow<T>& y = b.Pop();
        *out++ = {x.value, x.weight + y.weight, x.lo + y.lo, x.hi + y.hi};
      }
    }
    return out;
  });
}

template <typename T>
absl::StatusOr<Tensor> MergeAll(const Levels& levels, const Allocator& allocator) {
  TY_ASSIGN_OR_RETURN(Tensor merged, Tensor::Allocate(DTypeOf<T>::kValue, {0, 4}));
  for (auto level = levels.rbegin(); level != levels.rend(); ++level) {
    TY_ASSIGN_OR_RETURN(merged, Merge<T>(merged, level->summary, allocator));
  }
  return merged;
}

template <typename T>
absl::Status CheckSummary(const Tensor& summary) {
  if (summary.dtype() != DTypeOf<T>::kValue || summary.rank() != 2 || summary.shape()[1] != 4) {
    return Invalid("a summary must be %s[n,4], got %s", DTypeName(DTypeOf<T>::kValue),
                   summary.spec());
  }
  const SummaryRows<T> rows = RowsOf<T>(summary);
  for (size_t i = 0; i < rows.size(); ++i) {
    if (!(rows[i].value >= rows[i == 0 ? 0 : i - 1].value)) {
      return Invalid("a summary's values must be in order and not NaN, but row %d has %g", i,
                     rows[i].value);
    }
    for (const T weight : {rows[i].weight, rows[i].lo, rows[i].hi}) {
      if (weight >= 0 && std::isfinite(weight)) continue;
      return Invalid("a summary's weights must be from 0 to what %s holds, but row %d has %g",
                     DTypeName(DTypeOf<T>::kValue), i, weight);
    }
  }
  return absl::OkStatus();
}

template absl::StatusOr<Tensor> Merge<float>(const Tensor&, const Tensor&, const Allocator&);
template absl::StatusOr<Tensor> Merge<double>(const Tensor&, const Tensor&, const Allocator&);
template absl::StatusOr<Tensor> MergeAll<float>(const Levels&, const Allocator&);
template absl::StatusOr<Tensor> MergeAll<double>(const Levels&, const Allocator&);
template absl::Status CheckSummary<float>(const Tensor&);
template absl::Status CheckSummary<double>(const Tensor&);

}  // namespace tensoryard
