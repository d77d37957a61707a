// Casts, and element-wise arithmetic and comparisons that broadcast.
#include <cmath>
#include <utility>

#include "absl/strings/str_cat.h"
#include "kernels/stateless/stateless.h"
#include "tensor/arithmetic.h"
#include "tensor/dispatch.h"

namespace tensoryard {
namespace {

template <typename T>
concept RealElement = IntegerElement<T> || FloatElement<T>;
template <typename T>
concept BoolElement = std::is_same_v<T, bool>;

// 16-bit floats compute in float32.
template <typename T>
auto Widen(T value) {
  return static_cast<std::conditional_t<HalfElement<T>, float, T>>(value);
}

template <typename T>
T Negate(T value) {
  if constexpr (IntegerElement<T>)
    return static_cast<T>(0 - static_cast<uint64_t>(value));
  else
    return -value;
}

absl::Status Unfit(const Tensor& tensor) {
  return Invalid("it does not work on %s", tensor.spec());
}

// The inputs of a binary op, broadcast to `shape`. A `y` that has one element is not broadcast.
struct Operands {
  Shape shape;
  Tensor x;
  Tensor y;
};

absl::StatusOr<Operands> Spread(const OpContext& ctx) {
  Operands operands = {.x = ctx.input("x"), .y = ctx.input("y")};
  TY_RETURN_IF_ERROR(CheckSameDType(operands.x, operands.y));
  TY_ASSIGN_OR_RETURN(operands.shape, BroadcastShapes(operands.x.shape(), operands.y.shape()));
  TY_ASSIGN_OR_RETURN(operands.x, Broadcast(operands.x, operands.shape, ctx.allocator()));
  if (operands.y.size() == 1) return operands;
  TY_ASSIGN_OR_RETURN(operands.y, Broadcast(operands.y, operands.shape, ctx.allocator()));
  return operands;
}

template <auto kCompute>
absl::Status Broadcasting(OpContext& ctx) {
  TY_ASSIGN_OR_RETURN(const Shape shape,
                      BroadcastShapes(ctx.input("x").shape(), ctx.input("y").shape()));
  return ctx.Compute(16 * NumElements(shape) + InputBytes(ctx),
                     [&ctx] { return OneOutput(kCompute(ctx)); });
}

template <BinaryOp kOp>
absl::StatusOr<Tensor> Arithmetic(const OpContext& ctx) {
  TY_ASSIGN_OR_RETURN(const Operands in, Spread(ctx));
  TY_ASSIGN_OR_RETURN(const BinaryLoop loop, SelectLoop(kOp, in.y));
  TY_ASSIGN_OR_RETURN(Tensor result, Tensor::Allocate(in.x.dtype(), in.shape, ctx.allocator()));
  loop(in.x.data(), in.y.data(), in.y.size() == 1 ? 0 : 1, result.mutable_data(), result.size());
  return result;
}

absl::StatusOr<Tensor> Add(const OpContext& ctx) {
  if (ctx.input("x").dtype() != DType::kString) return Arithmetic<BinaryOp::kAdd>(ctx);
  TY_ASSIGN_OR_RETURN(const Operands in, Spread(ctx));
  const auto x = in.x.values<absl::string_view>();
  const auto y = in.y.values<absl::string_view>();
  const size_t step = y.size() == 1 ? 0 : 1;
  int64_t bytes = 0;
  for (size_t i = 0; i < x.size(); ++i) bytes += std::ssize(x[i]) + std::ssize(y[i * step]);
  TY_ASSIGN_OR_RETURN(Tensor text, Tensor::Allocate(DType::kUint8, {bytes}, ctx.allocator()));
  TY_ASSIGN_OR_RETURN(Tensor result, Tensor::Allocate(DType::kString, in.shape, ctx.allocator()));
  char* next = reinterpret_cast<char*>(text.mutable_data());
  for (size_t i = 0; i < x.size(); ++i) {
    result.mutable_values<absl::string_view>()[i] = {next, x[i].size() + y[i * step].size()};
    next = std::ranges::copy(y[i * step], std::ranges::copy(x[i], next).out).out;
  }
  return std::move(result).OwnText(ctx.allocator());
}

constexpr auto kAny = [](auto) { return true; };

// Applies `kRule` to each pair of elements. The op supports the dtypes with which `kRule` can be
// called. Each element of an integer `y` must satisfy `kAllows`.
template <auto kRule, auto kAllows = kAny>
absl::StatusOr<Tensor> Binary(const OpContext& ctx) {
  TY_ASSIGN_OR_RETURN(const Operands in, Spread(ctx));
  return Dispatch(in.x.dtype(), [&]<typename T>() -> absl::StatusOr<Tensor> {
    if constexpr (requires { kRule(T(), T()); }) {
      const auto x = in.x.values<T>();
      const auto y = in.y.values<T>();
      if constexpr (IntegerElement<T>) {
        for (const T value : y) {
          if (!kAllows(value)) return Invalid("for integers, y must not be %d", value);
        }
      }
      using Out = decltype(kRule(T(), T()));
      TY_ASSIGN_OR_RETURN(Tensor result,
                          Tensor::Allocate(DTypeOf<Out>::kValue, in.shape, ctx.allocator()));
      Out* const out = result.mutable_values<Out>().data();
      const size_t step = y.size() == 1 ? 0 : 1;
      for (size_t i = 0; i < x.size(); ++i) out[i] = kRule(x[i], y[i * step]);
      return result;
    } else {
      return Unfit(in.x);
    }
  });
}

template <auto kRule>
absl::StatusOr<Tensor> Unary(const OpContext& ctx) {
  const Tensor& x = ctx.input("x");
  return Dispatch(x.dtype(), [&]<typename T>() -> absl::StatusOr<Tensor> {
    if constexpr (requires { kRule(T()); }) {
      using Out = decltype(kRule(T()));
      TY_ASSIGN_OR_RETURN(Tensor result,
                          Tensor::Allocate(DTypeOf<Out>::kValue, x.shape(), ctx.allocator()));
      std::transform(x.values<T>().begin(), x.values<T>().end(),
                     result.mutable_values<Out>().begin(), kRule);
      return result;
    } else {
      return Unfit(x);
    }
  });
}

constexpr auto kNotZero = [](auto y) { return y != 0; };
constexpr auto kNotNegative = [](auto y) { return std::cmp_greater_equal(y, 0); };

constexpr auto kFloorDiv = []<RealElement T>(T x, T y) -> T {
  if constexpr (FloatElement<T>) {
    return T(std::floor(Widen(T(x / y))));
  } else if constexpr (std::is_signed_v<T>) {
    if (y == -1) return Negate(x);  // The processor traps on the lowest value divided by -1.
    return x / y - (x % y != 0 && (x < 0) != (y < 0) ? 1 : 0);
  } else {
    return x / y;
  }
};
constexpr auto kFloorMod = []<RealElement T>(T x, T y) -> T {
  T rest = T(0);
  if constexpr (FloatElement<T>) {
    rest = T(std::fmod(Widen(x), Widen(y)));
  } else if (!std::is_signed_v<T> || y != T(-1)) {
    rest = x % y;
  }
  return rest != T(0) && (rest > T(0)) != (y > T(0)) ? T(rest + y) : rest;
};
constexpr auto kPow = []<RealElement T>(T x, T y) -> T {
  if constexpr (FloatElement<T>) {
    return T(std::pow(Widen(x), Widen(y)));
  } else {
    uint64_t result = 1;
    for (auto base = static_cast<uint64_t>(+x); y > 0; y /= 2, base *= base)
      result *= y % 2 == 1 ? base : 1;
    return static_cast<T>(result);
  }
};
constexpr auto kBitwiseOr = []<IntegerElement T>(T x, T y) -> T { return x | y; };
constexpr auto kLeftShift = []<IntegerElement T>(T x, T y) -> T {
  return static_cast<T>(static_cast<uint64_t>(+x) << std::clamp<T>(y, 0, 8 * sizeof(T) - 1));
};
// Minimum and Maximum give NaN if either side is NaN.
constexpr auto kMinimum = []<RealElement T>(T x, T y) -> T { return y < x || y != y ? y : x; };
constexpr auto kMaximum = []<RealElement T>(T x, T y) -> T { return x < y || y != y ? y : x; };

constexpr auto kEqual = []<typename T>(T x, T y) -> bool { return x == y; };
constexpr auto kNotEqual = []<typename T>(T x, T y) -> bool { return x != y; };
constexpr auto kLess = []<RealElement T>(T x, T y) -> bool { return x < y; };
constexpr auto kLessEqual = []<RealElement T>(T x, T y) -> bool { return x <= y; };
constexpr auto kGreater = []<RealElement T>(T x, T y) -> bool { return x > y; };
constexpr auto kGreaterEqual = []<RealElement T>(T x, T y) -> bool { return x >= y; };
constexpr auto kAnd = []<BoolElement T>(T x, T y) -> bool { return x && y; };
constexpr auto kOr = []<BoolElement T>(T x, T y) -> bool { return x || y; };

constexpr auto kNot = []<BoolElement T>(T x) -> bool { return !x; };
constexpr auto kNeg = []<RealElement T>(T x) -> T { return Negate(x); };
constexpr auto kAbs = []<RealElement T>(T x) -> T {
  return x > T(0) ? x : x == T(0) ? T(0) : Negate(x);
};
constexpr auto kSquare = []<RealElement T>(T x) -> T {
  if constexpr (IntegerElement<T>)
    return kPow(x, T(2));
  else
    return x * x;
};
constexpr auto kSqrt = []<FloatElement T>(T x) -> T { return T(std::sqrt(Widen(x))); };
constexpr auto kRsqrt = []<FloatElement T>(T x) -> T { return T(1 / std::sqrt(Widen(x))); };
constexpr auto kReciprocal = []<FloatElement T>(T x) -> T { return T(1) / x; };
constexpr auto kSquaredDifference = []<FloatElement T>(T x, T y) -> T { return kSquare(T(x - y)); };
constexpr auto kSign = []<RealElement T>(T x) -> T {
  return x > T(0) ? T(1) : x == T(0) || x != x ? x : Negate(T(1));
};
constexpr auto kExp = []<FloatElement T>(T x) -> T { return T(std::exp(Widen(x))); };
constexpr auto kLog = []<FloatElement T>(T x) -> T { return T(std::log(Widen(x))); };
constexpr auto kCos = []<FloatElement T>(T x) -> T { return T(std::cos(Widen(x))); };
constexpr auto kIsFinite = []<FloatElement T>(T x) -> bool { return std::isfinite(Widen(x)); };
constexpr auto kFloor = []<FloatElement T>(T x) -> T { return T(std::floor(Widen(x))); };
constexpr auto kCeil = []<FloatElement T>(T x) -> T { return T(std::ceil(Widen(x))); };
constexpr auto kIsNan = []<FloatElement T>(T x) -> bool { return std::isnan(Widen(x)); };

OpDef BinaryOpDef(const std::string& name, absl::string_view result) {
  return StatelessOp(name).Input("x", "T").Input("y", "T").Output("z").Doc(
      absl::StrCat(result, ", with broadcasting."));
}
OpDef UnaryOpDef(const std::string& name, absl::string_view result) {
  return StatelessOp(name).Input("x").Output("y").Doc(absl::StrCat(result, "."));
}

TY_REGISTER_OP(BinaryOpDef("AddV2", "`x + y`, which joins strings").Alias("Add"),
               Broadcasting<Add>);
TY_REGISTER_OP(BinaryOpDef("Sub", "`x - y`"), Broadcasting<Arithmetic<BinaryOp::kSubtract>>);
TY_REGISTER_OP(BinaryOpDef("Mul", "`x * y`"), Broadcasting<Arithmetic<BinaryOp::kMultiply>>);
TY_REGISTER_OP(
    BinaryOpDef("RealDiv", "`x / y`, which for integers is cut toward zero").Alias("Div"),
    Broadcasting<Arithmetic<BinaryOp::kDivide>>);
TY_REGISTER_OP(BinaryOpDef("FloorDiv", "`x // y`"), Broadcasting<Binary<kFloorDiv, kNotZero>>);
TY_REGISTER_OP(BinaryOpDef("FloorMod", "`x % y`, with the sign of `y`"),
               Broadcasting<Binary<kFloorMod, kNotZero>>);
TY_REGISTER_OP(BinaryOpDef("Pow", "`x ** y`"), Broadcasting<Binary<kPow, kNotNegative>>);
TY_REGISTER_OP(BinaryOpDef("SquaredDifference", "`(x - y) ** 2` for floats"),
               Broadcasting<Binary<kSquaredDifference>>);
TY_REGISTER_OP(BinaryOpDef("Minimum", "The lesser"), Broadcasting<Binary<kMinimum>>);
TY_REGISTER_OP(BinaryOpDef("Maximum", "The greater"), Broadcasting<Binary<kMaximum>>);
TY_REGISTER_OP(BinaryOpDef("Equal", "`x == y`"), Broadcasting<Binary<kEqual>>);
TY_REGISTER_OP(BinaryOpDef("NotEqual", "`x != y`"), Broadcasting<Binary<kNotEqual>>);
TY_REGISTER_OP(BinaryOpDef("Less", "`x < y`"), Broadcasting<Binary<kLess>>);
TY_REGISTER_OP(BinaryOpDef("LessEqual", "`x <= y`"), Broadcasting<Binary<kLessEqual>>);
TY_REGISTER_OP(BinaryOpDef("Greater", "`x > y`"), Broadcasting<Binary<kGreater>>);
TY_REGISTER_OP(BinaryOpDef("GreaterEqual", "`x >= y`"), Broadcasting<Binary<kGreaterEqual>>);
TY_REGISTER_OP(BinaryOpDef("BitwiseOr", "`x | y` for integers"), Broadcasting<Binary<kBitwiseOr>>);
TY_REGISTER_OP(BinaryOpDef("LeftShift", "`x << y` for integers, by 0 to one less than their width"),
               Broadcasting<Binary<kLeftShift>>);
TY_REGISTER_OP(BinaryOpDef("LogicalAnd", "`x & y` for bools"), Broadcasting<Binary<kAnd>>);
TY_REGISTER_OP(BinaryOpDef("LogicalOr", "`x` or `y` for bools"), Broadcasting<Binary<kOr>>);

TY_REGISTER_OP(UnaryOpDef("LogicalNot", "`~x` for bools"), Pure<Unary<kNot>>);
TY_REGISTER_OP(UnaryOpDef("Neg", "`-x`"), Pure<Unary<kNeg>>);
TY_REGISTER_OP(UnaryOpDef("Abs", "`abs(x)`"), Pure<Unary<kAbs>>);
TY_REGISTER_OP(UnaryOpDef("Square", "`x * x`"), Pure<Unary<kSquare>>);
TY_REGISTER_OP(UnaryOpDef("Sqrt", "The square root of floats"), Pure<Unary<kSqrt>>);
TY_REGISTER_OP(UnaryOpDef("Rsqrt", "`1 / sqrt(x)` for floats"), Pure<Unary<kRsqrt>>);
TY_REGISTER_OP(UnaryOpDef("Reciprocal", "`1 / x` for floats"), Pure<Unary<kReciprocal>>);
TY_REGISTER_OP(UnaryOpDef("Sign", "-1, 0 or 1, and NaN for NaN"), Pure<Unary<kSign>>);
TY_REGISTER_OP(UnaryOpDef("Exp", "The exponential of floats"), Pure<Unary<kExp>>);
TY_REGISTER_OP(UnaryOpDef("Log", "The natural logarithm of floats"), Pure<Unary<kLog>>);
TY_REGISTER_OP(UnaryOpDef("Cos", "The cosine of floats"), Pure<Unary<kCos>>);
TY_REGISTER_OP(UnaryOpDef("IsFinite", "Whether floats are finite"), Pure<Unary<kIsFinite>>);
TY_REGISTER_OP(UnaryOpDef("Floor", "Floats, rounded down"), Pure<Unary<kFloor>>);
TY_REGISTER_OP(UnaryOpDef("Ceil", "Floats, rounded up"), Pure<Unary<kCeil>>);
TY_REGISTER_OP(UnaryOpDef("IsNan", "Whether floats are NaN"), Pure<Unary<kIsNan>>);

absl::StatusOr<Tensor> CastInput(const OpContext& ctx) {
  return Cast(ctx.input("x"), ctx.attr<DType>("DstT"), ctx.allocator());
}
TY_REGISTER_OP(
    UnaryOpDef(
        "Cast",
        "`x` as `DstT`. Integers wrap. A float is cut toward zero and clamped, and NaN gives 0")
        .Attr("DstT", AttrType::kDType),
    Pure<CastInput>);

template <bool kPicksRows>
absl::StatusOr<Tensor> Select(const OpContext& ctx) {
  std::array<Tensor, 3> in = {ctx.input("condition"), ctx.input("t"), ctx.input("e")};
  if (kPicksRows && in[0].rank() == 1 && in[1].rank() > 1) {
    TY_ASSIGN_OR_RETURN(in[0], in[0].Reshape(Concat(in[0].shape(), Shape(in[1].rank() - 1, 1))));
  }
  if (in[0].dtype() != DType::kBool) return Invalid("condition must be bool, got %s", in[0].spec());
  TY_RETURN_IF_ERROR(CheckSameDType(in[1], in[2]));
  Shape shape;
  for (const Tensor& tensor : in) {
    TY_ASSIGN_OR_RETURN(shape, BroadcastShapes(shape, tensor.shape()));
  }
  for (Tensor& tensor : in) {
    TY_ASSIGN_OR_RETURN(tensor, Broadcast(tensor, shape, ctx.allocator()));
  }
  TY_ASSIGN_OR_RETURN(Tensor result, Tensor::Allocate(in[1].dtype(), shape, ctx.allocator()));
  const int64_t width = ElementSize(result.dtype());
  const auto conditions = in[0].values<bool>();
  for (int64_t i = 0; i < result.size(); ++i) {
    std::copy_n(in[conditions[i] ? 1 : 2].data() + i * width, width,
                result.mutable_data() + i * width);
  }
  return std::move(result).OwnText(ctx.allocator());
}
OpDef SelectOpDef(const std::string& name) {
  return StatelessOp(name).Input("condition").Input("t", "T").Input("e", "T").Output("output");
}
TY_REGISTER_OP(SelectOpDef("SelectV2")
                   .Doc("`t` where `condition` holds and `e` elsewhere, with broadcasting."),
               Pure<Select<false>, true>);
TY_REGISTER_OP(SelectOpDef("Select").Doc(
                   "Like SelectV2, but a vector `condition` picks along the first axis."),
               Pure<Select<true>, true>);

}  // namespace
}  // namespace tensoryard
