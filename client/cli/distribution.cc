#include "client/cli/distribution.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "absl/strings/str_cat.h"
#include "base/text.h"
#include "tensor/status.h"

namespace tensoryard::cli {
namespace {

constexpr size_t kColumns = 32;
constexpr size_t kMaxDrawnFeatures = 200;
// Limits on the quantiles that are requested: for one feature, and for all features together.
constexpr int64_t kMaxSteps = 2000;
constexpr int64_t kMaxQuantiles = 100'000;

std::string Number(double value) {
  if (std::isnan(value)) return "-";
  const bool is_like_a_timestamp = std::abs(value) >= 1e5 && std::abs(value) < 1e15;
  return is_like_a_timestamp ? absl::StrFormat("%.0f", value) : absl::StrFormat("%.5g", value);
}

Json NumbersToJson(absl::Span<const double> values) {
  return ElementsToJson(Tensor::Vector(values));
}

// Counts the finite `values` in kColumns equal ranges from the lowest to the highest. `draw` turns
// each count, given as a share of the largest, into a character.
template <typename Draw>
std::string Plot(std::vector<double> values, Draw draw) {
  std::erase_if(values, [](double value) { return !std::isfinite(value); });
  if (values.empty()) return "";
  const auto [low, high] = std::ranges::minmax(values);
  std::array<double, kColumns> counts = {};
  for (const double value : values) {
    // Halved, so that the widest range does not overflow.
    const double share = high / 2 > low / 2 ? (value / 2 - low / 2) / (high / 2 - low / 2) : 0.5;
    ++counts.at(std::min(static_cast<size_t>(share * kColumns), kColumns - 1));
  }
  std::string bars;
  for (const double count : counts) bars += draw(count / std::ranges::max(counts));
  return absl::StrCat(Number(low), " ", bars, " ", Number(high));
}

std::string Histogram(absl::Span<const double> quantiles) {
  static constexpr std::array kBars = {" ", "▁", "▂", "▃", "▄", "▅", "▆", "▇", "█"};
  // Leave out the outer 0.5% at each end. A heavy tail would squeeze the rest into one column.
  const size_t tail = std::max<size_t>(1, quantiles.size() / 200);
  return Plot({quantiles.begin() + tail, quantiles.end() - tail},
              [](double share) { return kBars.at(static_cast<size_t>(std::ceil(share * 8))); });
}

std::string Ruler(const std::vector<double>& boundaries) {
  return Plot(boundaries, [](double share) { return share > 0 ? "┼" : "─"; });
}

}  // namespace

absl::StatusOr<Distribution> DrawDistribution(const client::QuantileStream& stream) {
  const client::QuantileLayout& layout = stream.layout();
  const int64_t per_feature = kMaxQuantiles / std::max<int64_t>(1, layout.features);
  // A multiple of 4, so that the requested quantiles include the quartiles.
  const int64_t steps = std::clamp<int64_t>(per_feature, 100, kMaxSteps) / 4 * 4;
  std::vector<double> probabilities;
  for (int64_t i = 0; i <= steps; ++i)
    probabilities.push_back(static_cast<double>(i) / static_cast<double>(steps));
  TY_ASSIGN_OR_RETURN(const std::vector<client::FeatureQuantiles> features,
                      stream.Quantiles(probabilities));
  TY_ASSIGN_OR_RETURN(const client::Boundaries boundaries, stream.GetBoundaries());

  Distribution drawn;
  drawn.rows = {
      {"FEATURE", "WEIGHT", "NANS", "MIN", "MEDIAN", "MAX", "ERROR", "BUCKETS", "DISTRIBUTION"}};
  for (size_t i = 0; i < features.size(); ++i) {
    const client::FeatureQuantiles& feature = features[i];
    const std::string name = layout.names.empty() ? absl::StrCat(i) : layout.names[i];
    const auto quartile = [&](int64_t which) { return feature.quantiles[which * steps / 4]; };
    drawn.json.push_back({{"name", name},
                          {"weight", feature.weight},
                          {"count", feature.count},
                          {"nan_count", feature.nan_count},
                          {"error", feature.error},
                          {"quartiles", NumbersToJson({quartile(0), quartile(1), quartile(2),
                                                       quartile(3), quartile(4)})},
                          {"boundaries", NumbersToJson(boundaries[i])}});
    if (i >= kMaxDrawnFeatures) continue;
    drawn.rows.push_back(
        {Printable(name), absl::StrFormat("%.9g", feature.weight), absl::StrCat(feature.nan_count),
         Number(quartile(0)), Number(quartile(2)), Number(quartile(4)),
         absl::StrFormat("%.2g", feature.error), absl::StrCat(boundaries[i].size()),
         feature.weight > 0 ? Histogram(feature.quantiles) : Ruler(boundaries[i])});
  }
  if (features.size() > kMaxDrawnFeatures) {
    drawn.rows.push_back({absl::StrCat("(", features.size() - kMaxDrawnFeatures, " more)")});
  }
  return drawn;
}

}  // namespace tensoryard::cli
