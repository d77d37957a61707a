#include "tensor/tensor.h"

#include <limits>

#include "base/text.h"
#include "tensor/arithmetic.h"
#include "tensor/strided.h"
#include "tensor/testing.h"

namespace tensoryard {
namespace {

constexpr int64_t kHuge = int64_t{1} << 40;

TEST(TensorTest, RefusesShapesThatOverflowEvenWhenEmpty) {
  EXPECT_FAILS(Tensor::Zeros(DType::kInt8, {kHuge, kHuge}), kInvalidArgument, "2^56");
  EXPECT_FAILS(Tensor::Zeros(DType::kInt8, {0, kHuge, kHuge}), kInvalidArgument, "2^56");
  EXPECT_FAILS(Tensor::Zeros(DType::kInt8, {-1}), kInvalidArgument, "negative");
  EXPECT_FAILS(Tensor::Zeros(DType::kInt8, Shape(255, 1)), kInvalidArgument, "254 axes");
  EXPECT_OK(Tensor::Zeros(DType::kInt8, {0, kHuge}));
}

TEST(TensorTest, HoldsItsMemoryUntilTheLastViewIsGone) {
  MemoryBudget budget(100);
  Tensor view = Tensor::Zeros(DType::kFloat32, {20}, {&budget})->Rows(2, 3);
  EXPECT_EQ(budget.used(), 80);
  EXPECT_FAILS(Tensor::Zeros(DType::kFloat32, {6}, {&budget}), kResourceExhausted, "memory limit");
  EXPECT_OK(Tensor::Zeros(DType::kFloat32, {6}, {.budget = &budget, .overdraw = true}));
  view = Tensor();
  EXPECT_EQ(budget.used(), 0);
}

TEST(TensorTest, RepeatedTextIsMeasuredBeforeItIsCopied) {
  MemoryBudget budget(1 << 20);
  const Tensor text = Tensor::Scalar<absl::string_view>(std::string(10'000, 'x'));
  EXPECT_FAILS(Broadcast(text, {1000}, {&budget}), kResourceExhausted, "9.5 MiB");
}

TEST(TensorTest, PackedStringsAreLengthsAndThenBytes) {
  const Tensor strings = Strings({"ab", "", "c"});
  const Tensor packed =
      Tensor::Vector<uint8_t>({2, 0, 0, 0, 0, 0, 0, 0, 1, 0, 0, 0, 'a', 'b', 'c'});
  EXPECT_EQ(*strings.Pack(), packed);
  EXPECT_EQ(*Tensor::Unpack(DType::kString, {3}, packed), strings);
  EXPECT_FAILS(Tensor::Unpack(DType::kString, {3}, packed.Rows(0, 14)), kInvalidArgument,
               "15 bytes");
  EXPECT_FAILS(Tensor::Unpack(DType::kString, {9}, packed), kInvalidArgument, "got 15");
  EXPECT_FAILS(Tensor::Unpack(DType::kBool, {15}, packed), kInvalidArgument, "0 or 1");
}

TEST(TensorTest, RowsWithinCountsTextAndAlwaysAdvances) {
  const std::string text(100, 'x');
  EXPECT_EQ(Strings({text, text, text}).RowsWithin(250), 2);
  EXPECT_EQ(Strings({text, text}).RowsWithin(1), 1);
  EXPECT_EQ(Shaped<int64_t>({3, 2}, {1, 2, 3, 4, 5, 6}).RowsWithin(40), 2);
}

TEST(StridedTest, ExtremeBoundsAndStridesDoNotOverflow) {
  constexpr int64_t kMin = std::numeric_limits<int64_t>::min();
  constexpr int64_t kMax = std::numeric_limits<int64_t>::max();
  const Tensor matrix = Shaped<int64_t>({3, 2}, {1, 2, 3, 4, 5, 6});
  const auto slice = [&](int64_t begin, int64_t end, int64_t step) {
    return Extract(matrix, *SliceView(matrix.shape(), {{begin}, {end}, {step}}), {})->Flatten();
  };
  EXPECT_EQ(slice(kMin, kMax, kMax), Ints({1, 2}));
  EXPECT_EQ(slice(kMax, kMin, kMin), Ints({5, 6}));
  EXPECT_EQ(slice(kMax, kMin, -1), Ints({5, 6, 3, 4, 1, 2}));
  EXPECT_EQ(slice(kMax, kMin, 1), Ints({}));
}

template <typename T>
T Compute(BinaryOp op, T left, T right) {
  const Tensor operand = Tensor::Scalar(right);
  auto* bytes = reinterpret_cast<std::byte*>(&left);
  SelectLoop(op, operand).value()(bytes, operand.data(), 0, bytes, 1);
  return left;
}

TEST(ArithmeticTest, IntegersWrapAndNeverTrap) {
  EXPECT_EQ(Compute<int32_t>(BinaryOp::kDivide, INT32_MIN, -1), INT32_MIN);
  EXPECT_EQ(Compute<int64_t>(BinaryOp::kDivide, INT64_MIN, -1), INT64_MIN);
  EXPECT_EQ(Compute<int64_t>(BinaryOp::kAdd, INT64_MAX, 1), INT64_MIN);
  EXPECT_EQ(Compute<uint16_t>(BinaryOp::kMultiply, 65535, 65535), 1);
  EXPECT_FAILS(SelectLoop(BinaryOp::kDivide, Ints({1, 0})), kInvalidArgument, "divisor");
  EXPECT_FAILS(SelectLoop(BinaryOp::kAdd, Strings({"a"})), kInvalidArgument, "string[1]");
}

TEST(TextTest, QuotedTextIsPrintableAndShort) {
  EXPECT_EQ(Quote("größe"), "\"größe\"");
  EXPECT_EQ(Quote("a\n\x1b[2J\xff"), R"("a\n\x1b[2J\xff")");
  EXPECT_EQ(Quote("\xc2\x9b"), R"("\xc2\x9b")");
  EXPECT_LT(Quote(std::string(100'000, 'x')).size(), 300);
}

TEST(TensorTest, RejoinsOnlyRowsThatLieSideBySide) {
  const Tensor whole = Ints({1, 2, 3, 4});
  const Tensor joined = Tensor::Rejoin({whole.Rows(1, 2), whole.Rows(2, 4)}).value();
  EXPECT_EQ(joined, Ints({2, 3, 4}));
  EXPECT_EQ(joined.data(), whole.Rows(1, 2).data());
  EXPECT_FALSE(Tensor::Rejoin({whole.Rows(0, 1), whole.Rows(2, 3)}));
  EXPECT_FALSE(Tensor::Rejoin({whole.Rows(1, 2), whole.Rows(0, 1)}));
  EXPECT_FALSE(Tensor::Rejoin({whole.Rows(0, 1), Ints({2})}));
}

}  // namespace
}  // namespace tensoryard
