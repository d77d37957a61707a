#include "kernels/executor.h"

#include <map>
#include <random>

#include "resources/testing.h"

namespace tensoryard {
namespace {

// Stands for an op that waits: the test finishes it.
std::atomic<OpContext*> parked = nullptr;
TY_REGISTER_OP(OpDef("Park").Output("value"), [](OpContext& ctx) {
  parked = &ctx;
  return absl::OkStatus();
});
TY_REGISTER_OP(OpDef("Echo").Input("value").Output("value"),
               [](OpContext& ctx) { return ctx.Return({ctx.input("value")}); });

class ExecutorTest : public ResourceTest {
 protected:
  OpCall& Add(const std::string& op, const std::map<std::string, OpCall::Input>& inputs = {}) {
    OpCall call(*FindOp(op).value(), op);
    for (const auto& [name, input] : inputs) EXPECT_OK(call.SetInput(name, input, list_.calls));
    return list_.calls.emplace_back(std::move(call));
  }

  std::future<OpListResult> Start() {
    auto promise = std::make_shared<std::promise<OpListResult>>();
    std::future<OpListResult> future = promise->get_future();
    Execute(*manager_, std::exchange(list_, {.access = list_.access}),
            [promise](OpListResult result) { promise->set_value(std::move(result)); });
    return future;
  }

  const Handle variable_ = {"c", "v"};
  OpList list_ = {.access = Access::Unrestricted()};
};

TEST_F(ExecutorTest, AWaitingOpHoldsNoThreadAndTheListResumesAfterIt) {
  Add("Park");
  Add("Echo", {{"value", OutputRef{0, 0}}});
  auto result = Start();
  ASSERT_EQ(result.wait_for(std::chrono::seconds(0)), std::future_status::timeout);
  std::thread([] { parked.load()->Finish(Outputs{Ints({5})}); }).join();
  EXPECT_EQ(std::get<Tensor>(result.get().outputs.at(1).at(0)), Ints({5}));
}

TEST_F(ExecutorTest, NoOpStartsAfterACancellation) {
  const auto cancellation = std::make_shared<Cancellation>();
  list_.cancellation = cancellation;
  Add("Park");
  Add("AssignVariableOp", {{"resource", variable_}, {"value", Ints({1})}});
  auto result = Start();
  cancellation->Cancel();
  parked.load()->Finish(Outputs{Ints({})});
  EXPECT_FAILS(result.get().status, kCancelled, "op 1 (AssignVariableOp)");
  EXPECT_FAILS(manager_->FindEntry(variable_), kNotFound, "c/v");
}

TEST_F(ExecutorTest, StopsAtTheFirstFailureAndKeepsWhatCameBefore) {
  Add("AssignVariableOp", {{"resource", variable_}, {"value", Ints({1})}});
  Add("AssignAddVariableOp", {{"resource", variable_}, {"value", Floats({1})}});
  Add("DestroyResourceOp", {{"resource", variable_}});
  const OpListResult result = Start().get();
  EXPECT_FAILS(result.status, kInvalidArgument, "variable \"c/v\": the value must be int64");
  EXPECT_EQ(result.failed_op, 1);
  EXPECT_OK(manager_->FindEntry(variable_));
}

TEST_F(ExecutorTest, TheLongestListNeedsNoDeepStack) {
  Add("AssignVariableOp", {{"resource", variable_}, {"value", Ints({0})}});
  while (list_.calls.size() < kMaxOpsPerRequest - 1) {
    Add("AssignAddVariableOp", {{"resource", variable_}, {"value", Ints({1})}});
  }
  ASSERT_OK(Add("ReadVariableOp", {{"resource", variable_}}).SetAttr("dtype", DType::kInt64));
  EXPECT_EQ(std::get<Tensor>(Start().get().outputs.back().at(0)), Ints({kMaxOpsPerRequest - 2}));
}

TEST_F(ExecutorTest, OnlyOutputsThatAreSentCountTowardTheReply) {
  list_.max_message_bytes = 100'000;
  list_.reply_bytes = [](const Value& value) { return std::get<Tensor>(value).data_bytes(); };
  Add("Echo", {{"value", *Tensor::Zeros(DType::kInt8, {60'000})}}).discard_outputs = true;
  for (int i = 0; i < 2; ++i) Add("Echo", {{"value", OutputRef{0, 0}}});
  const OpListResult result = Start().get();
  EXPECT_FAILS(result.status, kResourceExhausted, "op 2 (Echo): the reply");
  EXPECT_THAT(result.outputs, testing::ElementsAre(testing::IsEmpty(), testing::SizeIs(1)));
}

TEST_F(ExecutorTest, ADiscardedOutputIsFreedAfterItsLastUse) {
  Add("Echo", {{"value", *Tensor::Zeros(DType::kInt8, {1000}, allocator_)}}).discard_outputs = true;
  Add("Park");
  Add("Echo", {{"value", OutputRef{0, 0}}}).discard_outputs = true;
  Add("Park");
  auto result = Start();
  for (const int64_t held : {1000, 0}) {
    EXPECT_EQ(budget_.used(), held);
    parked.load()->Finish(Outputs{Ints({})});
  }
  EXPECT_OK(result.get().status);
}

TEST_F(ExecutorTest, ARetryJoinsTheFirstAttemptAndGoesOnAfterItsLastWrite) {
  const auto attempt = [&](std::shared_ptr<Cancellation> cancellation) {
    list_.id = {"client", 1};
    list_.cancellation = std::move(cancellation);
    EXPECT_OK(Add("ReadVariableOp", {{"resource", variable_}}).SetAttr("dtype", DType::kInt64));
    Add("AssignAddVariableOp", {{"resource", variable_}, {"value", Ints({1})}});
    Add("Park");
    Add("AssignAddVariableOp", {{"resource", variable_}, {"value", OutputRef{0, 0}}});
    return Start();
  };
  Add("AssignVariableOp", {{"resource", variable_}, {"value", Ints({10})}});
  ASSERT_OK(Start().get().status);
  const auto cancellation = std::make_shared<Cancellation>();
  auto first = attempt(cancellation);
  OpContext* waiting = parked.exchange(nullptr);
  auto retry = attempt(nullptr);
  EXPECT_EQ(parked, nullptr);
  cancellation->Cancel();
  waiting->Finish(Outputs{Ints({})});
  EXPECT_FAILS(first.get().status, kCancelled, "op 3");
  while (parked == nullptr) std::this_thread::yield();
  parked.load()->Finish(Outputs{Ints({})});
  EXPECT_EQ(std::get<Tensor>(retry.get().outputs.at(0).at(0)), Ints({10}));
  ASSERT_OK(Add("ReadVariableOp", {{"resource", variable_}}).SetAttr("dtype", DType::kInt64));
  EXPECT_EQ(std::get<Tensor>(Start().get().outputs.at(0).at(0)), Ints({21}));
}

// Its one effect takes until the test lets it go.
class SlowResource final : public Resource {
 public:
  explicit SlowResource(Handle handle) : Resource(std::move(handle)) {}
  ResourceInfo Describe() const override { return {}; }
  absl::Status CheckReplacement(const Resource&) const override { return absl::OkStatus(); }
  Encoded EncodeSpec() const override { return {}; }
  Encoded EncodeEffect(const Effect&) const override { return {}; }
  absl::Status PlanEncoded(const Encoded& effect, WritePlan&) override {
    return effect.UnknownType();
  }
  int64_t DumpBytes() const override { return 0; }
  PageReader ReadPages() const override { return nullptr; }

  Write LongWrite() {
    return MakeWrite(INT32_MAX, [this](WritePlan& plan) {
      plan.Add(shared_from_this(), std::make_unique<Effect>());
      return absl::OkStatus();
    });
  }

  std::promise<void> applying;
  std::promise<void> release;

 private:
  void Apply(Effect&) override {
    applying.set_value();
    release.get_future().wait();
  }
};

TY_REGISTER_OP(OpDef("ReadSlow").Reads("resource", "slow"),
               [](OpContext& ctx) { return ctx.Return({}); });

TEST_F(ExecutorTest, AReadWaitsOutALongWriteWithoutItsThread) {
  const auto slow = std::make_shared<SlowResource>(variable_);
  ASSERT_OK(Await<absl::StatusOr<ResourceManager::Opened>>([&](const auto& done) {
    manager_->FindOrCreate(
        {"c", "v", "slow"}, [&](auto&&...) { return slow; }, {}, done);
  }));
  manager_->committer().Submit(slow->LongWrite(), {}, [](const absl::Status&) {});
  slow->applying.get_future().wait();
  Add("ReadSlow", {{"resource", variable_}});
  auto result = Start();
  EXPECT_EQ(result.wait_for(std::chrono::seconds(0)), std::future_status::timeout);
  slow->release.set_value();
  EXPECT_OK(result.get().status);
}

// Arguments that are well formed, but picked without regard to what the op wants.
class RandomArguments {
 public:
  template <typename T>
  T Pick(std::initializer_list<T> choices) {
    return choices.begin()[random_() % choices.size()];
  }

  int64_t Integer() { return Pick<int64_t>({0, 0, 0, 0, 1, 1, 1, 2, 3, -1, INT64_MIN, INT64_MAX}); }

  double Real() { return Pick<double>({0, 0.5, 0.5, 0.5, 1, -1, 1e-30, NAN, INFINITY}); }

  DType AnyDType() {
    using enum DType;
    return Pick({kInt64, kInt64, kInt64, kInt64, kFloat32, kFloat32, kString, kInt32});
  }

  Shape AnyShape() {
    return Pick<Shape>(
        {{}, {}, {}, {1}, {1}, {2}, {2}, {2}, {0}, {2, 2}, {2, 1}, {2, 0}, {1, 4}, {0, 1LL << 55}});
  }

  Tensor AnyTensor(DType dtype) {
    Tensor tensor = Tensor::Zeros(dtype, AnyShape()).value();
    for (int64_t i = 0; i < tensor.size(); ++i) {
      if (dtype == DType::kInt64) tensor.mutable_values<int64_t>()[i] = Integer();
      if (dtype == DType::kInt32) tensor.mutable_values<int32_t>()[i] = Pick({0, 0, 0, 1, -1});
      if (dtype == DType::kFloat32) tensor.mutable_values<float>()[i] = static_cast<float>(Real());
      if (dtype == DType::kFloat64) tensor.mutable_values<double>()[i] = Real();
      if (dtype == DType::kString) tensor.mutable_values<absl::string_view>()[i] = Pick({"", "a"});
    }
    return tensor;
  }

  AttrValue Attr(const AttrDef& attr, DType usual) {
    if (attr.name == "container") return "c";
    if (attr.default_value && attr.name != "shared_name" && Pick({true, true, false})) {
      return *attr.default_value;
    }
    const std::vector<AttrValue> by_type = {Pick({"", "a", "b", "c"}),
                                            Integer(),
                                            Real(),
                                            Pick({true, false}),
                                            Pick({usual, usual, AnyDType()}),
                                            PartialShape{AnyShape()},
                                            DTypeList(Pick({1, 1, 1, 2, 0}), usual),
                                            Pick<StringList>({{}, {"0"}, {"1", "0"}, {"", ""}}),
                                            IntList(Pick({0, 1}), Integer()),
                                            ShapeList(Pick({1, 1, 0}), {AnyShape()}),
                                            Bytes()};
    return by_type.at(static_cast<size_t>(attr.type));
  }

  Value Input(const ArgDef& input, DType usual) {
    const auto tensor = [&] {
      return AnyTensor(
          Pick({input.dtype.value_or(usual), input.dtype.value_or(usual), usual, DType::kInt64}));
    };
    if (input.type == ValueType::kTensor) return tensor();
    TensorList list(Pick({1, 1, 1, 2, 0}));
    std::ranges::generate(list, tensor);
    return list;
  }

 private:
  std::mt19937 random_{1};
};

TEST_F(ExecutorTest, EveryOpAnswersRandomArgumentsWithoutAnInternalError) {
  RandomArguments random;
  const uint64_t scope = manager_->OpenScope();
  std::map<std::string, int> successes;
  Handle latest = variable_;
  for (int round = 0; round < 1500; ++round) {
    for (const OpDef* def : AllOps()) {
      if (def->name == "Park") continue;
      const DType usual = random.AnyDType();
      OpCall& call = Add(def->name);
      for (const AttrDef& attr : def->attrs)
        ASSERT_OK(call.SetAttr(attr.name, random.Attr(attr, usual)));
      for (size_t i = 0; i < def->inputs.size(); ++i) {
        if (def->inputs[i].type == ValueType::kResource) {
          call.inputs[i] = random.Pick<Handle>({{"c", "a"}, {"c", "b"}, {"c", "c"}, latest});
        } else if (!def->inputs[i].optional || random.Pick({true, false})) {
          std::visit([&](auto value) { call.inputs[i] = std::move(value); },
                     random.Input(def->inputs[i], usual));
        }
      }
      list_.scope = scope;
      list_.max_message_bytes = 1 << 20;
      if (def->waits)
        list_.cancellation = std::make_shared<Cancellation>(Now() + std::chrono::milliseconds(2));
      const OpListResult result = Start().get();
      ASSERT_NE(result.status.code(), absl::StatusCode::kInternal) << result.status;
      if (!result.status.ok()) continue;
      ++successes[def->name];
      if (!def->outputs.empty() && def->outputs[0].type == ValueType::kResource &&
          random.Pick({true, false, false})) {
        latest = std::get<Handle>(result.outputs[0][0]);
      }
    }
    if (round % 10 == 0) {
      ASSERT_OK(Await<absl::StatusOr<int64_t>>(
          [&](const auto& done) { manager_->ResetContainer("c", {}, done); }));
    }
  }
  // Otherwise the arguments would test nothing but the first check of each op. Most dataset ops
  // cannot succeed here, as there is no dataset engine.
  const auto can_succeed = [](const OpDef* def) {
    return def->name.find("Dataset") == def->name.npos;
  };
  EXPECT_GT(std::ssize(successes), std::ranges::count_if(AllOps(), can_succeed) * 3 / 4);
}

}  // namespace
}  // namespace tensoryard
