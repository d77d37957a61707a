#include "tensor/arithmetic.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>

#include "tensor/dispatch.h"
#include "tensor/status.h"

namespace tensoryard {
namespace {

template <BinaryOp kOp, typename T>
T Compute(T a, T b) {
  // Unsigned arithmetic wraps where signed arithmetic is undefined.
  using Wide = std::conditional_t<IntegerElement<T>, uint64_t, T>;
  if constexpr (kOp == BinaryOp::kAdd) {
    return static_cast<Wide>(a) + static_cast<Wide>(b);
  } else if constexpr (kOp == BinaryOp::kSubtract) {
    return static_cast<Wide>(a) - static_cast<Wide>(b);
  } else if constexpr (kOp == BinaryOp::kMultiply) {
    return static_cast<Wide>(a) * static_cast<Wide>(b);
  } else if constexpr (kOp == BinaryOp::kDivide) {
    if constexpr (IntegerElement<T> && std::is_signed_v<T>) {
      // The processor traps on the lowest value divided by -1.
      if (b == -1) return Compute<BinaryOp::kSubtract, T>(0, a);
    }
    return a / b;
  } else if constexpr (kOp == BinaryOp::kMinimum) {
    return b < a ? b : a;
  } else {
    return a < b ? b : a;
  }
}

template <BinaryOp kOp, typename T>
void Loop(const std::byte* left, const std::byte* right, int64_t right_step, std::byte* out,
          int64_t count) {
  const auto* a = reinterpret_cast<const T*>(left);
  const auto* b = reinterpret_cast<const T*>(right);
  auto* result = reinterpret_cast<T*>(out);
  if (right_step == 0) {
    for (int64_t i = 0; i < count; ++i) result[i] = Compute<kOp>(a[i], *b);
  } else {
    for (int64_t i = 0; i < count; ++i) result[i] = Compute<kOp>(a[i], b[i]);
  }
}

// Indexed by BinaryOp; null where T has no such operation.
template <typename T>
std::array<BinaryLoop, 6> LoopsFor() {
  using enum BinaryOp;
  if constexpr (IntegerElement<T> || FloatElement<T>) {
    return {Loop<kAdd, T>,    Loop<kSubtract, T>, Loop<kMultiply, T>,
            Loop<kDivide, T>, Loop<kMinimum, T>,  Loop<kMaximum, T>};
  } else if constexpr (ComplexElement<T>) {
    return {Loop<kAdd, T>, Loop<kSubtract, T>, Loop<kMultiply, T>, Loop<kDivide, T>};
  } else {
    return {};
  }
}

template <typename To, typename From>
To Convert(From value) {
  if constexpr (HalfElement<From>) {
    return Convert<To>(static_cast<float>(value));
  } else if constexpr (std::is_same_v<To, bool>) {
    return value != From();
  } else if constexpr (ComplexElement<From> && !ComplexElement<To>) {
    return Convert<To>(value.real());
  } else if constexpr (HalfElement<To>) {
    return To(static_cast<float>(value));
  } else if constexpr (ComplexElement<To> && !ComplexElement<From>) {
    return To(static_cast<typename To::value_type>(value));
  } else if constexpr (IntegerElement<To> && std::is_floating_point_v<From>) {
    using Limits = std::numeric_limits<To>;
    if (value >= static_cast<From>(Limits::max())) return Limits::max();
    if (value <= static_cast<From>(Limits::min())) return Limits::min();
    return std::isnan(value) ? To{0} : static_cast<To>(value);
  } else {
    return static_cast<To>(value);
  }
}

template <typename To, typename From>
void ConvertAll(const std::byte* from, std::byte* to, int64_t count) {
  if constexpr (!std::is_same_v<From, absl::string_view> &&
                !std::is_same_v<To, absl::string_view>) {
    std::transform(reinterpret_cast<const From*>(from), reinterpret_cast<const From*>(from) + count,
                   reinterpret_cast<To*>(to), [](From value) { return Convert<To>(value); });
  }
}

}  // namespace

absl::StatusOr<BinaryLoop> SelectLoop(BinaryOp op, const Tensor& right) {
  return Dispatch(right.dtype(), [&]<typename T>() -> absl::StatusOr<BinaryLoop> {
    const BinaryLoop loop = LoopsFor<T>()[static_cast<size_t>(op)];
    if (loop == nullptr) {
      return Invalid("this op needs %s numbers, got %s",
                     op >= BinaryOp::kMinimum ? "real" : "real or complex", right.spec());
    }
    if constexpr (IntegerElement<T>) {
      const absl::Span<const T> values = right.values<T>();
      if (op == BinaryOp::kDivide && std::count(values.begin(), values.end(), 0) > 0) {
        return Invalid("an integer divisor must not be 0");
      }
    }
    return loop;
  });
}

absl::StatusOr<Tensor> Cast(const Tensor& tensor, DType dtype, const Allocator& allocator) {
  if (tensor.dtype() == dtype) return tensor;
  if (tensor.dtype() == DType::kString || dtype == DType::kString) {
    return Invalid("cannot cast %s to %s", tensor.spec(), DTypeName(dtype));
  }
  TY_ASSIGN_OR_RETURN(Tensor result, Tensor::Allocate(dtype, tensor.shape(), allocator));
  const auto convert = Dispatch(tensor.dtype(), [&]<typename From>() {
    return Dispatch(dtype, []<typename To>() { return &ConvertAll<To, From>; });
  });
  convert(tensor.data(), result.mutable_data(), tensor.size());
  return result;
}

}  // namespace tensoryard
