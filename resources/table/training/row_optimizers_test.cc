#include "resources/table/training/row_optimizers.h"

#include <bit>
#include <cmath>
#include <numeric>
#include <random>

#include "tensor/dispatch.h"
#include "tensor/testing.h"

namespace tensoryard {
namespace {

std::vector<uint32_t> Bits(const std::vector<float>& values) {
  std::vector<uint32_t> bits;
  for (const float value : values)
    bits.push_back(std::isnan(value) ? 1 : std::bit_cast<uint32_t>(value));
  return bits;
}

template <typename Half>
void ExpectEigensConversions(const RowKernels& kernels) {
  constexpr DType kDType = DTypeOf<Half>::kValue;
  std::vector<uint16_t> halves(1 << 16);
  std::iota(halves.begin(), halves.end(), 0);
  const auto widen = [&] {
    std::vector<float> wide(halves.size());
    kernels.widen(kDType, reinterpret_cast<const std::byte*>(halves.data()), std::ssize(halves),
                  wide.data());
    return wide;
  };
  std::vector<float> expected;
  for (const uint16_t bits : halves) expected.push_back(Eigen::numext::bit_cast<Half>(bits));
  ASSERT_TRUE(Bits(widen()) == Bits(expected));

  // Ties between neighbours, and the floats on both sides of them.
  std::vector<float> inputs = {OverflowBound(kDType),
                               std::nextafter(OverflowBound(kDType), 0.F),
                               -INFINITY,
                               NAN,
                               3e38,
                               1e-40,
                               -0.F};
  for (size_t i = 0; i + 1 < expected.size(); i += 5) {
    const float tie = expected[i] / 2 + expected[i + 1] / 2;
    inputs.insert(inputs.end(), {tie, std::nextafter(tie, 0.F), std::nextafter(tie, 2 * tie)});
  }
  halves.resize(inputs.size());
  kernels.narrow(kDType, inputs.data(), std::ssize(inputs),
                 reinterpret_cast<std::byte*>(halves.data()));
  for (float& input : inputs) input = Half(input);
  EXPECT_TRUE(Bits(widen()) == Bits(inputs));
  EXPECT_TRUE(std::isinf(inputs[0]) && std::isfinite(inputs[1]));
}

TEST(RowKernelsTest, ConvertAsEigenDoes) {
  for (const auto& [name, kernels] : AllRowKernels()) {
    SCOPED_TRACE(name);
    ExpectEigensConversions<Float16>(kernels);
    ExpectEigensConversions<Bfloat16>(kernels);
  }
}

TEST(RowKernelsTest, RoundStochasticallyToANeighbourWithoutBiasOnEveryInstructionSet) {
  const auto all = AllRowKernels();
  constexpr uint32_t kSteps = 2000;
  const std::vector<float> values = {0,     1,      -1.0001, 0.3,   1e-6, -3e-8, 6.2e-5,
                                     777.7, -65000, 2.7,     5e-5,  1e-3, 9.99,  123.4,
                                     -0.6,  4097,   33.3,    0.011, 1.5};
  for (const DType dtype : {DType::kFloat16, DType::kBfloat16}) {
    std::vector<double> sums(values.size());
    for (uint32_t step = 0; step < kSteps; ++step) {
      const auto round = [&](const RowKernels& kernels) {
        std::vector<float> rounded = values;
        kernels.round_stochastically(dtype, 7, step, std::ssize(rounded), rounded.data());
        return rounded;
      };
      const std::vector<float> rounded = round(all.front().second);
      for (const auto& [name, kernels] : all)
        ASSERT_EQ(Bits(round(kernels)), Bits(rounded)) << name;
      for (size_t i = 0; i < values.size(); ++i) {
        ASSERT_EQ(rounded[i], dtype == DType::kFloat16 ? float{Float16(rounded[i])}
                                                       : float{Bfloat16(rounded[i])});
        ASSERT_NEAR(rounded[i], values[i], std::abs(values[i]) / 128 + 6e-8);
        sums[i] += rounded[i];
      }
    }
    for (size_t i = 0; i < values.size(); ++i)
      EXPECT_NEAR(sums[i] / kSteps, values[i], std::abs(values[i]) * 2e-5 + 2e-10);
  }
}

TEST(RowKernelsTest, FindABadNumberInAnyPlace) {
  for (const auto& [name, kernels] : AllRowKernels()) {
    for (const float bad : {NAN, -INFINITY, 2.F}) {
      for (size_t place = 0; place < 23; ++place) {
        std::vector<float> values(23, -1.5);
        values[place] = bad;
        EXPECT_FALSE(kernels.all_below(values.data(), 23, 2)) << name << " " << place;
        EXPECT_TRUE(kernels.all_below(values.data(), place, 2)) << name << " " << place;
      }
    }
  }
}

TEST(RowKernelsTest, StepToTheSameBitsOnEveryInstructionSet) {
  const auto all = AllRowKernels();
  ASSERT_GE(all.size(), 2);
  using enum RowOptimizer;
  for (const RowOptimizer optimizer : {kSgd, kAdagrad, kRowwiseAdagrad, kAdam, kFtrl}) {
    const TableSettings settings = {.optimizer = optimizer, .momentum = 0.9, .l1 = 0.5, .l2 = 0.1};
    for (const int64_t width : {1, 3, 4, 15, 16, 17, 45, 64}) {
      const auto train = [&](const RowKernels& kernels) {
        const OptimizerSlotLayout layout = OptimizerSlotsFor(settings, width);
        std::vector<float> row(width, 0.5), slots(layout.width), gradient(width);
        layout.Start(slots.data());
        std::mt19937 random(width);
        for (int step = 0; step < 10; ++step) {
          for (float& element : gradient) element = std::normal_distribution<float>()(random);
          kernels.step(settings, 0.1, width,
                       {gradient.data(), row.data(), slots.data(), row.data(), slots.data()});
          kernels.add_scaled(gradient.data(), 0.01, width, row.data());
        }
        row.insert(row.end(), slots.begin(), slots.end());
        return Bits(row);
      };
      for (const auto& [name, kernels] : all) {
        EXPECT_EQ(train(kernels), train(all.front().second)) << name << ", width " << width;
      }
    }
  }
}

}  // namespace
}  // namespace tensoryard
