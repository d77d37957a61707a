// Ops that give random tensors, with the same values as TensorFlow's for the same seeds.
#include <bit>
#include <cmath>
#include <cstring>
#include <numbers>

#include "absl/strings/str_cat.h"
#include "kernels/stateless/philox.h"
#include "kernels/stateless/stateless.h"
#include "resources/variable/variable.h"
#include "tensor/dispatch.h"

namespace tensoryard {
namespace {

enum class Distribution { kUniform, kNormal, kTruncatedNormal, kIntegers };

// TensorFlow sets aside this many words for each element of a truncated normal, and this many
// blocks for each element that a seeded op has given.
constexpr uint64_t kReserve = 256;

uint64_t JoinWords(uint32_t low, uint32_t high) { return low | uint64_t{high} << 32; }

// The words of a generator, one after another.
class Words {
 public:
  explicit Words(const Philox& start) : start_(start) {}

  uint32_t Next() {
    if (drawn_ % 4 == 0) block_ = start_.After(drawn_ / 4).Block();
    return block_[drawn_++ % 4];
  }

  // A number in [0, 1): random mantissa bits make a float in [1, 2), from which 1 is subtracted.
  template <FloatElement T>
  T Uniform() {
    const uint32_t word = Next();
    if constexpr (std::is_same_v<T, double>) {
      return std::bit_cast<double>(JoinWords(Next(), 0x3FF00000 | (word & 0xFFFFF))) - 1;
    } else if constexpr (std::is_same_v<T, float>) {
      return std::bit_cast<float>(0x3F800000 | (word & 0x7FFFFF)) - 1;
    } else {
      constexpr uint32_t kSteps = std::is_same_v<T, Float16> ? 1024 : 128;
      return T(static_cast<float>(word % kSteps) / kSteps);
    }
  }

  // Two standard normal numbers, by the Box-Muller transform.
  template <typename Real>
  std::array<Real, 2> Normals() {
    const Real radius = std::sqrt(-2 * std::log(std::max(Uniform<Real>(), Real(1e-7))));
    const auto angle = static_cast<Real>(2 * std::numbers::pi * Uniform<Real>());
    return {std::sin(angle) * radius, std::cos(angle) * radius};
  }

 private:
  Philox start_;
  Philox::Words block_ = {};
  uint64_t drawn_ = 0;
};

template <FloatElement T>
void FillNormal(const Philox& generator, bool is_truncated, absl::Span<T> out) {
  using Real = std::conditional_t<HalfElement<T>, float, T>;
  constexpr size_t kGroup = sizeof(Philox::Words) / sizeof(Real);
  for (size_t start = 0; start < out.size(); start += kGroup) {
    Words words(generator.After(is_truncated ? start * kReserve / 4 : start / kGroup));
    const size_t end = std::min(start + kGroup, out.size());
    for (size_t next = start; next < end;) {
      for (const Real value : words.Normals<Real>()) {
        if (next < end && (!is_truncated || std::abs(value) < 2)) out[next++] = T(value);
      }
    }
  }
}

absl::StatusOr<Tensor> Floats(const OpContext& ctx, Distribution distribution,
                              const Philox& generator, const Shape& shape) {
  const DType dtype = ctx.attr<DType>("dtype");
  if (!IsFloating(dtype)) return Invalid("dtype must be a float, got %s", DTypeName(dtype));
  TY_ASSIGN_OR_RETURN(Tensor result, Tensor::Allocate(dtype, shape, ctx.allocator()));
  Dispatch(dtype, [&]<typename T>() {
    if constexpr (FloatElement<T>) {
      const absl::Span<T> out = result.mutable_values<T>();
      if (distribution != Distribution::kUniform)
        return FillNormal(generator, distribution == Distribution::kTruncatedNormal, out);
      Words words(generator);
      for (T& value : out) value = words.Uniform<T>();
    }
  });
  return result;
}

absl::StatusOr<Tensor> Integers(const OpContext& ctx, const Philox& generator, const Shape& shape) {
  TY_RETURN_IF_ERROR(CheckSameDType(ctx.input("minval"), ctx.input("maxval")));
  TY_ASSIGN_OR_RETURN(const int64_t low, ctx.IntegerInput("minval"));
  TY_ASSIGN_OR_RETURN(const int64_t high, ctx.IntegerInput("maxval"));
  TY_ASSIGN_OR_RETURN(Tensor wide, Tensor::Allocate(DType::kInt64, shape, ctx.allocator()));
  if (low >= high && wide.size() > 0)
    return Invalid("minval must be below maxval, got %d and %d", low, high);
  const DType dtype = ctx.input("minval").dtype();
  const uint64_t range = static_cast<uint64_t>(high) - low;
  Words words(generator);
  for (int64_t& value : wide.mutable_values<int64_t>()) {
    const uint32_t word = words.Next();
    const uint64_t bits = JoinWords(word, dtype == DType::kInt64 ? words.Next() : 0);
    value = static_cast<int64_t>(low + bits % range);
  }
  return Cast(wide, dtype, ctx.allocator());
}

absl::StatusOr<Philox> FromSeeds(const OpContext& ctx) {
  Philox generator = {.key = static_cast<uint64_t>(ctx.attr<int64_t>("seed")),
                      .counter_high = static_cast<uint64_t>(ctx.attr<int64_t>("seed2"))};
  if (generator.key == 0 && generator.counter_high == 0) generator = {NewId(), 0, NewId()};
  return generator.After(kReserve * ctx.attr<int64_t>("drawn"));
}

absl::Status CheckIsPhilox(const OpContext& ctx) {
  constexpr int64_t kPhilox = 1;
  constexpr int64_t kAnyAlgorithm = 3;
  TY_ASSIGN_OR_RETURN(const int64_t algorithm, ctx.IntegerInput("alg"));
  if (algorithm != kPhilox && algorithm != kAnyAlgorithm)
    return Invalid("alg must be 1 (Philox) or 3 (any), got %d", algorithm);
  return absl::OkStatus();
}

absl::StatusOr<Philox> FromKeyAndCounter(const OpContext& ctx) {
  TY_RETURN_IF_ERROR(CheckIsPhilox(ctx));
  const Tensor& key = ctx.input("key");
  const Tensor& counter = ctx.input("counter");
  if (key.spec() != "uint64[1]" || counter.spec() != "uint64[2]") {
    return Invalid("key and counter must be uint64[1] and uint64[2], got %s and %s", key.spec(),
                   counter.spec());
  }
  return Philox{key.values<uint64_t>()[0], counter.values<uint64_t>()[0],
                counter.values<uint64_t>()[1]};
}

template <auto kGenerator, Distribution kDistribution>
absl::StatusOr<Tensor> Draw(const OpContext& ctx) {
  TY_ASSIGN_OR_RETURN(const Philox generator, kGenerator(ctx));
  TY_ASSIGN_OR_RETURN(const Shape shape, ShapeInput(ctx, "shape"));
  return kDistribution == Distribution::kIntegers ? Integers(ctx, generator, shape)
                                                  : Floats(ctx, kDistribution, generator, shape);
}

// Registers the op that takes seeds, and its twin that takes a key and a counter.
template <Distribution kDistribution>
bool RegisterRandomOps(const std::string& seeded_name, const std::string& stateless_name,
                       absl::string_view values) {
  OpDef seeded(seeded_name);
  seeded.Input("shape")
      .AttrOr("seed", int64_t{0})
      .AttrOr("seed2", int64_t{0})
      .AttrOr("drawn", int64_t{0})
      .Doc(absl::StrCat(values,
                        ". Unless both seeds are 0, they are those that follow `drawn` elements "
                        "of earlier calls."));
  OpDef stateless = StatelessOp(stateless_name);
  stateless.Input("shape").Input("key", DType::kUint64).Input("counter", DType::kUint64);
  stateless.Input("alg").Doc(
      absl::StrCat(values, ", from what StatelessRandomGetKeyCounter gives. `alg` is 1 or 3."));
  for (OpDef* def : {&seeded, &stateless}) {
    def->Output("output");
    kDistribution == Distribution::kIntegers ? def->Input("minval", "T").Input("maxval", "T")
                                             : def->AttrOr("dtype", DType::kFloat32);
  }
  return RegisterOp(std::move(seeded), Pure<Draw<FromSeeds, kDistribution>, true>) &&
         RegisterOp(std::move(stateless), Pure<Draw<FromKeyAndCounter, kDistribution>, true>);
}

[[maybe_unused]] const bool kRegistered =
    RegisterRandomOps<Distribution::kUniform>("RandomUniform", "StatelessRandomUniformV2",
                                              "Floats that are uniform in [0, 1)") &&
    RegisterRandomOps<Distribution::kNormal>("RandomStandardNormal", "StatelessRandomNormalV2",
                                             "Standard normal floats") &&
    RegisterRandomOps<Distribution::kTruncatedNormal>(
        "TruncatedNormal", "StatelessTruncatedNormalV2", "Standard normal floats within (-2, 2)") &&
    RegisterRandomOps<Distribution::kIntegers>("RandomUniformInt", "StatelessRandomUniformIntV2",
                                               "Integers that are uniform in [`minval`, `maxval`)");

absl::StatusOr<Tensor> FullIntegers(const OpContext& ctx) {
  TY_ASSIGN_OR_RETURN(const Philox generator, FromKeyAndCounter(ctx));
  TY_ASSIGN_OR_RETURN(const Shape shape, ShapeInput(ctx, "shape"));
  const DType dtype = ctx.attr<DType>("dtype");
  if (dtype != DType::kInt32 && dtype != DType::kInt64 && dtype != DType::kUint32 &&
      dtype != DType::kUint64) {
    return Invalid("dtype must be an integer of 32 or 64 bits, got %s", DTypeName(dtype));
  }
  TY_ASSIGN_OR_RETURN(Tensor result, Tensor::Allocate(dtype, shape, ctx.allocator()));
  Words words(generator);
  for (int64_t at = 0; at < result.data_bytes(); at += sizeof(uint32_t)) {
    const uint32_t word = words.Next();
    std::memcpy(result.mutable_data() + at, &word, sizeof(word));
  }
  return result;
}
TY_REGISTER_OP(StatelessOp("StatelessRandomUniformFullIntV2")
                   .Input("shape")
                   .Input("key", DType::kUint64)
                   .Input("counter", DType::kUint64)
                   .Input("alg")
                   .AttrOr("dtype", DType::kUint64)
                   .Output("output")
                   .Doc("Integers of 32 or 64 random bits, from what StatelessRandomGetKeyCounter "
                        "gives. `alg` is 1 or 3."),
               Pure<FullIntegers, true>);

// A generator's state is the low and the high half of Philox's counter, and its key.
absl::Status ReadAndSkip(OpContext& ctx) {
  TY_ASSIGN_OR_RETURN(const auto variable, ctx.resource<Variable>("resource"));
  TY_RETURN_IF_ERROR(CheckIsPhilox(ctx));
  const Tensor& delta = ctx.input("delta");
  if (delta.spec() != "uint64[]") return Invalid("delta must be uint64[], got %s", delta.spec());
  auto outputs = std::make_shared<Outputs>();
  Write write = {.targets = {variable}};
  write.plan = [variable, outputs, count = delta.values<uint64_t>()[0]](WritePlan& plan) {
    TY_ASSIGN_OR_RETURN(const Tensor before, variable->Latest(plan));
    if (before.spec() != "int64[3]")
      return variable->Reject("a generator's state must be int64[3], got %s", before.spec());
    TY_ASSIGN_OR_RETURN(Tensor after, variable->Named(before.Clone(plan.allocator())));
    const absl::Span<int64_t> state = after.mutable_values<int64_t>();
    const Philox skipped =
        Philox{0, static_cast<uint64_t>(state[0]), static_cast<uint64_t>(state[1])}.After(kReserve *
                                                                                          count);
    state[0] = static_cast<int64_t>(skipped.counter_low);
    state[1] = static_cast<int64_t>(skipped.counter_high);
    plan.SetResult(*outputs = {Tensor::Vector<int64_t>(before.values<int64_t>())});
    variable->PlanAssign(std::move(after), plan);
    return absl::OkStatus();
  };
  return ctx.Commit(std::move(write), outputs);
}
TY_REGISTER_OP(OpDef("RngReadAndSkip")
                   .Writes("resource", Variable::kKind)
                   .Input("alg")
                   .Input("delta", DType::kUint64)
                   .Output("value")
                   .Doc("The state of a `tf.random.Generator`, which then moves past `delta` "
                        "elements. `alg` is 1 or 3."),
               ReadAndSkip);

absl::StatusOr<Outputs> KeyAndCounter(const OpContext& ctx) {
  constexpr uint64_t kScramblingKey = 0x02461E293EC8F720;
  TY_ASSIGN_OR_RETURN(const auto seed, ctx.IntegersInput("seed", 2));
  if (seed.size() != 2) return Invalid("seed must be 2 numbers, got %s", ctx.input("seed").spec());
  const Philox::Words mixed =
      Philox{kScramblingKey, static_cast<uint64_t>(seed[0]), static_cast<uint64_t>(seed[1])}
          .Block();
  return Outputs{Tensor::Vector<uint64_t>({JoinWords(mixed[0], mixed[1])}),
                 Tensor::Vector<uint64_t>({0, JoinWords(mixed[2], mixed[3])})};
}
TY_REGISTER_OP(StatelessOp("StatelessRandomGetKeyCounter")
                   .Input("seed")
                   .Output("key")
                   .Output("counter")
                   .Doc("The state of a random generator, from a `seed` of two integers."),
               Pure<KeyAndCounter>);

}  // namespace
}  // namespace tensoryard
