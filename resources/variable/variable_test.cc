#include "resources/variable/variable.h"

#include <random>
#include <thread>

#include "resources/testing.h"
#include "resources/variable/optimizers.h"

namespace tensoryard {
namespace {

class VariableTest : public ResourceTest {
 protected:
  std::shared_ptr<Variable> Make(const std::string& name, const Tensor& value,
                                 const std::string& container = "c") {
    const Handle handle = {container, name, "variable"};
    const auto create = [&](const Handle& named, WritePlan& plan) {
      return Variable::Create(named, value.Clone(allocator_).value(), plan);
    };
    EXPECT_OK(Await<absl::StatusOr<ResourceManager::Opened>>(
        [&](const auto& done) { manager_->FindOrCreate(handle, create, {}, done); }));
    return manager_->Find<Variable>(handle).value();
  }
};

TEST_F(VariableTest, AWriteCopiesOnlyWhileAReaderHoldsTheValue) {
  const auto variable = Make("v", Ints({1, 2, 3}));
  const Tensor before = variable->Read(allocator_).value();
  ASSERT_OK(Commit(variable->AssignRange(1, Ints({7}))));
  EXPECT_EQ(before, Ints({1, 2, 3}));

  const std::byte* place = variable->Read(allocator_)->data();
  ASSERT_OK(Commit(variable->Scatter(BinaryOp::kAdd, {Ints({2})}, Ints({5}))));
  EXPECT_EQ(variable->Read(allocator_)->data(), place);
  EXPECT_EQ(*variable->Read(allocator_), Ints({1, 7, 8}));
}

TEST_F(VariableTest, APatchNeedsNoRoomForACopyWhilePagesAreRead) {
  const auto variable = Make("v", Tensor::Zeros(DType::kInt64, {1 << 16}).value());
  const Reservation ballast = budget_.Reserve(kMemoryLimit - budget_.used() - (64 << 10)).value();
  const std::jthread reader([&](const std::stop_token& stop) {
    while (!stop.stop_requested()) EXPECT_OK(variable->ReadRange(0, 256 << 10, {}));
  });
  for (int64_t i = 0; i < 2000; ++i) ASSERT_OK(Commit(variable->AssignRange(i, Ints({i}))));
}

TEST_F(VariableTest, AReadNeverSeesHalfAWriteAndNoAdditionIsLost) {
  constexpr int64_t kSize = 2000;
  const auto variable = Make("v", Tensor::Zeros(DType::kInt64, {1, kSize}).value());
  const Tensor ones = Shaped<int64_t>({1, kSize}, std::vector<int64_t>(kSize, 1));
  const SliceSpec backwards = {{0, 0}, {0, 0}, {1, -1}, 3, 3};
  {
    std::vector<std::jthread> threads;
    for (int i = 0; i < 4; ++i) {
      threads.emplace_back([&, i] {
        for (int round = 0; round < 50; ++round) {
          EXPECT_OK(Commit(i % 2 == 0 ? variable->Update(BinaryOp::kAdd, ones)
                                      : variable->Scatter(BinaryOp::kAdd, {Ints({0})}, ones)));
        }
      });
      threads.emplace_back([&, i] {
        for (int round = 0; round < 50; ++round) {
          const Tensor seen = *(i % 2 == 0 ? variable->Read(allocator_)
                                           : variable->ReadSlice(backwards, allocator_));
          EXPECT_EQ(seen.Flatten(), Ints(std::vector<int64_t>(kSize, seen.values<int64_t>()[0])));
        }
      });
    }
  }
  EXPECT_EQ(variable->Read(allocator_)->values<int64_t>()[0], 200);
}

TEST_F(VariableTest, StringsAgreeWithAModelAndStayWithinBounds) {
  std::vector<std::string> model(50);
  const auto variable = Make("v", Tensor::Zeros(DType::kString, {50}).value());
  std::mt19937 random(1);
  Tensor earlier;
  Tensor earlier_copy;
  for (int step = 0; step < 1000; ++step) {
    const int64_t at = random() % 50;
    model[at] = std::string(random() % 100, static_cast<char>('a' + step % 26));
    const Tensor text = Strings({model[at]}).Clone(allocator_).value();
    ASSERT_OK(Commit(step % 2 == 0 ? variable->AssignRange(at, text)
                                   : variable->Scatter(std::nullopt, {Ints({at})}, text)));
    ASSERT_EQ(earlier, earlier_copy);
    earlier = variable->Read(allocator_).value();
    earlier_copy = Strings(std::vector<absl::string_view>(model.begin(), model.end()));
    ASSERT_EQ(earlier, earlier_copy);
    ASSERT_LT(budget_.used(), 32'000);
  }
}

TEST_F(VariableTest, SmallRequestsCannotAskForEndlessWork) {
  const auto wide = Make("wide", Tensor::Zeros(DType::kInt8, {1, 1 << 20}).value());
  const Tensor one = Tensor::Scalar<int8_t>(1);
  EXPECT_FAILS(Commit(wide->Scatter(BinaryOp::kAdd, {Ints(std::vector<int64_t>(5000))}, one)),
               kInvalidArgument, "at most 512.0 MiB");
  const Tensor no_coordinates = Tensor::Zeros(DType::kInt64, {int64_t{1} << 50, 0}).value();
  EXPECT_FAILS(Commit(wide->Scatter(BinaryOp::kAdd, {no_coordinates, true}, one)), kInvalidArgument,
               "2^20 rows");
  const auto empty = Make("empty", Tensor::Zeros(DType::kInt8, {int64_t{1} << 50, 0}).value());
  EXPECT_OK(Commit(empty->AssignSlice({}, one)));
}

TEST_F(VariableTest, OptimizersSharingSlotsInAnyOrderNeitherDeadlockNorLoseSteps) {
  const auto a = Make("a", Floats({0}));
  const auto b = Make("b", Floats({0}));
  {
    std::vector<std::jthread> threads;
    for (int i = 0; i < 4; ++i) {
      threads.emplace_back([&, i] {
        // With a rate of 0, a step only adds the squared gradient to the slot.
        const auto variables = i % 2 == 0 ? std::vector{a, b} : std::vector{b, a};
        for (int round = 0; round < 100; ++round) {
          EXPECT_OK(Commit(ApplyGradient(Adagrad{0, 1, true}, variables, Floats({1}), Ints({0}))));
        }
      });
    }
  }
  EXPECT_EQ(*a->Read(allocator_), Floats({200}));
  EXPECT_EQ(*b->Read(allocator_), Floats({200}));
}

TEST_F(VariableTest, SlotsMustBeOtherVariablesOfTheSameContainer) {
  const auto variable = Make("v", Floats({0}));
  const Adagrad adagrad = {0.1, 1, true};
  EXPECT_FAILS(ApplyGradient(adagrad, {variable, variable}, Floats({1}), Ints({0})),
               kInvalidArgument, "different resources");
  EXPECT_FAILS(
      ApplyGradient(adagrad, {variable, Make("s", Floats({0}), "d")}, Floats({1}), Ints({0})),
      kInvalidArgument, "container");
}

}  // namespace
}  // namespace tensoryard
