#include "client/cpp/internal/split.h"

#include <cmath>
#include <numeric>

#include "tensor/testing.h"

namespace tensoryard::client {
namespace {

class SplitTest : public testing::Test {
 protected:
  SplitTest() {
    std::iota(keys_.begin(), keys_.end(), 0);
    for (size_t i = 0; i < rows_.size(); ++i) rows_[i] = static_cast<float>(i >> 1);
    for (int hash_slot = 0; hash_slot < kHashSlotCount; ++hash_slot)
      shards_[hash_slot % 3].set(hash_slot);
  }

  // An op on a batch of 4 by 25 keys, which has `tensor` as one more input.
  Op OpWith(const std::string& name, const std::string& input, const Tensor& tensor) const {
    return {name,
            {{"table_handle", Handle{"c", "t"}},
             {"keys", Shaped<int64_t>({4, 25}, keys_)},
             {input, tensor}}};
  }
  Tensor Rows() const { return Shaped<float>({4, 25, 2}, rows_); }
  static const Tensor& InputOf(const Op& op, size_t place) {
    return std::get<Tensor>(op.inputs[place].second);
  }

  std::vector<int64_t> keys_ = std::vector<int64_t>(100);
  std::vector<float> rows_ = std::vector<float>(200);  // Each row holds its key twice.
  std::array<HashSlotSet, 3> shards_;
  const SplitRule rule_ = {.inputs = {{"keys", Split::kKeys},
                                      {"values", Split::kRows},
                                      {"gradients", Split::kFiniteRows},
                                      {"default_value", Split::kRowsOrOne},
                                      {"offsets", Split::kWhole}},
                           .pooled_by = "combiner"};
  const KeyedOp::Layout layout_ = {.key = {}, .value = {2}};
};

TEST_F(SplitTest, EachShardGetsItsKeysWithTheirRowsAndJoiningRestoresTheOrder) {
  const Op op = OpWith("LookupTableInsertV2", "values", Rows());
  const KeyedOp keyed = KeyedOp::Of(op, rule_, layout_).value();
  std::vector<Tensor> outputs;
  for (const HashSlotSet& hash_slots : shards_) {
    const Op part = keyed.PartFor(hash_slots).value();
    const Tensor& keys = InputOf(part, 1);
    ASSERT_GT(keys.size(), 0);
    for (int64_t i = 0; i < keys.size(); ++i) {
      EXPECT_TRUE(hash_slots[HashSlotOfKey(DType::kInt64, keys.data() + i * sizeof(int64_t), 1)]);
      EXPECT_EQ(InputOf(part, 2).values<float>()[2 * i], keys.values<int64_t>()[i]);
    }
    outputs.push_back(InputOf(part, 2));
  }
  EXPECT_EQ(keyed.Join(shards_, outputs).value(), Rows());
}

TEST_F(SplitTest, ADefaultIsDividedOnlyIfEachKeyHasItsOwn) {
  const Op shared = OpWith("LookupTableFindV2", "default_value", Floats({1, 2}));
  EXPECT_EQ(InputOf(KeyedOp::Of(shared, rule_, layout_)->PartFor(shards_[0]).value(), 2),
            Floats({1, 2}));
  const Op own = OpWith("LookupTableFindV2", "default_value", Rows());
  const Op part = KeyedOp::Of(own, rule_, layout_)->PartFor(shards_[0]).value();
  EXPECT_EQ(InputOf(part, 2).shape(), Shape({InputOf(part, 1).size(), 2}));
}

TEST_F(SplitTest, APooledOpGoesWholeToEachShardAndItsOutputsAreAdded) {
  Op op = OpWith("TableFindPooled", "offsets", Ints({0, 50}));
  op.attrs["combiner"] = std::string("sum");
  const KeyedOp keyed = KeyedOp::Of(op, rule_, layout_).value();
  EXPECT_EQ(InputOf(keyed.PartFor(shards_[1]).value(), 1), InputOf(op, 1));
  EXPECT_EQ(keyed.Join(shards_, {Floats({1, 2}), Floats({10, 20}), Floats({100, 200})}).value(),
            Floats({111, 222}));
}

TEST_F(SplitTest, ThePartsOfHalfPrecisionRowsAreAddedBeforeTheyAreRounded) {
  Op op = OpWith("TableFindPooled", "offsets", Ints({0}));
  op.attrs["combiner"] = std::string("sum");
  SplitRule rule = rule_;
  rule.can_keep_float32 = true;
  const KeyedOp keyed =
      KeyedOp::Of(op, rule, {.value = {2}, .value_dtype = DType::kFloat16}).value();
  EXPECT_EQ(keyed.PartFor(shards_[0])->attrs.at("keeps_float32"), AttrValue(true));
  const Tensor sum =
      keyed.Join(shards_, {Floats({1e5, 2}), Floats({-1e5, 0}), Floats({1, 0})}).value();
  ASSERT_EQ(sum.dtype(), DType::kFloat16);
  EXPECT_THAT(absl::Span(reinterpret_cast<const uint16_t*>(sum.data()), 2),
              testing::ElementsAre(0x3C00, 0x4000));
}

TEST_F(SplitTest, AnotherAttributeDoesNotMakeAnOpPooled) {
  Op op = OpWith("LookupTableInsertV2", "values", Rows());
  op.attrs["mode"] = std::string("add");
  EXPECT_LT(InputOf(KeyedOp::Of(op, rule_, layout_)->PartFor(shards_[0]).value(), 1).size(), 100);
}

// Divided, such an op would change some shards before another refused its part.
TEST_F(SplitTest, AnOpThatAShardWouldRefuseIsNotDivided) {
  EXPECT_FALSE(KeyedOp::Of(OpWith("LookupTableInsertV2", "values", Floats(rows_)), rule_, layout_));
  EXPECT_TRUE(KeyedOp::Of(OpWith("TableApplyGradients", "gradients", Rows()), rule_, layout_));
  rows_.back() = NAN;
  EXPECT_FALSE(KeyedOp::Of(OpWith("TableApplyGradients", "gradients", Rows()), rule_, layout_));
}

}  // namespace
}  // namespace tensoryard::client
