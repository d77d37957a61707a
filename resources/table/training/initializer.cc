#include "resources/table/training/initializer.h"

#include <algorithm>
#include <cmath>
#include <numbers>

namespace tensoryard {
namespace {

// SplitMix64.
uint64_t NextBits(uint64_t& state) {
  uint64_t bits = state += 0x9E3779B97F4A7C15;
  bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9;
  bits = (bits ^ bits >> 27) * 0x94D049BB133111EB;
  return bits ^ bits >> 31;
}

// Strictly between 0 and 1.
double Fraction(uint32_t bits) { return (bits + 0.5) * 0x1p-32; }

// The natural logarithm, good to twelve digits. std::log is avoided because its last bit differs
// between library versions and processors.
double Logarithm(double x) {
  int exponent = 0;
  const double mantissa = std::frexp(x * std::numbers::sqrt2, &exponent) * std::numbers::sqrt2;
  const double ratio = (mantissa - 1) / (mantissa + 1);
  double series = 0;
  for (const double term : {1. / 13, 1. / 11, 1. / 9, 1. / 7, 1. / 5, 1. / 3, 1.}) {
    series = series * (ratio * ratio) + term;
  }
  return 2 * ratio * series + (exponent - 1) * std::numbers::ln2;
}

// Marsaglia's polar method.
void FillNormal(const TableSettings& settings, uint64_t state, absl::Span<float> row) {
  for (size_t filled = 0; filled < row.size();) {
    const uint64_t bits = NextBits(state);
    const double x = 2 * Fraction(bits) - 1;
    const double y = 2 * Fraction(bits >> 32) - 1;
    const double square = x * x + y * y;
    if (square >= 1) continue;
    const double scale = settings.stddev * std::sqrt(-2 * Logarithm(square) / square);
    row[filled++] = settings.mean + x * scale;
    if (filled < row.size()) row[filled++] = settings.mean + y * scale;
  }
}

}  // namespace

void InitializeRow(const TableSettings& settings, uint64_t key_hash, absl::Span<float> row) {
  uint64_t seed = settings.seed;
  uint64_t state = key_hash + NextBits(seed);
  if (settings.initializer == Initializer::kNormal) return FillNormal(settings, state, row);
  if (settings.initializer == Initializer::kConstant) {
    return std::fill(row.begin(), row.end(), settings.value);
  }
  for (float& element : row) {
    element = settings.low + (settings.high - settings.low) * Fraction(NextBits(state));
  }
}

double InitialBound(const TableSettings& settings) {
  constexpr double kMostDeviations = 10;  // FillNormal gives at most 9.4 standard deviations.
  if (settings.initializer == Initializer::kNormal) {
    return std::abs(settings.mean) + kMostDeviations * settings.stddev;
  }
  return std::max({std::abs(settings.value), std::abs(settings.low), std::abs(settings.high)});
}

}  // namespace tensoryard
