#include "resources/table/search/top_k.h"

#include <algorithm>
#include <atomic>
#include <cmath>
#include <type_traits>
#include <utility>

#include "base/thread_pool.h"
#include "resources/table/quantization.h"
#include "resources/table/search/screen.h"

namespace tensoryard {
namespace {

// How many products one hold of the table's lock computes, unless a few rows alone take more.
constexpr int64_t kProductsPerPart = 2 << 20;
constexpr int64_t kRowsPerScreening = 64;

// Sums in `Sum`. Only with float64 values can the squares leave a double's range, and then this
// sums again in long double.
template <typename Sum = double, typename Element>
double ExactScore(Metric metric, const Element* row, absl::Span<const double> query) {
  Sum sum = 0;
  Sum row_squared = 0;
  Sum query_squared = 0;
  for (size_t i = 0; i < query.size(); ++i) {
    const Sum element = row[i];
    const Sum other = query[i];
    sum += metric == Metric::kL2 ? (element - other) * (element - other) : element * other;
    row_squared += element * element;
    query_squared += other * other;
  }
  if (std::is_same_v<Sum, double> && !(std::isnormal(row_squared) && std::isnormal(query_squared)))
    return ExactScore<long double>(metric, row, query);
  if (metric != Metric::kCosine) return metric == Metric::kL2 ? std::sqrt(sum) : sum;
  const Sum norms = std::sqrt(row_squared) * std::sqrt(query_squared);
  return norms == 0 ? 0 : sum / norms;
}

// One thread's share of a search.
class Searcher {
 public:
  Searcher(const TableSpec& spec, Metric metric, absl::Span<const double> queries,
           const HashSlotSet* hash_slots, Neighbours& best)
      : spec_(spec),
        width_(spec.value_width()),
        metric_(metric),
        queries_(queries),
        hash_slots_(hash_slots),
        screen_(metric, queries, width_),
        best_(best) {}

  // The memory that one takes, beside its Neighbours.
  static int64_t BytesFor(int64_t query_count, int64_t width) {
    return (query_count + 16) * (width * sizeof(float) + RowsAtOnce(width) * sizeof(Screen::Hit)) +
           RowsAtOnce(width) * width * sizeof(float);
  }

  absl::Status Visit(RowStore::Sweep::Pointers keys, RowStore::Sweep::Pointers values) {
    const size_t step = RowsAtOnce(width_);
    for (size_t first = 0; first < keys.size(); first += step) {
      Widen(values.subspan(first, step));
      screen_.Run(rows_, hits_);
      if (!hits_.empty()) TY_RETURN_IF_ERROR(CurrentWork::CheckWanted());
      for (const auto [row, query] : hits_) {
        const std::byte* key = keys[first + row];
        if (hash_slots_ && !(*hash_slots_)[HashSlotOfKey(spec_.key_dtype, key, spec_.key_width())])
          continue;
        const absl::Span<const double> elements = queries_.subspan(query * width_, width_);
        const double score =
            spec_.value_dtype == DType::kFloat64
                ? ExactScore(metric_, reinterpret_cast<const double*>(values[first + row]),
                             elements)
                : ExactScore(metric_, rows_[row], elements);
        TY_RETURN_IF_ERROR(best_.Add(query, score, key));
        screen_.SetCutoff(query, best_.Cutoff(query));
      }
    }
    return absl::OkStatus();
  }

 private:
  static int64_t RowsAtOnce(int64_t width) {
    return std::clamp<int64_t>((64 << 10) / width, 1, kRowsPerScreening);
  }

  // Points `rows_` to `values` as float32.
  void Widen(RowStore::Sweep::Pointers values) {
    const bool is_float32 = spec_.value_dtype == DType::kFloat32 && !spec_.is_quantized();
    rows_.resize(values.size());
    wide_.resize(is_float32 ? 0 : values.size() * width_);
    for (size_t i = 0; i < values.size(); ++i) {
      if (is_float32) {
        rows_[i] = reinterpret_cast<const float*>(values[i]);
        continue;
      }
      float* const to = wide_.data() + i * width_;
      if (spec_.value_dtype == DType::kFloat64) {
        std::copy_n(reinterpret_cast<const double*>(values[i]), width_, to);
      } else {
        WidenRow(spec_, values[i], width_, to);
      }
      rows_[i] = to;
    }
  }

  const TableSpec& spec_;
  const int64_t width_;
  const Metric metric_;
  const absl::Span<const double> queries_;
  const HashSlotSet* const hash_slots_;
  Screen screen_;
  Neighbours& best_;
  std::vector<const float*> rows_;
  std::vector<float> wide_;
  std::vector<Screen::Hit> hits_;
};

// Returns the batch shape of `queries`.
absl::StatusOr<Shape> CheckSearch(const TableSpec& spec, const Tensor& queries, int64_t k) {
  if ((!HasRowKernels(spec.value_dtype) && spec.value_dtype != DType::kFloat64) ||
      spec.value_width() == 0) {
    return Invalid("top_k needs rows of one or more floats, but they are %s",
                   SpecString(spec.value_dtype, spec.value_shape));
  }
  if (k < 1) return Invalid("k must be at least 1, got %d", k);
  const Dims shape = queries.shape();
  const size_t row_rank = spec.value_shape.size();
  if ((queries.dtype() != DType::kFloat32 && queries.dtype() != DType::kFloat64) ||
      shape.size() < row_rank || shape.last(row_rank) != Dims(spec.value_shape)) {
    return Invalid("queries must be float32 or float64 rows of shape %s, got %s",
                   ShapeString(spec.value_shape), queries.spec());
  }
  return ToShape(shape.first(shape.size() - row_rank));
}

absl::StatusOr<Tensor> FiniteDoubles(const Tensor& queries, int64_t width,
                                     const Allocator& allocator) {
  Tensor doubles = queries;
  if (queries.dtype() == DType::kFloat32) {
    TY_ASSIGN_OR_RETURN(doubles, Tensor::Allocate(DType::kFloat64, queries.shape(), allocator));
    std::ranges::copy(queries.values<float>(), doubles.mutable_values<double>().begin());
  }
  const absl::Span<const double> all = doubles.values<double>();
  const auto* const bad = std::ranges::find_if_not(all, [](double x) { return std::isfinite(x); });
  if (bad == all.end()) return doubles;
  return Invalid("queries must be finite, but number %d has %g", (bad - all.begin()) / width, *bad);
}

absl::StatusOr<TopRows> Search(const Table& table, const Tensor& given, int64_t k, Metric metric,
                               const HashSlotSet* hash_slots, const Allocator& for_reply) {
  const TableSpec& spec = table.spec();
  const Allocator allocator = for_reply.ForTemporaries();
  TY_ASSIGN_OR_RETURN(const Shape batch, CheckSearch(spec, given, k));
  const int64_t width = spec.value_width();
  TY_ASSIGN_OR_RETURN(const Tensor queries, FiniteDoubles(given, width, allocator));
  std::shared_ptr<const RowStore> store;
  RowStore::Sweep sweep;
  {
    const ReaderLock lock(table.mutex());
    store = table.shared_store();
    k = std::min(k, store->size());
    if (queries.size() > 0)
      sweep = store->StartSweep(std::clamp<int64_t>(kProductsPerPart / queries.size(), 8, 1024));
  }
  const int64_t reply_bytes = SaturatingProduct(NumElements(batch), k * 2 * sizeof(float));
  if (reply_bytes > for_reply.max_reply_bytes)
    return MessageTooLarge("reply", reply_bytes, for_reply.max_reply_bytes);
  const Neighbours::Layout layout = {
      batch,          k,
      metric,         spec.key_dtype,
      spec.key_shape, spec.value_dtype == DType::kFloat64 ? DType::kFloat64 : DType::kFloat32};

  std::atomic<int64_t> next_part = 0;
  const auto search = [&]() -> absl::StatusOr<Neighbours> {
    TY_ASSIGN_OR_RETURN(Neighbours best, Neighbours::Create(layout, allocator));
    TY_ASSIGN_OR_RETURN(const Reservation memory,
                        allocator.Reserve(Searcher::BytesFor(NumElements(batch), width)));
    Searcher searcher(spec, metric, queries.values<double>(), hash_slots, best);
    const auto visit = std::bind_front(&Searcher::Visit, &searcher);
    for (int64_t part = next_part++; part < sweep.part_count; part = next_part++) {
      TY_RETURN_IF_ERROR(CurrentWork::CheckWanted());
      std::optional<ReaderLock> lock;
      if (!store->is_tiered()) lock.emplace(table.mutex());
      TY_RETURN_IF_ERROR(sweep.read(part, allocator, visit));
    }
    return best;
  };
  std::vector<std::optional<absl::StatusOr<Neighbours>>> shares(
      ThreadPool::IsInLongTask() ? MachineThreadCount() : 1);
  std::atomic<bool> has_begun = false;
  ThreadPool::ForEach(shares.size(), [&](size_t i) {
    if (has_begun.exchange(true) && next_part >= sweep.part_count) return;
    if (!shares[i].emplace(search()).ok()) next_part = sweep.part_count;
  });
  std::optional<Neighbours> best;
  for (auto& share : shares) {
    if (!share) continue;
    TY_ASSIGN_OR_RETURN(Neighbours found, *std::move(share));
    best ? best->Absorb(std::move(found)) : void(best = std::move(found));
  }
  return std::move(best).value().Finish(for_reply);
}

}  // namespace

int64_t CostOfSearch(const Table& table, const Tensor& queries) {
  return table.CostOfScan(SaturatingProduct(table.size() + 1, queries.HeldBytes() + 64));
}

absl::StatusOr<TopRows> FindTopRows(const Table& table, const Tensor& queries, int64_t k,
                                    Metric metric, const HashSlotSet* hash_slots,
                                    const Allocator& allocator) {
  {
    const ReaderLock lock(table.mutex());
    TY_RETURN_IF_ERROR(table.CheckFilled(absl::StatusCode::kFailedPrecondition));
  }
  return table.Named(Search(table, queries, k, metric, hash_slots, allocator));
}

}  // namespace tensoryard
