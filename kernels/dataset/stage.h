// The stages of a pipeline. Each is a coroutine that yields elements, and pulls those of its
// inputs.
#pragma once

#include <coroutine>
#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "files/file_reader.h"
#include "kernels/file_root.h"
#include "kernels/graph/frame.h"
#include "resources/dataset/job.h"

// Error handling inside a stage's coroutine, whose RunContext must be named `run`.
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

// An estimate of the memory that keeping an element takes, beyond its tensors' data.
inline int64_t ElementOverhead(const Element& element) { return 128 + 192 * std::ssize(element); }

// The state that the stages of one pass share. Only the thread that runs the stages may use it.
class RunContext {
 public:
  // The limit on iterators that are open at once. Only a pipeline that opens its stages many times
  // over can reach it.
  static constexpr int kMaxOpenStages = 1 << 16;

  // Called before a file is read. An error refuses the file.
  using FileCheck = std::function<absl::Status(const std::string& path, uint64_t fingerprint)>;

  // `check_wanted` is called before each element of each stage, and may block to pause the pass.
  RunContext(const GraphHost& host, std::function<absl::Status()> check_wanted, ThreadPool& helpers,
             std::string container, const FileRoot& root, Pass pass, FileCheck check_file)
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
  // Clears and returns the failure. A stage that reads ahead uses this to yield its earlier
  // elements first, and must then call Fail with the status.
  absl::Status HoldBackFailure() { return std::exchange(status_, absl::OkStatus()); }
  // False once the pass has failed or `check_wanted` refuses.
  bool MayGoOn();

  const GraphHost& host() const { return host_; }
  Allocator allocator() const { return host_.allocator; }
  // Runs `task` on a helper thread. Containers share those threads fairly.
  void RunOnHelper(std::function<void()> task) const {
    helpers_.ScheduleLong(container_, std::move(task));
  }
  const Pass& pass() const { return pass_; }
  // Counts from 1, to tell apart the shuffles and random ops of a pass.
  uint64_t NextSerial() { return ++serials_; }

  const FileRoot& root() const { return root_; }
  // Opens a file, and checks by its fingerprint that the epoch has seen no other version of it.
  absl::StatusOr<std::shared_ptr<InputFile>> OpenFile(
      absl::string_view path,
      absl::StatusOr<uint64_t> (InputFile::*fingerprint)() = &InputFile::Fingerprint);
  // Opens a text file. If `compression` is kNone, the file's first bytes decide.
  absl::StatusOr<std::unique_ptr<FileReader>> OpenText(absl::string_view path,
                                                       Compression compression);

 private:
  friend class Iterator;

  const GraphHost& host_;
  const std::function<absl::Status()> check_wanted_;
  ThreadPool& helpers_;
  const std::string container_;
  const FileRoot& root_;
  const Pass pass_;
  const FileCheck check_file_;
  absl::Status status_;
  uint64_t serials_ = 0;
  int open_stages_ = 0;
  int nesting_ = 0;
  std::map<std::string, std::string> checked_versions_;  // By path.
};

// Pulls elements from a stage. It is the return type of the stage's coroutine, whose first
// parameter must be the RunContext.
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

  // Moves the next element to `element`. False at the end, and once the pass has failed.
  bool Next(Element& element);
  bool is_open() const { return coroutine_ != nullptr; }

 private:
  using Coroutine = std::coroutine_handle<promise_type>;

  explicit Iterator(Coroutine coroutine) : coroutine_(coroutine) {}

  Coroutine coroutine_;
};

// A dataset as a value in a graph: a factory of iterators.
struct Stage final : Opaque {
  static constexpr int64_t kInfinite = -1;
  static constexpr int64_t kUnknown = -2;

  // The limit on a chain of stages. Compiler::kMaxChain is not enough, because functions can build
  // a longer chain at run time than the graph has.
  static constexpr int kMaxDepth = 1000;

  int64_t cardinality = kUnknown;
  int depth = 0;  // The length of the longest chain that ends here; 0 while being built.
  Reservation memory;
  std::function<Iterator(RunContext&)> start;

  // The next three are null unless the stage can do what they say.
  // Like `start`, but leaves out the first `skip` elements, with little or no work for them.
  std::function<Iterator(RunContext&, int64_t skip)> resume;
  // Returns a stage that gives this one's elements in batches, quicker than stacking them would.
  std::function<std::shared_ptr<Stage>(int64_t size, bool drops_remainder)> in_batches;
  // Fails if a file that the stage names cannot be read. It runs when a dataset is registered.
  std::function<absl::Status(const FileRoot&)> check_files;

  std::vector<std::shared_ptr<const Stage>> inputs;

  // Starts the stage after `skip` elements, which must be 0 unless it has `resume`.
  Iterator StartAfter(RunContext& run, int64_t skip) const {
    return skip > 0 ? resume(run, skip) : start(run);
  }
};
using StagePtr = std::shared_ptr<Stage>;

// Returns a stage that, each time it is started, calls `coroutine` with the RunContext and copies
// of `arguments`.
template <typename Coroutine, typename... Arguments>
StagePtr MakeStage(int64_t cardinality, Coroutine coroutine, const Arguments&... arguments) {
  auto stage = std::make_shared<Stage>();
  stage->cardinality = cardinality;
  stage->start = [=](RunContext& run) { return coroutine(run, arguments...); };
  return stage;
}

// Like MakeStage, for a coroutine whose last parameter is the number of elements to leave out.
template <typename Coroutine, typename... Arguments>
StagePtr MakeResumableStage(bool can_resume, int64_t cardinality, Coroutine coroutine,
                            const Arguments&... arguments) {
  StagePtr stage = MakeStage(cardinality, coroutine, arguments..., int64_t{0});
  if (can_resume)
    stage->resume = [=](RunContext& run, int64_t skip) {
      return coroutine(run, arguments..., skip);
    };
  return stage;
}

// Gives `stage` a `check_files` that opens each of the `paths`, and calls `check` on it if that is
// set.
StagePtr ReadingFiles(StagePtr stage, const Tensor& paths,
                      std::function<absl::Status(const InputFile&)> check = nullptr);
// Runs `check_files` of `last` and of all the stages before it.
absl::Status CheckFiles(const Stage& last, const FileRoot& root);

// Returns the stage that a function gave. Fails unless `results` is exactly one dataset.
absl::StatusOr<StagePtr> OnlyStage(const Frame::Result& results);

}  // namespace tensoryard
