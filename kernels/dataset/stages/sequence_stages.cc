// Sources in memory, and the stages that only pick and arrange elements.
#include <algorithm>

#include "kernels/dataset/stage_arguments.h"
#include "kernels/stateless/stateless.h"

namespace tensoryard {
namespace {

constexpr int64_t kInfinite = Stage::kInfinite;
constexpr int64_t kUnknown = Stage::kUnknown;

Iterator Range(RunContext& run, uint64_t next, int64_t count, int64_t step, DType dtype) {
  for (Element element; count > 0; --count, next += step) {
    TY_ASSIGN_OR_FAIL(element.emplace_back(),
                      Cast(Tensor::Scalar(static_cast<int64_t>(next)), dtype, {}));
    co_yield element;
  }
}
TY_REGISTER_STAGE({"RangeDataset"}, {[](StageArguments& args) {
                    const int64_t start = args.Integer("start");
                    const int64_t stop = args.Integer("stop");
                    const int64_t step = args.Integer("step");
                    if (step == 0) args.Refuse(Invalid("step must not be 0"));
                    const int64_t count = step != 0 ? RangeLength(start, stop, step) : 0;
                    const DTypeList dtypes = args.OutputTypes();
                    return MakeStage(stop == INT64_MAX ? kInfinite : count, Range, start, count,
                                     step, dtypes.empty() ? DType::kInt64 : dtypes[0]);
                  }});

Iterator Once(RunContext&, Element element) { co_yield element; }
TY_REGISTER_STAGE({"TensorDataset"}, {[](StageArguments& args) {
                    return MakeStage(1, Once, args.TensorsBut("a component", 0));
                  }});

// The size of the first axis, which all the components must share.
absl::StatusOr<int64_t> SharedLength(const Element& whole) {
  for (const Tensor& tensor : whole) {
    if (tensor.rank() > 0 && tensor.shape()[0] == whole.front().shape()[0]) continue;
    return Invalid("the components must share a first axis, got %s and %s", whole.front().spec(),
                   tensor.spec());
  }
  return whole.front().shape()[0];
}

Iterator Slices(RunContext& run, Element whole) {
  TY_ASSIGN_OR_FAIL(const int64_t length, Annotate(SharedLength(whole), "unbatch"));
  Element element;
  for (int64_t i = 0; i < length; ++i) {
    for (const Tensor& tensor : whole) element.push_back(Row(tensor, i));
    co_yield element;
  }
}
TY_REGISTER_STAGE({"TensorSliceDataset"}, {[](StageArguments& args) {
                    const Element whole = args.TensorsBut("a component", 0);
                    const absl::StatusOr<int64_t> length = SharedLength(whole);
                    args.Refuse(length.status());
                    const StagePtr stage = MakeStage(length.value_or(0), Slices, whole);
                    // TensorFlow slices a reader's list of files, and opens each in a function.
                    const bool has_files =
                        args.FlagAttr("is_files", false) && whole[0].dtype() == DType::kString;
                    return has_files ? ReadingFiles(stage, whole[0]) : stage;
                  }});

Iterator Unbatch(RunContext& run, StagePtr input) {
  Iterator batches = input->start(run);
  for (Element batch, element; batches.Next(batch);) {
    for (Iterator rows = Slices(run, batch); rows.Next(element);) co_yield element;
  }
}
StagePtr BuildUnbatch(StageArguments& args) { return MakeStage(kUnknown, Unbatch, args.Input()); }
TY_REGISTER_STAGE({"UnbatchDataset"}, {BuildUnbatch});

Iterator Repeat(RunContext& run, StagePtr input, int64_t count) {
  Element element;
  for (int64_t pass = 0; pass != count && run.MayGoOn(); ++pass) {
    bool is_empty = true;
    for (Iterator source = input->start(run); source.Next(element); is_empty = false)
      co_yield element;
    if (is_empty && (count < 0 || input->cardinality == 0)) co_return;
  }
}
StagePtr BuildRepeat(StageArguments& args) {
  const StagePtr input = args.Input();
  const int64_t count = args.Integer("count");
  const int64_t each = input->cardinality;
  int64_t all = count < 0 ? kInfinite : each;
  if (count == 0 || each == 0) all = 0;
  if (count > 0 && each > 0 && __builtin_mul_overflow(count, each, &all)) all = kUnknown;
  return MakeStage(all, Repeat, input, count);
}
TY_REGISTER_STAGE({"RepeatDataset"}, {BuildRepeat});

// Yields every `step`th element from index `first` on, up to `count` of them unless that is
// negative.
Iterator Pick(RunContext& run, StagePtr input, int64_t first, int64_t step, int64_t count,
              int64_t given) {
  const int64_t passed =
      given == 0 ? 0 : first + std::min(SaturatingProduct(given, step), INT64_MAX - first);
  Iterator source = input->StartAfter(run, passed);
  Element element;
  for (int64_t skip = given == 0 ? first : 0;
       (count < 0 || given < count) && source.Next(element);) {
    if (skip-- > 0) continue;
    co_yield element;
    ++given;
    skip = step - 1;
  }
}
StagePtr MakePick(int64_t cardinality, const StagePtr& input, int64_t first, int64_t step,
                  int64_t count) {
  return MakeResumableStage(input->resume != nullptr, cardinality, Pick, input, first, step, count);
}
StagePtr BuildTake(StageArguments& args) {
  const StagePtr input = args.Input();
  const int64_t count = args.Integer("count");
  const int64_t all = input->cardinality;
  if (count < 0) return input;
  return MakePick(all == kInfinite ? count : std::min(all, count), input, 0, 1, count);
}
TY_REGISTER_STAGE({"TakeDataset"}, {BuildTake});
StagePtr BuildSkip(StageArguments& args) {
  const StagePtr input = args.Input();
  const int64_t count = args.Integer("count");
  const int64_t all = input->cardinality;
  if (count < 0) return MakePick(0, input, 0, 1, 0);
  return MakePick(all < 0 ? all : std::max<int64_t>(0, all - count), input, count, 1, -1);
}
TY_REGISTER_STAGE({"SkipDataset"}, {BuildSkip});
StagePtr BuildShard(StageArguments& args) {
  const StagePtr input = args.Input();
  const int64_t count = args.Integer("num_shards", 1);
  const int64_t index = args.Integer("index", 0, count - 1);
  const int64_t all = input->cardinality;
  return MakePick(all < 0 ? all : RangeLength(index, all, count), input, index, count, -1);
}
TY_REGISTER_STAGE({"ShardDataset"}, {BuildShard});

Iterator Zip(RunContext& run, std::vector<StagePtr> inputs, int64_t skip) {
  constexpr size_t kMaxComponents = 1 << 16;
  std::vector<Iterator> sources;
  for (const StagePtr& input : inputs) sources.push_back(input->StartAfter(run, skip));
  for (Element part, element;;) {
    for (Iterator& source : sources) {
      if (!source.Next(part)) co_return;
      element.insert(element.end(), part.begin(), part.end());
      if (element.size() > kMaxComponents)
        TY_FAIL(Invalid("zip: an element may have at most %d components", kMaxComponents));
    }
    co_yield element;
  }
}
StagePtr BuildZip(StageArguments& args) {
  std::vector<StagePtr> inputs;
  int64_t shortest = kInfinite;
  do {
    const int64_t length = inputs.emplace_back(args.Input())->cardinality;
    if (length != kInfinite) shortest = shortest == kInfinite ? length : std::min(shortest, length);
  } while (args.remaining() > 0);
  const bool can_resume =
      std::ranges::all_of(inputs, [](const StagePtr& input) { return input->resume != nullptr; });
  return MakeResumableStage(can_resume, shortest, Zip, inputs);
}
TY_REGISTER_STAGE({"ZipDataset"}, {BuildZip});

Iterator Concatenate(RunContext& run, StagePtr first, StagePtr second) {
  Element element;
  for (Iterator source = first->start(run); source.Next(element);) co_yield element;
  for (Iterator source = second->start(run); source.Next(element);) co_yield element;
}
StagePtr BuildConcatenate(StageArguments& args) {
  const StagePtr first = args.Input();
  const StagePtr second = args.Input();
  int64_t all = std::min(first->cardinality, second->cardinality);
  if (all >= 0 && __builtin_add_overflow(first->cardinality, second->cardinality, &all))
    all = kUnknown;
  if (first->cardinality == kInfinite || second->cardinality == kInfinite) all = kInfinite;
  return MakeStage(all, Concatenate, first, second);
}
TY_REGISTER_STAGE({"ConcatenateDataset"}, {BuildConcatenate});

Iterator AssertCardinality(RunContext& run, StagePtr input, int64_t expected) {
  int64_t count = 0;
  Element element;
  for (Iterator source = input->start(run); source.Next(element) && count++ != expected;)
    co_yield element;
  if (count == expected) co_return;
  run.Fail(Error(absl::StatusCode::kFailedPrecondition,
                 "assert_cardinality: expected %d elements, got %s", expected,
                 expected >= 0 && count > expected ? "more" : std::to_string(count)));
}
TY_REGISTER_STAGE({"AssertCardinalityDataset"}, {[](StageArguments& args) {
                    const StagePtr input = args.Input();
                    const int64_t expected = args.Integer("cardinality", kInfinite);
                    return MakeStage(expected, AssertCardinality, input, expected);
                  }});

struct Cached {
  std::vector<Element> elements;
  Reservation memory;
};

// Fills the cache the first time that the input is read to its end. Stopping early caches nothing.
Iterator Cache(RunContext& run, StagePtr input,
               std::shared_ptr<std::shared_ptr<const Cached>> cache) {
  Element element;
  // NOLINTNEXTLINE(performance-unnecessary-copy-initialization): another pass may fill the cache.
  if (const std::shared_ptr<const Cached> cached = *cache) {
    for (const Element& kept : cached->elements) {
      element = kept;
      co_yield element;
    }
    co_return;
  }
  const auto filling = std::make_shared<Cached>();
  filling->memory = Reservation(run.allocator().budget);
  int64_t bytes = 0;
  for (Iterator source = input->start(run); source.Next(element);) {
    TY_ASSIGN_OR_FAIL(Reservation room,
                      Annotate(run.allocator().Reserve(2 * ElementOverhead(element)), "cache"));
    filling->memory.Resize(bytes += 2 * ElementOverhead(element));
    room.Resize(0);
    filling->elements.push_back(element);
    co_yield element;
  }
  if (run.status().ok()) *cache = filling;
}
TY_REGISTER_STAGE({"CacheDataset", "CacheDatasetV2"}, {[](StageArguments& args) {
                    const StagePtr input = args.Input();
                    if (!args.Text("filename").empty())
                      args.Refuse(absl::UnimplementedError(
                          "the daemon caches only in memory; leave the filename out"));
                    return MakeStage(input->cardinality, Cache, input,
                                     std::make_shared<std::shared_ptr<const Cached>>());
                  }});

// These ops only tune performance, so each returns its input. A Run prefetches in any case.
TY_REGISTER_STAGE({"PrefetchDataset", "OptionsDataset", "ModelDataset", "OptimizeDataset",
                   "OptimizeDatasetV2", "FinalizeDataset", "MaxIntraOpParallelismDataset",
                   "PrivateThreadPoolDataset"},
                  {[](StageArguments& args) { return args.Input(); }});
// Stand-ins for the handles that shuffle and cache take and ignore.
TY_REGISTER_STAGE({"DummySeedGenerator", "DummyMemoryCache"},
                  {[](StageArguments&) { return MakeStage(0, Range, 0, 0, 1, DType::kInt64); }});

}  // namespace
}  // namespace tensoryard
