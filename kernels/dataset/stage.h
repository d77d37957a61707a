// The stages of a pipeline. Each is a coroutine that yields elements, and pulls those of its
// inputs.
#pragma once

#include <coroutine>
#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <utility>

#include "kernels/dataset/file_reader.h"
#include "kernels/graph/frame.h"
#include "resources/dataset/job.h"

// For a stage's coroutine, whose context must be called `run`.
#define TY_FAIL(status) \
  do {                  \
    run.Fail(status);   \
    co_return;          \
  } while (false)
#define TY_ASSIGN_OR_FAIL_INNER(result, target, ...) \
  auto result = (__VA_ARGS__);                       \
  if (!result.ok()) TY_FAIL(result.status());        \
  target = *std::move(result)
#define TY_ASSIGN_OR_FAIL(target, ...) \
  TY_ASSIGN_OR_FAIL_INNER(TY_CONCAT(ty_result_, __COUNTER__), target, __VA_ARGS__)

namespace tensoryard {

using Element = absl::InlinedVector<Tensor, 2>;

// Roughly what keeping an element takes beyond its tensors' own bytes.
inline int64_t ElementOverhead(const Element& element) { return 128 + 192 * std::ssize(element); }

// What the stages of one pass share. It belongs to the thread that runs them.
class RunContext {
 public:
  // Stages that are open at once. Only a pipeline that uses its parts many times over has more.
  static constexpr int kMaxOpenStages = 1 << 16;

  // Hears of each file before it is read, and may refuse it.
  using FileCheck = std::function<absl::Status(const std::string& path, uint64_t fingerprint)>;

  // `check_wanted` is asked between any two steps, and may block.
  RunContext(const GraphHost& host, std::function<absl::Status()> check_wanted, ThreadPool& helpers,
             std::string container, const DatasetRoot& root, Pass pass, FileCheck check_file)
      : host_(host),
        check_wanted_(std::move(check_wanted)),
        helpers_(helpers),
        container_(std::move(container)),
        root_(root),
        pass_(pass),
        check_file_(std::move(check_file)) {}

  // The first failure ends every stage.
  void Fail(const absl::Status& status) { status_.Update(status); }
  const absl::Status& status() const { return status_; }
  // For a stage that has read ahead: undoes a failure, which it is to bring back in its turn.
  absl::Status HoldBackFailure() { return std::exchange(status_, absl::OkStatus()); }
  bool MayGoOn();

  const GraphHost& host() const { return host_; }
  Allocator allocator() const { return host_.allocator; }
  // Runs `task` on another thread, in turns with those of other containers.
  void HandOver(std::function<void()> task) const {
    helpers_.ScheduleLong(container_, std::move(task));
  }
  const Pass& pass() const { return pass_; }
  // Counts from 1, to tell apart the shuffles that take their seed from the pass.
  uint64_t NextSerial() { return ++serials_; }

  absl::StatusOr<std::unique_ptr<FileReader>> OpenFile(absl::string_view path,
                                                       Compression compression);

 private:
  friend class Iterator;

  const GraphHost& host_;
  const std::function<absl::Status()> check_wanted_;
  ThreadPool& helpers_;
  const std::string container_;
  const DatasetRoot& root_;
  const Pass pass_;
  const FileCheck check_file_;
  absl::Status status_;
  uint64_t serials_ = 0;
  int open_stages_ = 0;
  int nesting_ = 0;
  std::map<std::string, std::string> checked_versions_;  // By path.
};

// One pass over a stage: a coroutine whose first parameter is its RunContext.
class Iterator {
 public:
  struct promise_type {
    explicit promise_type(RunContext& context, const auto&...) : run(context) { Open(); }
    ~promise_type() { --run.open_stages_; }

    Iterator get_return_object() { return Iterator(Coroutine::from_promise(*this)); }
    std::suspend_always initial_suspend() { return {}; }
    std::suspend_always final_suspend() noexcept { return {}; }
    // Moves from `element`.
    std::suspend_always yield_value(Element& element) {
      yielded = &element;
      return {};
    }
    void return_void() {}
    void unhandled_exception() { throw; }
    void Open();

    RunContext& run;
    Element* yielded = nullptr;
    Reservation memory;
  };

  Iterator() = default;
  Iterator(Iterator&& other) noexcept : coroutine_(std::exchange(other.coroutine_, nullptr)) {}
  Iterator& operator=(Iterator&& other) noexcept {
    std::swap(coroutine_, other.coroutine_);
    return *this;
  }
  ~Iterator() {
    if (coroutine_) coroutine_.destroy();
  }

  // False at the end, and once the run has failed.
  bool Next(Element& element);
  bool is_open() const { return coroutine_ != nullptr; }

 private:
  using Coroutine = std::coroutine_handle<promise_type>;

  explicit Iterator(Coroutine coroutine) : coroutine_(coroutine) {}

  Coroutine coroutine_;
};

// A dataset as a value in a graph.
struct Stage final : Opaque {
  static constexpr int64_t kInfinite = -1;
  static constexpr int64_t kUnknown = -2;

  // Of the chain of stages that it holds, which functions can make longer than any in the graph.
  static constexpr int kMaxDepth = 1000;

  int64_t cardinality = kUnknown;
  int depth = 0;  // 0 while it is being built.
  Reservation memory;
  std::function<Iterator(RunContext&)> start;
};
using StagePtr = std::shared_ptr<Stage>;

// Each pass calls `coroutine` with its context and copies of `arguments`.
template <typename Coroutine, typename... Arguments>
StagePtr MakeStage(int64_t cardinality, Coroutine coroutine, const Arguments&... arguments) {
  auto stage = std::make_shared<Stage>();
  stage->cardinality = cardinality;
  stage->start = [=](RunContext& run) { return coroutine(run, arguments...); };
  return stage;
}

absl::StatusOr<Tensor> TextScalar(absl::string_view text, const Allocator& allocator);

// The one result of a function, which must be a dataset.
absl::StatusOr<StagePtr> OnlyStage(const Frame::Result& results);

}  // namespace tensoryard
