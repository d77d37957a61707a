// The stages that call a function for each element.
#include <algorithm>
#include <deque>
#include <future>

#include "absl/cleanup/cleanup.h"
#include "kernels/dataset/stage_arguments.h"

namespace tensoryard {
namespace {

constexpr int64_t kAutotune = -1;

// The value used for kAutotune. It is fixed, rather than the number of cores, so that a job resumes
// with the same order of elements on any machine.
constexpr int64_t kAutotuned = 16;

struct Closure {
  GraphValues Arguments(const Element& element) const {
    GraphValues arguments(element.begin(), element.end());
    arguments.insert(arguments.end(), captured.begin(), captured.end());
    return arguments;
  }

  FunctionPtr function;
  GraphValues captured;
};

absl::StatusOr<Element> ToElement(Frame::Result results) {
  if (!results.ok()) return Annotate(results.status(), "map");
  Element element;
  for (GraphValue& value : *results) {
    auto* tensor = std::get_if<Tensor>(&value);
    if (tensor == nullptr) return absl::UnimplementedError("map: an element cannot hold a dataset");
    element.push_back(std::move(*tensor));
  }
  if (element.empty()) return Invalid("map: its function gives nothing");
  return element;
}

std::future<Frame::Result> StartOnHelper(Frame& frame, GraphValues arguments,
                                         const RunContext& run) {
  const auto task = std::make_shared<std::packaged_task<Frame::Result()>>(
      [&frame, arguments = std::move(arguments)]() mutable {
        return frame.Call(std::move(arguments));
      });
  std::future<Frame::Result> result = task->get_future();
  run.RunOnHelper([task] { (*task)(); });
  return result;
}

// Map always reads `window` inputs ahead, whatever the timing, because the order of reads decides
// the seeds of shuffles. Calls run on the pass's own thread until they prove slow enough to be
// worth handing to helper threads.
Iterator Map(RunContext& run, StagePtr input, Closure closure, int64_t window, int64_t skip) {
  constexpr std::chrono::microseconds kWorthHandingOver(100);
  constexpr int kSlowCallsInARow = 4;
  struct Call {
    GraphValues arguments;
    std::unique_ptr<Frame> frame;
    std::future<Frame::Result> result;  // Valid once it has been handed over.
  };
  std::deque<Call> calls;
  const absl::Cleanup await_calls = [&calls] {
    for (const Call& call : calls) {
      if (call.result.valid()) call.result.wait();
    }
  };
  Iterator source = input->StartAfter(run, skip);
  std::optional<absl::Status> source_end;
  std::unique_ptr<Frame> spare;
  int slow_calls = 0;
  for (Element element;;) {
    while (!source_end && std::ssize(calls) < window) {
      if (!source.Next(element)) {
        source_end = run.HoldBackFailure();
        break;
      }
      if (spare == nullptr) {
        TY_ASSIGN_OR_FAIL(spare, Frame::Create(closure.function, run.host()));
      }
      Call& call = calls.emplace_back();
      call.arguments = closure.Arguments(element);
      call.frame = std::exchange(spare, nullptr);
      if (slow_calls == kSlowCallsInARow)
        call.result = StartOnHelper(*call.frame, std::move(call.arguments), run);
    }
    if (calls.empty()) TY_FAIL(source_end.value_or(absl::OkStatus()));
    Call& call = calls.front();
    const bool is_timed = window > 1 && slow_calls < kSlowCallsInARow;
    const Instant start = is_timed ? Now() : kNever;
    Frame::Result results =
        call.result.valid() ? call.result.get() : call.frame->Call(std::move(call.arguments));
    if (is_timed) slow_calls = Now() - start > kWorthHandingOver ? slow_calls + 1 : 0;
    spare = std::move(call.frame);
    calls.pop_front();
    TY_ASSIGN_OR_FAIL(element, ToElement(std::move(results)));
    co_yield element;
  }
}

template <bool kIsParallel>
StagePtr BuildMap(StageArguments& args) {
  const StagePtr input = args.Input();
  const Closure closure = {args.function(), args.AllBut(kIsParallel ? 1 : 0)};
  const int64_t asked = kIsParallel ? args.Integer("num_parallel_calls", kAutotune) : 1;
  return MakeResumableStage(input->resume != nullptr, input->cardinality, Map, input, closure,
                            asked == kAutotune ? kAutotuned : std::clamp<int64_t>(asked, 1, 256));
}
TY_REGISTER_STAGE({"MapDataset"}, {BuildMap<false>, "f"});
TY_REGISTER_STAGE({"ParallelMapDatasetV2"}, {BuildMap<true>, "f"});

Iterator Filter(RunContext& run, StagePtr input, Closure closure) {
  TY_ASSIGN_OR_FAIL(const auto frame, Frame::Create(closure.function, run.host()));
  Element element;
  for (Iterator source = input->start(run); source.Next(element);) {
    TY_ASSIGN_OR_FAIL(const GraphValues results,
                      Annotate(frame->Call(closure.Arguments(element)), "filter"));
    const Tensor* verdict = results.size() == 1 ? std::get_if<Tensor>(&results.front()) : nullptr;
    if (verdict == nullptr || verdict->dtype() != DType::kBool || verdict->size() != 1) {
      TY_FAIL(Invalid("filter: its function must give one bool"));
    }
    if (verdict->values<bool>()[0]) co_yield element;
  }
}
template <size_t kHints>
StagePtr BuildFilter(StageArguments& args) {
  const StagePtr input = args.Input();
  return MakeStage(Stage::kUnknown, Filter, input, Closure{args.function(), args.AllBut(kHints)});
}
TY_REGISTER_STAGE({"FilterDataset"}, {BuildFilter<0>, "predicate"});
TY_REGISTER_STAGE({"ParallelFilterDataset"}, {BuildFilter<1>, "predicate"});

// Takes `block` elements in turn from each of `cycle` inner datasets. When one ends, its place in
// the cycle loses the rest of its turn, and opens the next dataset when its turn comes again.
Iterator Interleave(RunContext& run, StagePtr input, Closure closure, int64_t cycle,
                    int64_t block) {
  TY_ASSIGN_OR_FAIL(const auto frame, Frame::Create(closure.function, run.host()));
  Iterator source = input->start(run);
  std::deque<Iterator> turns;
  Element element;
  for (int64_t unopened = cycle; unopened > 0 || !turns.empty();) {
    Iterator inner;
    if (unopened > 0) {
      --unopened;
    } else {
      inner = std::move(turns.front());
      turns.pop_front();
    }
    if (!inner.is_open() && !source.Next(element)) {
      unopened = 0;
      continue;
    }
    if (!inner.is_open()) {
      TY_ASSIGN_OR_FAIL(const StagePtr stage, OnlyStage(frame->Call(closure.Arguments(element))));
      inner = stage->start(run);
    }
    int64_t given = 0;
    for (; given < block && inner.Next(element); ++given) co_yield element;
    turns.emplace_back();
    if (given == block) turns.back() = std::move(inner);
  }
}
StagePtr BuildFlatMap(StageArguments& args) {
  const StagePtr input = args.Input();
  const Closure closure = {args.function(), args.AllBut(0)};
  return MakeStage(Stage::kUnknown, Interleave, input, closure, 1, INT64_MAX);
}
TY_REGISTER_STAGE({"FlatMapDataset"}, {BuildFlatMap, "f"});

// The parallel forms run sequentially, in the order that TensorFlow gives when it is deterministic.
// `kHints` is the number of trailing inputs to ignore.
template <size_t kHints>
StagePtr BuildInterleave(StageArguments& args) {
  const StagePtr input = args.Input();
  const Closure closure = {args.function(), args.AllBut(2 + kHints)};
  const int64_t cycle = args.Integer("cycle_length", kAutotune, RunContext::kMaxOpenStages);
  if (cycle == 0) args.Refuse(Invalid("cycle_length must not be 0"));
  return MakeStage(Stage::kUnknown, Interleave, input, closure,
                   cycle == kAutotune ? kAutotuned : cycle, args.Integer("block_length", 1));
}
TY_REGISTER_STAGE({"InterleaveDataset"}, {BuildInterleave<0>, "f"});
TY_REGISTER_STAGE({"LegacyParallelInterleaveDatasetV2"}, {BuildInterleave<2>, "f"});
TY_REGISTER_STAGE({"ParallelInterleaveDatasetV4"}, {BuildInterleave<3>, "f"});

}  // namespace
}  // namespace tensoryard
