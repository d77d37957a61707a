// The staging map resource, which passes tensors from producers to consumers.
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
// A *tuple* is an int64 key and the *components* that the spec names. It is *incomplete* until all
// its components have been put, and then *ready*. A take removes a ready tuple, or *leases* it for
// a time. Acknowledging the lease removes the tuple. If the lease runs out or is released, the
// tuple is ready again, or *failed* once it has been leased `max_attempts` times. A key has at most
// one incomplete tuple and one complete tuple.
//
// An incomplete tuple can be leased too, to a worker that *fills* in components. A tuple may carry
// two *tags*, a group and a version. A map with a `group_size` gives out whole groups, and one with
// a minimum version drops the tuples, or the whole groups, that are *stale*.
//
// Thread-safe. A method that returns a Write changes nothing until the caller commits the Write. A
// put that lacks room, or a take that lacks tuples, *parks*: it waits without holding a thread. If
// its deadline passes, it is cancelled or the map is deleted, a parked write changes nothing, and
// its error says what it was waiting for.
class StagingMap final : public Resource {
 public:
  // For a take without a key, an ordered map gives the ready tuple with the smallest key, and an
  // unordered map the ready tuple that was completed first.
  static constexpr absl::string_view kOrderedKind = "ordered_map";
  static constexpr absl::string_view kUnorderedKind = "unordered_map";
  // The most tensors in one reply. A tensor of high rank counts as several.
  static constexpr int64_t kMaxTensors = 1 << 16;

  // What a put does about components that its key has already.
  enum class OnRepeat {
    kFail,
    kKeepOld,
    // If the key has a complete tuple, that tuple is kept and the new one is dropped once complete.
    // Repeating a component of an incomplete tuple is INVALID_ARGUMENT.
    kAsTensorFlow,
  };

  struct PutRequest {
    int64_t key = 0;
    std::vector<int64_t> indices;
    TensorList values;
    OnRepeat on_repeat = OnRepeat::kFail;
    // The put fails if the tuple could not fit a reply of this size, and so could never be taken.
    int64_t max_reply_bytes = INT64_MAX;
    bool picks_key = false;  // Whether to ignore `key`, and use one that is free.
    int64_t group = kNoTag;
    int64_t version = kNoTag;  // A tuple keeps the oldest version that it is given.
    // Unless it is 0, the put fills the tuple that is held under this lease, and acknowledges it.
    // ABORTED if the lease has been lost.
    int64_t lease = 0;
  };

  struct TakeRequest {
    std::optional<int64_t> key;  // If unset, takes the first ready tuples in the map's order.
    // The components to take; the others stay in the map. Empty means the whole tuple.
    std::vector<int64_t> indices;
    int64_t at_least = 1;
    int64_t at_most = 1;
    // After waiting this long, the take succeeds with whatever is ready, even no tuples.
    std::optional<Micros> within;
    // Whether a closed map gives its last tuples even if they are fewer than `at_least`.
    bool takes_fewer_if_closed = true;
    Micros lease{0};  // How long to lease the tuples for. 0 removes them for good.
    bool only_peek = false;
    // Whether a tuple that is on the last of several attempts is given alone, so that only its own
    // failure can set it aside. The take may then get fewer than `at_least`.
    bool isolates = false;
    // Whether the take is of whole groups, which `at_least` and `at_most` then count.
    bool takes_groups = false;
    // If set, the take leases incomplete tuples that match, in place of ready ones.
    std::shared_ptr<const Pattern> to_fill = nullptr;
    ReplyRoom reply_room;
    // Receives the tuples that the take gets. Runs in the planner, so before the write has
    // committed.
    std::function<void(absl::Span<const TuplePtr>, WritePlan&)> on_grant;
  };

  struct Page {
    std::vector<TuplePtr> tuples;
    bool is_last = true;
  };

  // The kind of `handle` must be kOrderedKind or kUnorderedKind.
  static absl::StatusOr<std::shared_ptr<StagingMap>> Create(const Handle& handle, StagingSpec spec,
                                                            const Allocator& allocator);

  const StagingSpec& spec() const { return spec_; }
  StagingTotals totals() const;
  // Tuples in `state` with keys above `after`, by key. Fails if not even the first fits.
  absl::StatusOr<Page> Scan(TupleState state, std::optional<int64_t> after,
                            const ReplyRoom& reply_room, int64_t page_bytes) const;
  // The tuples that are still held under these leases. Does not renew the leases.
  std::vector<TuplePtr> Leased(absl::Span<const int64_t> leases) const;

  // Waits for room. FAILED_PRECONDITION once the map is closed, except for a leased tuple.
  absl::StatusOr<Write> Put(PutRequest request);
  // Waits for tuples. OUT_OF_RANGE once the map is closed and none can come.
  absl::StatusOr<Write> Take(TakeRequest request);

  // Acknowledge removes the leased tuples, except incomplete ones, and Renew restarts the leases'
  // time. Each is all or nothing, and ABORTED if a lease has been lost. Each ignores a lease that
  // was already acknowledged, except in a transaction, whose other ops must not apply a second
  // time.
  Write Acknowledge(std::vector<int64_t> leases);
  Write Renew(std::vector<int64_t> leases);
  // Ends the leases as if they had run out. Ignores any that are not held.
  Write Release(std::vector<int64_t> leases, bool counts_attempt = true);

  // Makes a failed tuple ready, and resets its attempts to 0. Waits for room.
  Write Requeue(int64_t key);
  // Drops the failed and the incomplete tuples under these keys, where there are any.
  Write Discard(std::vector<int64_t> keys);
  // Drops the stale tuples, and from now on each that becomes ready.
  Write SetMinVersion(int64_t version);
  Write Clear();
  Write Close();

  ResourceInfo Describe() const override;
  absl::Status CheckReplacement(const Resource& draft) const override;

  static absl::StatusOr<std::shared_ptr<Resource>> Decode(const Handle& handle, const Encoded& spec,
                                                          const Allocator& allocator);
  Encoded EncodeSpec() const override;
  Encoded EncodeEffect(const Effect& effect) const override;
  absl::Status PlanEncoded(const Encoded& effect, WritePlan& plan) override;
  int64_t DumpBytes() const override;
  std::optional<Write> VoidLeases() override;

 private:
  // Roughly what editing one tuple adds to Write::cost_bytes.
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
  // Makes a write that may park. If the wait fails, `awaited` describes what the write was waiting
  // for, for the error.
  Write MakeWaiting(int64_t cost_bytes, Planner planner,
                    std::function<std::string(const TupleView&)> awaited);
  absl::Status Wait(const Need& need, WritePlan& plan, Instant until = kNever);
  // Reserves the memory that `effect` needs and adds it to the plan, unless it changes nothing.
  absl::Status AddAsItIs(EffectPtr effect, WritePlan& plan);
  // Like AddAsItIs, and then drops the tuples that the effect has made ready, if they are stale.
  absl::Status Add(EffectPtr effect, WritePlan& plan);
  // Drops those of the `ready` tuples that are stale, or whose whole group has a stale member.
  absl::Status DropStale(const std::vector<TuplePtr>& ready, WritePlan& plan);

  absl::Status PlanPut(const PutRequest& request, const std::vector<Component>& given,
                       const TupleView& view, WritePlan& plan);
  absl::Status Tag(const PutRequest& request, Tuple& tuple) const;
  // What a put of `bytes` under `key` must wait for, or nullopt if there is room now.
  std::optional<Need> RoomNeeded(int64_t key, int64_t bytes, bool completes,
                                 const StagingTotals& totals) const;
  // For a transaction: fails if its pending effects alone leave no room, so that waiting is futile.
  absl::Status CheckCanEverFit(int64_t key, int64_t bytes, bool completes,
                               const TupleView& view) const;
  std::string AwaitedRoom(int64_t key, int64_t bytes, const StagingTotals& totals) const;

  absl::Status CheckTake(const TakeRequest& request) const;
  absl::Status PlanTake(const TakeRequest& request, const TupleView& view, WritePlan& plan);
  absl::Status Grant(const TakeRequest& request, std::vector<TuplePtr> tuples,
                     const TupleView& view, WritePlan& plan);
  std::string AwaitedTuples(const TakeRequest& request, const TupleView& view) const;

  // The tuples that are held under `leases`, each once. With `strict`, fails if a lease is neither
  // held nor, outside a transaction, acknowledged. Postpones the write if another write's pending
  // effect changes one of the tuples.
  absl::StatusOr<std::vector<TuplePtr>> Held(const std::vector<int64_t>& leases, bool strict,
                                             const TupleView& view, WritePlan& plan) const;
  // The edit that ends a lease: the tuple goes back, or becomes failed if it has no attempts left.
  // Without `counts_attempt`, the lease is taken back out of its attempts.
  Edit GiveBack(const TuplePtr& leased, const TupleView& view, bool counts_attempt = true) const;
  // Adds an effect that ends leases, and logs the tuples that it sets aside.
  absl::Status AddEndOfLeases(EffectPtr effect, WritePlan& plan);
  // Starts and stops the lease and expiry deadlines that `edit` affects.
  void Time(const Edit& edit, Instant now);

  absl::Status DecodeEdits(const Encoded& encoded, std::vector<Edit>& edits) const;

  const StagingSpec spec_;
  const Reservation spec_memory_;
  // Written under mu_. Planners read it without the lock, as no effect is applied while they run.
  TupleStore store_{spec_.group_size};
  Reservation overhead_ ABSL_GUARDED_BY(mu_);

  // Only planners and Apply use the members below, and they run one at a time. None is written to
  // disk, so leases and expiries get their full time again after a restart or a failover.
  Waiters waiters_{spec_};
  Deadlines<int64_t> lease_ends_;
  Deadlines<int64_t> expiries_;  // Of incomplete tuples, by key.
  bool is_in_service_ = false;
  int64_t lowest_lease_;
};

}  // namespace tensoryard
