// Highway compiles this file once for each instruction set. No multiply is fused with an add, and
// sums have a fixed order, so that results do not depend on the instruction set.
#include "resources/table/training/row_optimizers.h"

#include <array>
#include <cmath>
#include <cstring>

// The targets next to these are about as fast, and each target costs seconds to compile.
#define HWY_DISABLED_TARGETS (HWY_SSSE3 | HWY_AVX3_DL | HWY_SVE2 | HWY_SVE_256 | HWY_SVE2_128)
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "resources/table/training/row_optimizers.cc"
#include "hwy/foreach_target.h"
// After foreach_target.h.
#include "hwy/highway.h"

HWY_BEFORE_NAMESPACE();
namespace tensoryard::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

constexpr int64_t kMaxLanes = 16;

template <bool kVectors>
struct Kernels {
  // Calls `body(tag, i)` for runs of elements, from `i` on and as many as the tag has lanes.
  template <typename Body>
  static HWY_INLINE void ForLanes(int64_t count, Body body) {
    int64_t i = 0;
    const auto run = [&](auto tag) HWY_ATTR {
      for (const int64_t lanes = hn::Lanes(tag); i + lanes <= count; i += lanes) body(tag, i);
    };
    if constexpr (kVectors) {
      run(hn::CappedTag<float, kMaxLanes>());
      run(hn::CappedTag<float, 4>());
    }
    run(hn::CappedTag<float, 1>());
  }

  static void Dequantize(const std::byte* row, int64_t count, float* to) {
    std::array<float, 2> scale_and_offset = {};
    std::memcpy(scale_and_offset.data(), row + count, sizeof(scale_and_offset));
    ForLanes(count, [=](auto d, int64_t i) HWY_ATTR {
      const auto bytes =
          hn::LoadU(hn::Rebind<uint8_t, decltype(d)>(), reinterpret_cast<const uint8_t*>(row) + i);
      const auto steps = hn::ConvertTo(d, hn::PromoteTo(hn::RebindToSigned<decltype(d)>(), bytes));
      const auto scaled = hn::Mul(steps, hn::Set(d, scale_and_offset[0]));
      hn::StoreU(hn::Add(scaled, hn::Set(d, scale_and_offset[1])), d, to + i);
    });
  }

  // Highway's own conversions round in different ways on different processors.
  static void Widen(DType dtype, const std::byte* from, int64_t count, float* to) {
    const auto load = [from](auto d, int64_t i) HWY_ATTR {
      return hn::PromoteTo(hn::RebindToSigned<decltype(d)>(),
                           hn::LoadU(hn::Rebind<uint16_t, decltype(d)>(),
                                     reinterpret_cast<const uint16_t*>(from) + i));
    };
    if (dtype == DType::kBfloat16) {
      return ForLanes(count, [=](auto d, int64_t i) HWY_ATTR {
        hn::StoreU(hn::BitCast(d, hn::ShiftLeft<16>(load(d, i))), d, to + i);
      });
    }
    ForLanes(count, [=](auto d, int64_t i) HWY_ATTR {
      const hn::RebindToSigned<decltype(d)> di;
      const auto half = load(d, i);
      const auto magnitude = hn::And(half, hn::Set(di, 0x7FFF));
      const auto rebias =
          hn::IfThenElse(hn::Lt(magnitude, hn::Set(di, 0x7C00)), hn::Set(di, (127 - 15) << 23),
                         hn::Set(di, (255 - 31) << 23));
      const auto subnormal = hn::Mul(hn::ConvertTo(d, magnitude), hn::Set(d, 0x1p-24F));
      const auto bits =
          hn::IfThenElse(hn::Lt(magnitude, hn::Set(di, 0x400)), hn::BitCast(di, subnormal),
                         hn::Add(hn::ShiftLeft<13>(magnitude), rebias));
      const auto sign = hn::ShiftLeft<16>(hn::Xor(half, magnitude));
      hn::StoreU(hn::BitCast(d, hn::Or(bits, sign)), d, to + i);
    });
  }

  // `round` turns the bits of a magnitude, infinity at most, into those of the narrow type.
  template <typename Round>
  static HWY_INLINE void NarrowWith(const float* from, int64_t count, std::byte* to, Round round) {
    ForLanes(count, [=](auto d, int64_t i) HWY_ATTR {
      const hn::RebindToSigned<decltype(d)> di;
      const hn::Rebind<uint16_t, decltype(d)> d16;
      const auto bits = hn::BitCast(di, hn::LoadU(d, from + i));
      const auto magnitude = hn::And(bits, hn::Set(di, 0x7FFFFFFF));
      const auto infinity = hn::Set(di, 0x7F800000);
      const auto rounded = hn::IfThenElse(hn::Gt(magnitude, infinity), hn::Set(di, 0x7FFF),
                                          round(di, hn::Min(magnitude, infinity)));
      const auto sign = hn::And(hn::ShiftRight<16>(bits), hn::Set(di, 0x8000));
      hn::StoreU(hn::DemoteTo(d16, hn::Or(rounded, sign)), d16,
                 reinterpret_cast<uint16_t*>(to) + i);
    });
  }

  template <int kBits, typename D, typename V>
  static HWY_INLINE V ShiftRoundingToEven(D d, V bits) {
    const V odd = hn::And(hn::ShiftRight<kBits>(bits), hn::Set(d, 1));
    return hn::ShiftRight<kBits>(hn::Add(hn::Add(bits, odd), hn::Set(d, (1 << (kBits - 1)) - 1)));
  }

  static void Narrow(DType dtype, const float* from, int64_t count, std::byte* to) {
    if (dtype == DType::kBfloat16) {
      return NarrowWith(from, count, to, [](auto di, auto bits) HWY_ATTR {
        return ShiftRoundingToEven<16>(di, bits);
      });
    }
    NarrowWith(from, count, to, [](auto di, auto bits) HWY_ATTR {
      const hn::RebindToFloat<decltype(di)> d;
      const auto normal = ShiftRoundingToEven<13>(di, hn::Sub(bits, hn::Set(di, (127 - 15) << 23)));
      // Adding 0.5 rounds to a subnormal float16: the sum's last bit is worth the smallest float16.
      const auto half = hn::Set(d, 0.5F);
      const auto subnormal =
          hn::Sub(hn::BitCast(di, hn::Add(hn::BitCast(d, bits), half)), hn::BitCast(di, half));
      return hn::IfThenElse(hn::Lt(bits, hn::Set(di, (127 - 14) << 23)), subnormal,
                            hn::Min(normal, hn::Set(di, 0x7C00)));
    });
  }

  // Each position has its own random number, which every step advances by the golden ratio. That
  // spreads a position's numbers more evenly than fresh ones, so its errors cancel sooner.
  template <typename D>
  static HWY_INLINE auto RandomBits(D du, uint32_t seed, uint32_t step, int64_t position) {
    constexpr uint32_t kGoldenRatio = 0x9E3779B9;
    auto bits = hn::Mul(hn::Iota(du, static_cast<uint32_t>(position)), hn::Set(du, kGoldenRatio));
    bits = hn::Add(bits, hn::Set(du, seed));
    bits = hn::Mul(hn::Xor(bits, hn::ShiftRight<16>(bits)), hn::Set(du, 0x85EBCA6B));
    bits = hn::Mul(hn::Xor(bits, hn::ShiftRight<13>(bits)), hn::Set(du, 0xC2B2AE35));
    return hn::Add(hn::Xor(bits, hn::ShiftRight<16>(bits)), hn::Set(du, step * kGoldenRatio));
  }

  static void RoundStochastically(DType dtype, uint32_t seed, uint32_t step, int64_t count,
                                  float* values) {
    const bool is_half = dtype == DType::kFloat16;
    const int lost_bits = is_half ? 13 : 16;
    const float largest = is_half ? 65504.0F : 0x1.FEp127F;
    ForLanes(count, [=](auto d, int64_t i) HWY_ATTR {
      const hn::RebindToUnsigned<decltype(d)> du;
      const auto value = hn::LoadU(d, values + i);
      const auto magnitude = hn::Abs(value);
      // Subnormal float16 are as far apart as those just above 2^-14, so they are rounded there.
      const auto smallest_normal = hn::Set(d, is_half ? 0x1p-14F : 0);
      const auto lift = hn::IfThenElseZero(hn::Lt(magnitude, smallest_normal), smallest_normal);
      const auto noise = hn::ShiftRightSame(RandomBits(du, seed, step, i), 32 - lost_bits);
      const auto noisy = hn::Add(hn::BitCast(du, hn::Add(magnitude, lift)), noise);
      const auto cut = hn::BitCast(d, hn::And(noisy, hn::Set(du, ~0U << lost_bits)));
      const auto rounded = hn::CopySignToAbs(hn::Sub(cut, lift), value);
      // A value that is too large stays, for the caller to refuse or to round to the largest.
      hn::StoreU(hn::IfThenElse(hn::Le(magnitude, hn::Set(d, largest)), rounded, value), d,
                 values + i);
    });
  }

  static bool AllBelow(const float* values, int64_t count, float bound) {
    bool all = true;
    ForLanes(count, [=, &all](auto d, int64_t i) HWY_ATTR {
      all &= hn::AllTrue(d, hn::Lt(hn::Abs(hn::LoadU(d, values + i)), hn::Set(d, bound)));
    });
    return all;
  }

  static void AddScaledTo(const float* base, const float* values, float scale, int64_t count,
                          float* sums) {
    ForLanes(count, [=](auto d, int64_t i) HWY_ATTR {
      const auto scaled = hn::Mul(hn::LoadU(d, values + i), hn::Set(d, scale));
      hn::StoreU(hn::Add(hn::LoadU(d, base + i), scaled), d, sums + i);
    });
  }

  static void AddScaled(const float* values, float scale, int64_t count, float* sums) {
    AddScaledTo(sums, values, scale, count, sums);
  }

  static void Sgd(const TableSettings& settings, float rate, int64_t width, RowStep step) {
    if (settings.momentum > 0) {
      AddScaledTo(step.gradient, step.slots, settings.momentum, width, step.new_slots);
      step.gradient = step.new_slots;
    }
    AddScaledTo(step.row, step.gradient, -rate, width, step.new_row);
  }

  static void Adagrad(const TableSettings& settings, float rate, int64_t width, RowStep step) {
    const float epsilon = settings.epsilon;
    ForLanes(width, [=](auto d, int64_t i) HWY_ATTR {
      const auto g = hn::LoadU(d, step.gradient + i);
      const auto sum = hn::Add(hn::LoadU(d, step.slots + i), hn::Mul(g, g));
      const auto move =
          hn::Div(hn::Mul(hn::Set(d, rate), g), hn::Add(hn::Sqrt(sum), hn::Set(d, epsilon)));
      hn::StoreU(sum, d, step.new_slots + i);
      hn::StoreU(hn::Sub(hn::LoadU(d, step.row + i), move), d, step.new_row + i);
    });
  }

  static void RowwiseAdagrad(const TableSettings& settings, float rate, int64_t width,
                             RowStep step) {
    std::array<float, kMaxLanes> squares;
    const int64_t whole = width - width % kMaxLanes;
    ForLanes(kMaxLanes, [&](auto d, int64_t i) HWY_ATTR {
      auto sum = hn::Zero(d);
      for (int64_t at = i; at < whole; at += kMaxLanes) {
        const auto g = hn::LoadU(d, step.gradient + at);
        sum = hn::Add(sum, hn::Mul(g, g));
      }
      hn::StoreU(sum, d, &squares[i]);
    });
    for (int64_t at = whole; at < width; ++at)
      squares[at - whole] += step.gradient[at] * step.gradient[at];
    const auto column = [&](size_t i) {
      return (squares[i] + squares[i + 4]) + (squares[i + 8] + squares[i + 12]);
    };
    const float sum = step.slots[0] + ((column(0) + column(1)) + (column(2) + column(3))) / width;
    step.new_slots[0] = sum;
    const float scale = -rate / (std::sqrt(sum) + static_cast<float>(settings.epsilon));
    AddScaledTo(step.row, step.gradient, scale, width, step.new_row);
  }

  static void Adam(const TableSettings& settings, float rate, int64_t width, RowStep step) {
    const float gain1 = 1 - settings.beta1;
    const float gain2 = 1 - settings.beta2;
    const float epsilon = settings.epsilon;
    // The bias corrections 1 - beta^t are kept as moving averages of the constant 1, which needs
    // neither a step count nor a power.
    const float bias1 = step.slots[2 * width] + gain1 * (1 - step.slots[2 * width]);
    const float bias2 = step.slots[2 * width + 1] + gain2 * (1 - step.slots[2 * width + 1]);
    step.new_slots[2 * width] = bias1;
    step.new_slots[2 * width + 1] = bias2;
    const float scale1 = rate / bias1;
    const float scale2 = 1 / bias2;
    ForLanes(width, [=](auto d, int64_t i) HWY_ATTR {
      const auto g = hn::LoadU(d, step.gradient + i);
      auto m = hn::LoadU(d, step.slots + i);
      auto v = hn::LoadU(d, step.slots + width + i);
      m = hn::Add(m, hn::Mul(hn::Set(d, gain1), hn::Sub(g, m)));
      v = hn::Add(v, hn::Mul(hn::Set(d, gain2), hn::Sub(hn::Mul(g, g), v)));
      const auto spread = hn::Add(hn::Sqrt(hn::Mul(v, hn::Set(d, scale2))), hn::Set(d, epsilon));
      const auto move = hn::Div(hn::Mul(m, hn::Set(d, scale1)), spread);
      hn::StoreU(m, d, step.new_slots + i);
      hn::StoreU(v, d, step.new_slots + width + i);
      hn::StoreU(hn::Sub(hn::LoadU(d, step.row + i), move), d, step.new_row + i);
    });
  }

  // FTRL computes the row from `z`, the sum of squares and the rate. If they do not give the
  // present row, as after an insert or a change of the rate, `z` is first set so that they do.
  static void Ftrl(const TableSettings& settings, float rate, int64_t width, RowStep step) {
    constexpr float kLeastRate = 1e-20;  // The formula divides by the rate.
    const bool moves = rate >= kLeastRate;
    const float l1 = settings.l1;
    const float per_rate = moves ? 1 / rate : 0;
    const float damping = moves ? settings.beta / rate + 2 * settings.l2 : 0;
    ForLanes(width, [=](auto d, int64_t i) HWY_ATTR {
      const auto limit = hn::Set(d, l1);
      const auto divisor_of = [=](auto root) HWY_ATTR {
        return hn::Add(hn::Mul(root, hn::Set(d, per_rate)), hn::Set(d, damping));
      };
      const auto row_of = [=](auto z, auto divisor) HWY_ATTR {
        const auto row = hn::Div(hn::Sub(hn::CopySignToAbs(limit, z), z), divisor);
        return hn::IfThenZeroElse(hn::Le(hn::Abs(z), limit), row);
      };
      const auto old_row = hn::LoadU(d, step.row + i);
      const auto old_sum = hn::LoadU(d, step.slots + i);
      const auto old_root = hn::Sqrt(old_sum);
      auto z = hn::LoadU(d, step.slots + width + i);
      if (moves && !step.is_initial) {
        const auto divisor = divisor_of(old_root);
        const auto fitted = hn::IfThenElse(
            hn::Eq(old_row, hn::Zero(d)), hn::CopySignToAbs(limit, z),
            hn::Neg(hn::Add(hn::Mul(old_row, divisor), hn::CopySignToAbs(limit, old_row))));
        z = hn::IfThenElse(hn::Eq(row_of(z, divisor), old_row), z, fitted);
      }
      const auto g = hn::LoadU(d, step.gradient + i);
      const auto sum = hn::Add(old_sum, hn::Mul(g, g));
      const auto root = hn::Sqrt(sum);
      const auto sigma = hn::Mul(hn::Sub(root, old_root), hn::Set(d, per_rate));
      if (moves) z = hn::Add(z, hn::Sub(g, hn::Mul(sigma, old_row)));
      const auto divisor = divisor_of(root);
      hn::StoreU(sum, d, step.new_slots + i);
      hn::StoreU(z, d, step.new_slots + width + i);
      hn::StoreU(hn::IfThenElse(hn::Eq(divisor, hn::Zero(d)), old_row, row_of(z, divisor)), d,
                 step.new_row + i);
    });
  }

  static void Step(const TableSettings& settings, float rate, int64_t width, const RowStep& step) {
    switch (settings.optimizer) {
      case RowOptimizer::kSgd:
        return Sgd(settings, rate, width, step);
      case RowOptimizer::kAdagrad:
        return Adagrad(settings, rate, width, step);
      case RowOptimizer::kRowwiseAdagrad:
        return RowwiseAdagrad(settings, rate, width, step);
      case RowOptimizer::kAdam:
        return Adam(settings, rate, width, step);
      case RowOptimizer::kFtrl:
        return Ftrl(settings, rate, width, step);
      case RowOptimizer::kNone:
        break;
    }
  }

  static RowKernels All() {
    return {Widen, Dequantize, Narrow, RoundStochastically, AllBelow, AddScaled, Step};
  }
};

RowKernels VectorKernels() { return Kernels<true>::All(); }

}  // namespace tensoryard::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace tensoryard {

HWY_EXPORT(VectorKernels);

const RowKernels& BestRowKernels() {
  static const RowKernels best = HWY_DYNAMIC_DISPATCH(VectorKernels)();
  return best;
}

std::vector<std::pair<std::string, RowKernels>> AllRowKernels() {
  std::vector<std::pair<std::string, RowKernels>> all = {
      {"scalar", HWY_STATIC_DISPATCH(Kernels) < false > ::All()}};
  for (const int64_t target : hwy::SupportedAndGeneratedTargets()) {
    hwy::GetChosenTarget().Update(target);
    all.emplace_back(hwy::TargetName(target), HWY_DYNAMIC_DISPATCH(VectorKernels)());
  }
  hwy::GetChosenTarget().DeInit();
  return all;
}

OptimizerSlotLayout OptimizerSlotsFor(const TableSettings& settings, int64_t row_width) {
  const float start = settings.initial_accumulator;
  switch (settings.optimizer) {
    case RowOptimizer::kSgd:
      return {settings.momentum > 0 ? row_width : 0};
    case RowOptimizer::kAdagrad:
      return {row_width, row_width, start};
    case RowOptimizer::kRowwiseAdagrad:
      return {1, 1, start};
    case RowOptimizer::kAdam:
      return {2 * row_width + 2};
    case RowOptimizer::kFtrl:
      return {2 * row_width, row_width, start};
    case RowOptimizer::kNone:
      break;
  }
  return {};
}

float OverflowBound(DType dtype) {
  return dtype == DType::kFloat16 ? 65520.0F : dtype == DType::kBfloat16 ? 0x1.FFp127F : INFINITY;
}

}  // namespace tensoryard
#endif
