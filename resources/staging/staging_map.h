#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "resources/resource.h"
#include "resources/staging/tuple_store.h"
#include "resources/staging/waiters.h"

namespace tensoryard {

// Hands tuples of tensors from producers to consumers, by key. docs/staging.md has the rules.
//
// A write that cannot go on parks. It changes nothing if its wait ends in vain, and its error says
// what it waited for.
class StagingMap final : public Resource {
 public:
  // Without a key, the first gives the smallest key and the second the oldest tuple.
  static constexpr absl::string_view kOrderedKind = "ordered_map";
  static constexpr absl::string_view kUnorderedKind = "unordered_map";
  // The most tensors in one answer. One of high rank counts as several.
  static constexpr int64_t kMaxTensors = 1 << 16;

  // What a put does about components that its key has already.
  enum class OnRepeat {
    kFail,
    kKeepOld,
    // A complete tuple is kept, and a new one beside it is dropped once complete. Repeating a
    // component of an incomplete one is invalid.
    kAsTensorFlow,
  };

  struct PutRequest {
    int64_t key = 0;
    std::vector<int64_t> indices;
    TensorList values;
    OnRepeat on_repeat = OnRepeat::kFail;
    int64_t max_reply_bytes = INT64_MAX;  // A tuple that could never be taken is refused.
  };

  // Bounds the tuples of one answer.
  struct Fit {
    int64_t max_bytes = INT64_MAX;
    std::function<int64_t(const Tensor&)> bytes_of = [](const Tensor&) { return 0; };
  };

  struct TakeRequest {
    std::optional<int64_t> key;  // Otherwise the first in line.
    // The components to take out, of which the rest stay. None is the whole tuple.
    std::vector<int64_t> indices;
    int64_t at_least = 1;
    int64_t at_most = 1;
    // After this long, whatever is ready will do, even nothing.
    std::optional<Micros> within;
    Micros lease{0};  // 0 removes the tuples for good.
    bool only_peek = false;
    Fit fit;
    // Runs in the planner, with the tuples as granted.
    std::function<void(absl::Span<const TuplePtr>, WritePlan&)> on_grant;
  };

  struct Page {
    std::vector<TuplePtr> tuples;
    bool is_last = true;
  };

  // `handle` has one of the two kinds.
  static absl::StatusOr<std::shared_ptr<StagingMap>> Create(const Handle& handle, StagingSpec spec,
                                                            const Allocator& allocator);

  const StagingSpec& spec() const { return spec_; }
  StagingTotals totals() const;
  // Tuples in `state` with keys above `after`, by key. Fails if not even the first fits.
  absl::StatusOr<Page> Scan(TupleState state, std::optional<int64_t> after, const Fit& fit,
                            int64_t page_bytes) const;
  // The tuples that are still under these leases, whose terms it does not touch.
  std::vector<TuplePtr> Leased(absl::Span<const int64_t> leases) const;

  // Waits for room. FAILED_PRECONDITION once the map is closed.
  absl::StatusOr<Write> Put(PutRequest request);
  // Waits for tuples. OUT_OF_RANGE once the map is closed and none can come.
  absl::StatusOr<Write> Take(TakeRequest request);

  // Both are all or nothing, and ABORTED if a lease has been lost. Both pass over one that has been
  // acknowledged.
  Write Acknowledge(std::vector<int64_t> leases);
  Write Renew(std::vector<int64_t> leases);
  // Ends those that are held, as if they had run out.
  Write Release(std::vector<int64_t> leases);

  // Makes a failed tuple ready, with no attempts. Waits for room.
  Write Requeue(int64_t key);
  // Drops the failed and the incomplete tuples under these keys, where there are any.
  Write Discard(std::vector<int64_t> keys);
  Write Clear();
  Write Close();

  ResourceInfo Describe() const override;
  absl::Status CheckReplacement(const Resource& draft) const override;

  static absl::StatusOr<std::shared_ptr<Resource>> Decode(const Handle& handle, const Encoded& spec,
                                                          const Allocator& allocator);
  Encoded EncodeSpec() const override;
  Encoded EncodeEffect(const Effect& effect) const override;
  absl::Status PlanEncoded(const Encoded& effect, WritePlan& plan) override;
  int64_t SnapshotBytes() const override;

 private:
  // Roughly, for Write::cost_bytes.
  static constexpr int64_t kEditCostBytes = 1024;

  using EffectPtr = std::unique_ptr<StagingEffect>;
  using Planner = std::function<absl::Status(const TupleView&, WritePlan&)>;

  StagingMap(const Handle& handle, StagingSpec spec, Reservation spec_memory, MemoryBudget* budget);

  void Apply(Effect& effect) override ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  PageReader ReadPages() const override ABSL_SHARED_LOCKS_REQUIRED(mu_);
  std::optional<Ticket> NextToWake(WritePlan& plan) override;
  bool NeedsUpkeep() const override { return true; }
  Instant UpkeepDue() const override;
  absl::Status PlanUpkeep(WritePlan& plan) override;
  void EndUpkeep() override;

  Write MakePlanned(int64_t cost_bytes, Planner planner);
  // `awaited` says what it was waiting for.
  Write MakeWaiting(int64_t cost_bytes, Planner planner,
                    std::function<std::string(const TupleView&)> awaited);
  absl::Status Wait(const Need& need, WritePlan& plan, Instant until = kNever);
  // Reserves the room, and adds the effect unless it has nothing to do.
  absl::Status Add(EffectPtr effect, WritePlan& plan);

  absl::Status PlanPut(const PutRequest& request, const std::vector<Component>& given,
                       const TupleView& view, WritePlan& plan);
  // None if there is room.
  std::optional<Need> RoomNeeded(int64_t key, int64_t bytes, bool completes,
                                 const StagingTotals& totals) const;
  std::string AwaitedRoom(int64_t key, int64_t bytes, const StagingTotals& totals) const;

  absl::Status PlanTake(const TakeRequest& request, const TupleView& view, WritePlan& plan);
  absl::Status Grant(const TakeRequest& request, std::vector<TuplePtr> tuples,
                     const TupleView& view, WritePlan& plan);
  std::string AwaitedTuples(const TakeRequest& request, const TupleView& view) const;

  // The tuples under those of `leases` that are held, each once. With `strict`, fails unless the
  // others were acknowledged. May postpone the write.
  absl::StatusOr<std::vector<TuplePtr>> Held(const std::vector<int64_t>& leases, bool strict,
                                             const TupleView& view, WritePlan& plan) const;
  Edit GiveBack(const TuplePtr& leased) const;
  void Time(const Edit& edit, Instant now);

  absl::Status DecodeEdits(const Encoded& encoded, std::vector<Edit>& edits) const;

  const StagingSpec spec_;
  const Reservation spec_memory_;
  // Written under mu_. Planners read it without, as no effect is applied while they run.
  TupleStore store_;
  Reservation overhead_ ABSL_GUARDED_BY(mu_);

  // These are for planners and Apply alone. None is stored, which is why terms start afresh.
  Waiters waiters_{spec_};
  Deadlines<int64_t> lease_ends_;
  Deadlines<int64_t> expiries_;  // Of incomplete tuples, by key.
  bool is_in_service_ = false;
  int64_t lowest_lease_;
};

}  // namespace tensoryard
