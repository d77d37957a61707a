// What only the sanitizers or a made-up op can show. The stages' results are compared with
// TensorFlow's in tests/interop.
#include "kernels/dataset/engine.h"

#include <random>

#include "absl/strings/str_cat.h"
#include "kernels/dataset/reading.h"
#include "kernels/op_context.h"
#include "resources/testing.h"

namespace tensoryard {
namespace {

// Doubles a number later, on another thread, slowly enough for a parallel map to use its helpers.
TY_REGISTER_OP(OpDef("DoubleLater").Input("x").Output("y").Stateless(), [](OpContext& ctx) {
  ctx.manager().pool().Schedule([&ctx] {
    std::this_thread::sleep_for(std::chrono::microseconds(150));
    const absl::StatusOr<int64_t> x = ctx.IntegerInput("x");
    if (!x.ok() || *x < 0) return ctx.Finish(Invalid("it takes no negative number"));
    ctx.Finish(Outputs{Tensor::Scalar(*x * 2)});
  });
  return absl::OkStatus();
});

class NoRegistrar final : public RemoteRegistrar {
  bool IsOwnAddress(const std::string&) const override { return true; }
  absl::Status CheckAllowed(const std::string&) const override { return absl::OkStatus(); }
  void Register(Request, Callback<absl::StatusOr<std::string>>) override {}
};

class EngineTest : public ResourceTest {
 protected:
  void TearDown() override {
    engine_.reset();
    ResourceTest::TearDown();
  }

  graph::Node& AddNode(const std::string& op, const std::vector<std::string>& inputs) {
    graph::Node& node = *graph_.add_nodes();
    node.set_name(absl::StrCat("n", graph_.nodes_size()));
    node.set_op(op);
    node.mutable_inputs()->Assign(inputs.begin(), inputs.end());
    return node;
  }

  std::string Constant(const Tensor& tensor) {
    graph::Node& node = AddNode("Const", {});
    ToProto(tensor, *(*node.mutable_attrs())["value"].mutable_tensor());
    return node.name();
  }
  std::string Number(int64_t value) { return Constant(Tensor::Scalar(value)); }

  // Each declares one int64 component of any shape, and is offered the function "double".
  std::string AddStage(const std::string& op, const std::vector<std::string>& inputs) {
    graph::Node& node = AddNode(op, inputs);
    auto& attrs = *node.mutable_attrs();
    attrs["output_types"].mutable_list()->add_dtypes(static_cast<int>(DType::kInt64));
    attrs["output_shapes"].mutable_list()->add_shapes()->set_unknown_rank(true);
    for (const char* name : {"f", "predicate"}) attrs[name].mutable_function()->set_name("double");
    return node.name();
  }

  std::string Doubles(int64_t start, int64_t stop, int64_t step) {
    const auto range = AddStage("RangeDataset", {Number(start), Number(stop), Number(step)});
    return AddStage("ParallelMapDatasetV2", {range, Number(4)});
  }

  absl::StatusOr<DatasetPtr> Register(const std::string& last) {
    AddNode("_Retval", {last});
    graph::Function& function = *graph_.mutable_library()->add_functions();
    function.mutable_signature()->set_name("double");
    function.mutable_signature()->add_inputs()->set_name("x");
    function.mutable_signature()->add_outputs()->set_name("y");
    graph::Node& node = *function.add_nodes();
    node.set_name("twice");
    node.set_op("DoubleLater");
    node.add_inputs("x");
    (*function.mutable_results())["y"] = "twice:y:0";
    const Tensor bytes = *TextScalar(std::exchange(graph_, {}).SerializeAsString(), allocator_);
    TY_ASSIGN_OR_RETURN(const Handle name, Await<absl::StatusOr<Handle>>([&](const auto& done) {
                          engine_->Register({.name = {"c"}, .graph = bytes}, done);
                        }));
    return manager_->Find<Dataset>(name);
  }

  // Adds to `numbers` until the end or an error.
  absl::Status ReadAll(Dataset& dataset, std::vector<int64_t>& numbers) {
    for (const auto cursor = std::make_shared<Cursor>(); !cursor->has_ended;) {
      const auto page = std::make_shared<Page>(Page{.max_elements = 7});
      TY_RETURN_IF_ERROR(Commit(ReadAt(*engine_, dataset, cursor, page)));
      for (const Element& element : page->elements) {
        std::ranges::copy(element[0].values<int64_t>(), std::back_inserter(numbers));
      }
    }
    return absl::OkStatus();
  }

  graph::Graph graph_;
  NoRegistrar registrar_;
  std::unique_ptr<DatasetEngine> engine_ =
      std::make_unique<DatasetEngine>(*manager_, FileRoot(), std::chrono::hours(1), registrar_);
};

TEST_F(EngineTest, OpsThatFinishLaterKeepTheOrderAndFailInTheirTurn) {
  std::vector<int64_t> numbers;
  std::vector<int64_t> expected;
  for (int64_t x = 40; x >= 0; --x) expected.push_back(x * 2);
  EXPECT_FAILS(ReadAll(*Register(Doubles(40, -9, -1)).value(), numbers), kInvalidArgument,
               "no negative number");
  EXPECT_EQ(numbers, expected);
}

TEST_F(EngineTest, ReadersThatComeAndGoAcknowledgeEachElementOnce) {
  constexpr int64_t kLength = 600;
  const DatasetPtr dataset = Register(Doubles(0, kLength, 1)).value();
  std::vector<std::atomic<int>> times(kLength);
  const auto read = [&](int64_t reader) {
    std::mt19937 random(reader);
    const JobReader who = {"job", 0, reader};
    for (int64_t ticket = 1;; ++ticket) {
      const auto page = std::make_shared<Page>(Page{.max_elements = reader * 3});
      ASSERT_OK(
          Commit(TakeFromJob(*engine_, *dataset, who, {ticket, 0, std::chrono::hours(1)}, page)));
      if (page->is_last) return;
      if (random() % 8 == 0) {
        // As after a restart, the next reader runs the pipeline again.
        ASSERT_OK(Commit(dataset->MakeJobWrite([&](WritePlan&) {
          if (ticket < 16) engine_->EndRun(*dataset, who.job);
          return absl::OkStatus();
        })));
        ASSERT_OK(Commit(ReleaseInJob(*dataset, who, IndexSet())));
        continue;
      }
      for (const Element& element : page->elements) ++times.at(element[0].values<int64_t>()[0] / 2);
      ASSERT_OK(Commit(AcknowledgeInJob(
          *engine_, *dataset, who, page->indices,
          [](const std::vector<int64_t>& lost, WritePlan&) { EXPECT_TRUE(lost.empty()); })));
    }
  };
  {
    std::vector<std::jthread> readers;
    for (int64_t reader = 1; reader <= 3; ++reader) readers.emplace_back(read, reader);
  }
  EXPECT_EQ(std::count(times.begin(), times.end(), 1), kLength);
}

TEST_F(EngineTest, RandomGraphsAreRefusedOrRunWithoutAnInternalError) {
  // Each letter is an input: a dataset, an integer, a flag, a vector or any tensor.
  const std::vector<std::pair<std::string, std::string>> stages = {
      {"RangeDataset", "iii"},    {"TensorDataset", "t"},       {"TensorSliceDataset", "t"},
      {"BatchDatasetV2", "dif"},  {"UnbatchDataset", "d"},      {"PaddedBatchDatasetV2", "divif"},
      {"ShuffleDataset", "diii"}, {"RepeatDataset", "di"},      {"TakeDataset", "di"},
      {"SkipDataset", "di"},      {"ShardDataset", "dii"},      {"ZipDataset", "dd"},
      {"MapDataset", "d"},        {"ConcatenateDataset", "dd"}, {"InterleaveDataset", "dii"},
      {"FilterDataset", "d"},     {"PrefetchDataset", "di"},    {"ParallelMapDatasetV2", "di"}};
  std::mt19937 random(1);
  const auto pick = [&](const auto& choices) { return choices[random() % choices.size()]; };
  const std::vector<int64_t> integers = {0, 1, 1, 2, 2, 3, 3, 5, -2, INT64_MIN};
  const TensorList tensors = {Ints({}), Ints({-1}), Ints({3, 1, 2}), Floats({1}),
                              *Tensor::Zeros(DType::kInt64, {2, 0})};
  int with_elements = 0;
  for (int round = 0; round < 600; ++round) {
    std::vector<std::string> datasets = {
        AddStage("RangeDataset", {Number(0), Number(6), Number(1)})};
    for (int depth = 0; depth <= round % 3; ++depth) {
      const auto [op, letters] = pick(stages);
      std::vector<std::string> inputs;
      for (char letter : letters) {
        if (random() % 20 == 0) letter = pick(std::string("dift "));
        if (letter == 'd') inputs.push_back(random() % 4 == 0 ? pick(datasets) : datasets.back());
        if (letter == 'i') inputs.push_back(Number(pick(integers)));
        if (letter == 'f') inputs.push_back(Constant(Tensor::Scalar(random() % 2 == 0)));
        if (letter == 'v' || letter == 't') inputs.push_back(Constant(pick(tensors)));
      }
      datasets.push_back(AddStage(op, inputs));
    }
    const auto dataset = Register(AddStage("TakeDataset", {datasets.back(), Number(20)}));
    std::vector<int64_t> numbers;
    const absl::Status status = dataset.ok() ? ReadAll(**dataset, numbers) : dataset.status();
    ASSERT_NE(status.code(), absl::StatusCode::kInternal) << status;
    with_elements += numbers.empty() ? 0 : 1;
  }
  EXPECT_GT(with_elements, 100);
}

}  // namespace
}  // namespace tensoryard
