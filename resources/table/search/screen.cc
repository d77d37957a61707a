// Highway compiles this file once for each instruction set.
#include "resources/table/search/screen.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>

// As in row_optimizers.cc.
#define HWY_DISABLED_TARGETS \
  (HWY_SSSE3 | HWY_AVX3_DL | HWY_SVE | HWY_SVE2 | HWY_SVE_256 | HWY_SVE2_128)
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "resources/table/search/screen.cc"
#include "hwy/foreach_target.h"
// After foreach_target.h.
#include "hwy/highway.h"

HWY_BEFORE_NAMESPACE();
namespace tensoryard::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

using Tag = hn::CappedTag<float, 16>;
constexpr int64_t kTile = Screen::kRowsPerTile;

// With a squared norm in this range, no product overflows or loses digits to underflow.
HWY_INLINE bool IsSafe(double squared_norm) { return squared_norm > 1e-30 && squared_norm < 1e30; }

// A row's estimate for a query is `per_dot * dot + per_norm * query's norm + constant`.
struct Weights {
  float per_dot;
  float per_norm;
  float constant;
};

HWY_INLINE Weights WeightsOf(const Screen::Queries& queries, float squared_norm) {
  if (!IsSafe(squared_norm)) return {0, 0, NAN};
  const float norm = std::sqrt(squared_norm);
  if (queries.metric == Metric::kDot) return {1, queries.error * norm, 0};
  if (queries.metric == Metric::kCosine) return {1 / norm, 2 * queries.error, 0};
  return {2, 2 * queries.error * norm, -squared_norm * (1 - queries.error)};
}

HWY_INLINE float Dot(const float* a, const float* b, int64_t width) {
  const Tag d;
  const int64_t lanes = hn::Lanes(d);
  auto sums = hn::Zero(d);
  int64_t i = 0;
  for (; i + lanes <= width; i += lanes)
    sums = hn::MulAdd(hn::LoadU(d, a + i), hn::LoadU(d, b + i), sums);
  float sum = hn::GetLane(hn::SumOfLanes(d, sums));
  for (; i < width; ++i) sum += a[i] * b[i];
  return sum;
}

void ScreenRowByRow(const Screen::Queries& queries, absl::Span<const float* const> rows,
                    std::vector<Screen::Hit>& hits) {
  const int64_t width = queries.width;
  for (int32_t row = 0; row < std::ssize(rows); ++row) {
    const Weights weights = WeightsOf(queries, Dot(rows[row], rows[row], width));
    for (int32_t query = 0; query < queries.count; ++query) {
      const float dot = Dot(rows[row], queries.elements.data() + query * width, width);
      const float estimate =
          weights.per_dot * dot + weights.per_norm * queries.norms[query] + weights.constant;
      if (!(estimate < queries.bars[query])) hits.push_back({row, query});
    }
  }
}

// Each lane holds a query, and each register the sums of one of a tile's rows.
void ScreenByTiles(const Screen::Queries& queries, absl::Span<const float* const> rows,
                   std::vector<Screen::Hit>& hits) {
  const Tag d;
  const int64_t lanes = hn::Lanes(d);
  for (int64_t first = 0; first < std::ssize(rows); first += kTile) {
    std::array<const float*, kTile> tile;
    std::array<Weights, kTile> weights;
    for (int64_t i = 0; i < kTile; ++i) {
      tile[i] = rows[std::min(first + i, std::ssize(rows) - 1)];
      weights[i] = WeightsOf(queries, Dot(tile[i], tile[i], queries.width));
    }
    for (int64_t query = 0; query < queries.count; query += lanes) {
      hn::Vec<Tag> dots[kTile];
#pragma GCC unroll 8
      for (auto& dot : dots) dot = hn::Zero(d);
      for (int64_t at = 0; at < queries.width; ++at) {
        const auto elements = hn::LoadU(d, queries.elements.data() + at * queries.stride + query);
#pragma GCC unroll 8
        for (int64_t i = 0; i < kTile; ++i)
          dots[i] = hn::MulAdd(hn::Set(d, tile[i][at]), elements, dots[i]);
      }
      const auto norms = hn::LoadU(d, queries.norms.data() + query);
      const auto bars = hn::LoadU(d, queries.bars.data() + query);
#pragma GCC unroll 8
      for (int64_t i = 0; i < kTile; ++i) {
        const auto estimates = hn::MulAdd(
            hn::Set(d, weights[i].per_dot), dots[i],
            hn::MulAdd(hn::Set(d, weights[i].per_norm), norms, hn::Set(d, weights[i].constant)));
        const auto are_below = hn::Lt(estimates, bars);
        if (HWY_LIKELY(hn::AllTrue(d, are_below)) || first + i >= std::ssize(rows)) continue;
        std::array<uint8_t, 8> bits = {};
        hn::StoreMaskBits(d, are_below, bits.data());
        for (int64_t lane = 0; lane < std::min(lanes, queries.count - query); ++lane) {
          if ((bits[lane / 8] >> lane % 8 & 1) == 0)
            hits.push_back({static_cast<int32_t>(first + i), static_cast<int32_t>(query + lane)});
        }
      }
    }
  }
}

}  // namespace tensoryard::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace tensoryard {

HWY_EXPORT(ScreenRowByRow);
HWY_EXPORT(ScreenByTiles);

Screen::Screen(Metric metric, absl::Span<const double> queries, int64_t width) {
  constexpr int64_t kMostLanes = 16;
  constexpr int64_t kLeastToTranspose = 5;
  const int64_t count = std::ssize(queries) / width;
  const bool transposes = count >= kLeastToTranspose;
  const int64_t stride = transposes ? (count + kMostLanes - 1) / kMostLanes * kMostLanes : count;
  // Each of the sum's steps, the casts to float32 and the estimate's own steps err by up to 2^-24.
  queries_ = {.metric = metric,
              .width = width,
              .count = count,
              .error = static_cast<float>(width + 16) * 0x1p-23F,
              .are_transposed = transposes,
              .stride = stride,
              .elements = std::vector<float>(stride * width),
              .norms = std::vector<float>(stride),
              .bars = std::vector<float>(stride, INFINITY)};
  for (int64_t query = 0; query < count; ++query) {
    const absl::Span<const double> elements = queries.subspan(query * width, width);
    const double squared =
        std::inner_product(elements.begin(), elements.end(), elements.begin(), 0.0);
    squared_norms_.push_back(squared);
    queries_.bars[query] = -INFINITY;
    if (!HWY_STATIC_DISPATCH(IsSafe)(squared)) continue;
    const double scale = metric == Metric::kCosine ? 1 / std::sqrt(squared) : 1;
    queries_.norms[query] = static_cast<float>(std::sqrt(squared) * scale);
    for (int64_t at = 0; at < width; ++at) {
      queries_.elements[transposes ? at * stride + query : query * width + at] =
          static_cast<float>(elements[at] * scale);
    }
  }
}

void Screen::SetCutoff(int64_t query, double cutoff) {
  const double squared = squared_norms_[query];
  if (std::isnan(cutoff) || !HWY_STATIC_DISPATCH(IsSafe)(squared)) return;
  // With kL2 the estimate is that of the query's squared norm less the squared distance.
  const double error = queries_.error;
  const double bar = queries_.metric == Metric::kL2
                         ? squared * (1 - error) - cutoff * cutoff * (1 + error)
                         : cutoff;
  queries_.bars[query] = std::nextafter(static_cast<float>(bar), -INFINITY);
}

void Screen::Run(absl::Span<const float* const> rows, std::vector<Hit>& hits) const {
  hits.clear();
  queries_.are_transposed ? HWY_DYNAMIC_DISPATCH(ScreenByTiles)(queries_, rows, hits)
                          : HWY_DYNAMIC_DISPATCH(ScreenRowByRow)(queries_, rows, hits);
}

}  // namespace tensoryard
#endif
