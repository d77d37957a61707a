// The replay buffer resource, from which a learner samples past experience.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <optional>

#include "absl/random/random.h"
#include "resources/commit/wait_queue.h"
#include "resources/replay/replay_effect.h"
#include "resources/replay/replay_spec.h"
#include "resources/replay/sum_tree.h"
#include "resources/resource.h"

namespace tensoryard {

// The last `capacity` items that were added. docs/replay.md has the rules.
//
// An *item* has the components that the spec names, a key that the buffer gives it, and a priority.
// Its *weight* is the priority raised to the spec's exponent, and it is sampled in proportion to
// that. A *batch* is a tensor for each component, whose first axis runs over items.
//
// Thread-safe. A method that returns a Write changes nothing until the caller commits the Write.
// Add and Sample may park, which holds no thread.
class ReplayBuffer final : public Resource {
 public:
  static constexpr absl::string_view kKind = "replay_buffer";
  static constexpr int64_t kMaxItemsInCall = 1 << 22;

  struct Items {
    Tensor keys;
    Tensor numbers;  // A float64 for each: its probability in a sample, and its priority in a scan.
    TensorList batch;
    int64_t buffer_size = 0;
  };

  struct SampleRequest {
    int64_t count = 1;
    bool may_wait = true;
    // Whether an earlier attempt has drawn this sample, which then neither waits nor counts again.
    bool is_repeated = false;
    Allocator allocator;  // For the items.
    // Runs in the planner, so before the write has committed. If it fails, so does the write.
    std::function<absl::Status(Items, WritePlan&)> on_drawn;
  };

  static absl::StatusOr<std::shared_ptr<ReplayBuffer>> Create(const Handle& handle, ReplaySpec spec,
                                                              const Allocator& allocator);

  const ReplaySpec& spec() const { return spec_; }
  // About `max_bytes` of the items whose keys are at least `key`, oldest first. None at the end.
  absl::StatusOr<Items> Scan(int64_t key, int64_t max_bytes, const Allocator& allocator) const;

  // `priorities` are floats: one for each item, or one for all. Without them, the items get the
  // highest priority so far. The planner passes the first item's key to `on_added`.
  absl::StatusOr<Write> Add(TensorList batch, const std::optional<Tensor>& priorities,
                            std::function<void(int64_t, WritePlan&)> on_added);
  absl::StatusOr<Write> Sample(SampleRequest request);
  // Passes over the keys of items that are gone. Of a repeated key, the last priority counts.
  absl::StatusOr<Write> UpdatePriorities(std::vector<int64_t> keys, const Tensor& priorities);

  ResourceInfo Describe() const override;
  absl::Status CheckReplacement(const Resource& draft) const override;

  static absl::StatusOr<std::shared_ptr<Resource>> Decode(const Handle& handle, const Encoded& spec,
                                                          const Allocator& allocator);
  Encoded EncodeSpec() const override;
  Encoded EncodeEffect(const Effect& effect) const override;
  absl::Status PlanEncoded(const Encoded& effect, WritePlan& plan) override;
  int64_t DumpBytes() const override { return Describe().bytes; }
  std::optional<Write> VoidLeases() override;

 private:
  // The memory of one position in `priorities_` and `weights_`.
  static constexpr int64_t kPositionBytes = 18;

  // Roughly what setting or drawing one weight adds to Write::cost_bytes.
  static constexpr int64_t kTreeCostBytes = 512;

  using EffectPtr = std::unique_ptr<ReplayEffect>;

  ReplayBuffer(const Handle& handle, ReplaySpec spec, MemoryBudget* budget)
      : Resource(handle), spec_(std::move(spec)), overhead_(budget) {}

  void Apply(Effect& effect) override ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  PageReader ReadPages() const override ABSL_SHARED_LOCKS_REQUIRED(mu_);
  std::optional<Ticket> NextToWake(WritePlan& plan) override;

  // The counters as the plan's pending effects will leave them.
  const ReplayCounters& Planned(WritePlan& plan) const;
  // An item's place in `priorities_` and `weights_`. It takes over that of the item that it evicts.
  int64_t PositionOf(int64_t serial) const { return (serial - origin_) % spec_.capacity; }
  // How many positions to have for `size` items. The number doubles, so that growing costs little.
  int64_t PositionsFor(int64_t size) const;

  // Returns the number of items.
  absl::StatusOr<int64_t> CheckBatch(const TensorList& batch) const;
  // Returns `count` priorities as float64.
  absl::StatusOr<Tensor> CheckPriorities(const Tensor& given, int64_t count) const;
  // Prepares an effect whose stored members are set, and adds it to the plan.
  absl::Status AddEffect(EffectPtr effect, WritePlan& plan);

  // How many samples may be drawn now, and whether items may be added now.
  int64_t SamplesAllowed(const ReplayCounters& counters) const;
  bool MayAdd(const ReplayCounters& counters) const;
  double Owed(const ReplayCounters& counters) const;
  // Makes a write that may park in `queue`. `awaited` says what for, if the wait fails.
  Write MakeWaiting(int64_t cost_bytes, WaitQueue& queue,
                    std::function<absl::Status(WritePlan&)> planner,
                    std::function<std::string(const ReplayCounters&)> awaited);
  absl::Status Wait(WaitQueue& queue, int64_t amount, WritePlan& plan);

  absl::Status PlanSample(const SampleRequest& request, WritePlan& plan);
  // Returns the serials of a sample, and sets their `probabilities`.
  std::vector<int64_t> Draw(absl::Span<double> probabilities, WritePlan& plan);
  absl::StatusOr<TensorList> Gather(const std::vector<int64_t>& serials, const Allocator& allocator,
                                    WritePlan& plan) const;

  const ReplaySpec spec_;
  // Written under mu_. Planners read them without the lock, as no effect is applied while they run.
  ReplayCounters counters_;
  ItemStore items_;
  int64_t origin_ = 0;  // The serial of the first item that this object has had.
  std::vector<double> priorities_;
  Reservation overhead_ ABSL_GUARDED_BY(mu_);

  // Only planners and Apply use these, and they run one at a time.
  SumTree weights_;
  absl::InsecureBitGen random_;
  WaitQueue samplers_;  // By the size of their sample.
  WaitQueue adders_;
  std::atomic<int64_t> waiter_count_ = 0;
};

}  // namespace tensoryard
