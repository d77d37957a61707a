#include "resources/staging/staging_map.h"

#include <algorithm>
#include <future>
#include <list>
#include <map>
#include <random>
#include <set>
#include <thread>

#include "resources/testing.h"

namespace tensoryard {
namespace {

using absl::StatusCode;
using Keys = std::vector<int64_t>;

constexpr Micros kLongLease = std::chrono::hours(1);

// A write that has been submitted, and may be waiting.
struct Call {
  std::shared_ptr<Cancellation> cancellation;
  std::shared_future<absl::Status> status;
  std::shared_ptr<std::vector<TuplePtr>> granted = std::make_shared<std::vector<TuplePtr>>();

  Keys keys() const {
    status.wait();
    Keys keys;
    for (const TuplePtr& tuple : *granted) keys.push_back(tuple->key);
    return keys;
  }
};

Tensor Bytes(int64_t count) { return Tensor::Zeros(DType::kUint8, {count}).value(); }

class StagingTest : public ResourceTest {
 protected:
  void TearDown() override {
    ASSERT_OK(Delete());
    map_.reset();
    ResourceTest::TearDown();
  }

  void Open(StagingSpec spec, absl::string_view kind = StagingMap::kOrderedKind) {
    spec.dtypes = {DType::kUint8, DType::kUint8};
    const auto make = [spec](const Handle& handle, WritePlan& plan) {
      return StagingMap::Create(handle, spec, plan.allocator());
    };
    const auto opened = Await<absl::StatusOr<ResourceManager::Opened>>([&](const auto& done) {
      manager_->FindOrCreate({"c", "m", std::string(kind)}, make, {}, done);
    });
    map_ = std::static_pointer_cast<StagingMap>(opened.value().entry->resource);
  }

  absl::StatusOr<int64_t> Delete() {
    return Await<absl::StatusOr<int64_t>>(
        [&](const auto& done) { manager_->ResetContainer("c", {}, done); });
  }

  Call Start(absl::StatusOr<Write> write, Call call = {}, Instant deadline = kNever) {
    auto promise = std::make_shared<std::promise<absl::Status>>();
    call.cancellation = std::make_shared<Cancellation>(deadline);
    call.status = promise->get_future();
    manager_->committer().Submit(
        std::move(write).value(), {.cancellation = call.cancellation},
        [promise](const absl::Status& status) { promise->set_value(status); });
    return call;
  }

  Call Put(int64_t key, Keys indices = {0, 1}, int64_t bytes_each = 1) {
    TensorList values(indices.size(), Bytes(bytes_each));
    return Start(
        map_->Put({.key = key, .indices = std::move(indices), .values = std::move(values)}));
  }

  Call Take(StagingMap::TakeRequest request = {}, Instant deadline = kNever) {
    Call call;
    request.on_grant = [granted = call.granted](absl::Span<const TuplePtr> tuples, WritePlan&) {
      granted->assign(tuples.begin(), tuples.end());
    };
    return Start(map_->Take(std::move(request)), std::move(call), deadline);
  }

  // Once all that has been submitted has finished or parked.
  int64_t Waiting() {
    EXPECT_OK(Commit(map_->Renew({})));
    return std::get<int64_t>(map_->Describe().state.at("waiting"));
  }

  std::shared_ptr<StagingMap> map_;
};

TEST_F(StagingTest, AWaitThatEndsInVainSaysWhatForAndTakesNothing) {
  Open({.names = {"obs", "score"}});
  ASSERT_OK(Put(7, {0}).status.get());
  EXPECT_FAILS(Take({.key = 7}, Now() + std::chrono::milliseconds(300)).status.get(),
               kDeadlineExceeded, "key 7, which still lacks \"score\"");
  const Call cancelled = Take();
  const Call next = Take();
  ASSERT_EQ(Waiting(), 2);
  cancelled.cancellation->Cancel();
  ASSERT_OK(Put(7, {1}).status.get());
  EXPECT_FAILS(cancelled.status.get(), kCancelled, "a tuple");
  EXPECT_EQ(next.keys(), Keys{7});
}

TEST_F(StagingTest, DeletingTheMapEndsItsWaits) {
  Open({});
  const Call take = Take();
  ASSERT_EQ(Waiting(), 1);
  ASSERT_OK(Delete());
  EXPECT_FAILS(take.status.get(), kNotFound, "deleted during the wait");
  EXPECT_FAILS(Take().status.get(), kNotFound, "deleted");
}

TEST_F(StagingTest, ALeaseThatEndsBeforeTheFirstUpkeepLeavesNoDeadlineBehind) {
  manager_->timer().SetPaused(true);
  Open({.expire_after = Micros(1)});
  ASSERT_OK(Put(1).status.get());
  const Call take = Take({.lease = Micros(1)});
  ASSERT_OK(take.status.get());
  ASSERT_OK(Commit(map_->Renew({take.granted->at(0)->lease})));
  ASSERT_OK(Commit(map_->Release({take.granted->at(0)->lease})));
  ASSERT_OK(Put(2, {0}).status.get());
  manager_->timer().SetPaused(false);
  while (map_->totals().expired == 0) std::this_thread::yield();
  EXPECT_EQ(Take().keys(), Keys{1});
}

TEST_F(StagingTest, AProducerDoesNotWaitInTheMemoryThatConsumersNeed) {
  Open({.capacity = 1});
  ASSERT_OK(Put(1).status.get());
  Reservation reads(&budget_);
  reads.Resize(kMemoryLimit);
  EXPECT_FAILS(Put(2).status.get(), kResourceExhausted, "memory limit");
}

TEST_F(StagingTest, OneWriteCanSetOffALongChainOfWaiters) {
  constexpr int64_t kPairs = 1000;
  Open({.capacity = 1});
  std::vector<Call> calls = {Put(0)};
  for (int64_t key = 1; key <= kPairs; ++key) {
    calls.push_back(Put(key));
    calls.push_back(Take({.key = key}));
  }
  ASSERT_EQ(Waiting(), 2 * kPairs);
  calls.push_back(Take({.key = 0}));
  for (const Call& call : calls) ASSERT_OK(call.status.get());
  EXPECT_EQ(map_->totals().bytes, 0);
}

TEST_F(StagingTest, RacingCancellationsLoseAndRepeatNothing) {
  constexpr int64_t kTuples = 1000;
  Open({.capacity = 4}, StagingMap::kUnorderedKind);
  std::vector<std::future<Keys>> consumers(3);
  for (auto& consumer : consumers) {
    consumer = std::async(std::launch::async, [this] {
      Keys taken;
      for (int round = 0;; ++round) {
        const Call call = Take({.at_most = 2}, round % 3 == 0 ? Now() + Micros(50) : kNever);
        if (round % 3 == 1) call.cancellation->Cancel();
        if (absl::IsOutOfRange(call.status.get())) return taken;
        if (call.status.get().ok()) std::ranges::copy(call.keys(), std::back_inserter(taken));
      }
    });
  }
  for (int64_t key = 0; key < kTuples; ++key) EXPECT_OK(Put(key).status.get());
  EXPECT_OK(Commit(map_->Close()));
  std::multiset<int64_t> all;
  for (auto& consumer : consumers) std::ranges::copy(consumer.get(), std::inserter(all, all.end()));
  EXPECT_EQ(all.size(), kTuples);
  EXPECT_EQ(std::set(all.begin(), all.end()).size(), kTuples);
}

TEST(TupleStoreTest, ALostLeaseIsNeverTakenForAnAcknowledgedOne) {
  constexpr int64_t kLast = 2 * (TupleStore::kMaxRevokedRanges + 100);
  TupleStore store(/*group_size=*/0);
  // The odd leases, which it never sees granted, are the lost ones.
  for (int64_t lease = 2; lease <= kLast; lease += 2) {
    const auto tuple = std::make_shared<Tuple>(Tuple{.state = TupleState::kLeased, .lease = lease});
    StagingEffect effect;
    effect.edits = {{.after = tuple}, {.before = tuple}};
    store.Apply(effect);
  }
  EXPECT_EQ(store.revoked().size(), TupleStore::kMaxRevokedRanges);
  EXPECT_TRUE(store.WasAcknowledged(kLast - 2));
  for (int64_t lease = 1; lease < kLast; lease += 2) ASSERT_FALSE(store.WasAcknowledged(lease));
}

TEST_F(StagingTest, AnAlteredRecordIsRefusedOrLeavesAMapThatWorks) {
  Open({});
  for (int64_t key = 0; key < 4; ++key)
    ASSERT_OK(Put(key, key < 3 ? Keys{0, 1} : Keys{1}).status.get());
  ASSERT_OK(Take({.at_most = 2, .lease = kLongLease}).status.get());
  const std::vector<Encoded> pages = Pages(*map_, 1 << 20);
  int refused = 0;
  for (const std::vector<Encoded>& altered : AlterEachNumber(pages)) {
    const auto copy = Rebuild(*map_, altered);
    refused += copy.ok() ? 0 : 1;
    if (!copy.ok()) continue;
    EXPECT_OK(Rebuild(**copy, Pages(**copy, 1)));
    auto& map = static_cast<StagingMap&>(**copy);
    EXPECT_OK(Commit(map.Clear()));
    EXPECT_EQ(map.totals().bytes, 0);
  }
  EXPECT_GT(refused, 100);
}

// The rules of docs/staging.md, with nothing indexed: after each change it tries every waiter.
class Model {
 public:
  static constexpr int64_t kCapacity = 3;
  static constexpr int64_t kMemoryLimit = 40;
  static constexpr int64_t kMaxAttempts = 2;

  struct Item {
    TupleState state = TupleState::kIncomplete;
    std::map<int64_t, int64_t> bytes;  // By component.
    int64_t order = 0;
    int64_t attempts = 0;
  };
  struct Outcome {
    StatusCode code = StatusCode::kOk;
    Keys keys;
  };
  using Attempt = std::optional<Outcome>;  // None while it has to wait.

  explicit Model(bool is_ordered) : is_ordered_(is_ordered) {}

  Attempt Put(int64_t key, const Keys& indices, int64_t bytes_each) {
    if (closed) return Outcome{StatusCode::kFailedPrecondition};
    Item item = items.contains(key) ? items[key] : Item();
    for (const int64_t index : indices) {
      if (!item.bytes.emplace(index, bytes_each).second) return Outcome{StatusCode::kAlreadyExists};
    }
    const bool completes = item.bytes.size() == 2;
    if (Bytes() + bytes_each * std::ssize(indices) > kMemoryLimit) return std::nullopt;
    if (completes && In(TupleState::kReady).size() + In(TupleState::kLeased).size() >= kCapacity) {
      return std::nullopt;
    }
    if (completes) {
      item.state = TupleState::kReady;
      item.order = is_ordered_ ? key : ++completions_;
    }
    items[key] = item;
    return Outcome();
  }

  Attempt Take(const StagingMap::TakeRequest& request) {
    Keys ready = In(TupleState::kReady, request.key);
    if (closed && ready.empty() && In(TupleState::kLeased, request.key).empty()) {
      return Outcome{StatusCode::kOutOfRange};
    }
    if (std::ssize(ready) < (closed ? 1 : request.at_least)) return std::nullopt;
    std::ranges::sort(ready, {}, [&](int64_t key) { return items[key].order; });
    ready.resize(std::min(std::ssize(ready), request.at_most));
    for (const int64_t key : request.only_peek ? Keys() : ready) {
      items[key].state = TupleState::kLeased;
      ++items[key].attempts;
      if (request.lease == Micros(0)) items.erase(key);
    }
    return Outcome{.keys = ready};
  }

  void Release(int64_t key) {
    items[key].state =
        items[key].attempts < kMaxAttempts ? TupleState::kReady : TupleState::kFailed;
  }

  Keys In(TupleState state, std::optional<int64_t> only = {}) const {
    Keys keys;
    for (const auto& [key, item] : items) {
      if (item.state == state && only.value_or(key) == key) keys.push_back(key);
    }
    return keys;
  }

  int64_t Bytes() const {
    int64_t total = 0;
    for (const auto& [key, item] : items) {
      for (const auto& [index, bytes] : item.bytes)
        total += item.state != TupleState::kFailed ? bytes : 0;
    }
    return total;
  }

  std::map<int64_t, Item> items;
  bool closed = false;

 private:
  const bool is_ordered_;
  int64_t completions_ = 0;
};

class StagingModelTest : public StagingTest, public testing::WithParamInterface<int> {
 protected:
  struct Waiter {
    Call call;
    std::function<Model::Attempt()> attempt;
  };

  int64_t Below(int64_t end) { return static_cast<int64_t>(random_() % end); }

  void StartPut(int64_t key) {
    const Keys indices = std::array{Keys{0}, Keys{1}, Keys{0, 1}}.at(Below(3));
    const int64_t bytes = Below(13);
    waiters_.push_back(
        {Put(key, indices, bytes), [=, this] { return model_.Put(key, indices, bytes); }});
  }

  void StartTake(int64_t key) {
    StagingMap::TakeRequest request = {.lease = Below(3) > 0 ? kLongLease : Micros(0)};
    if (Below(2) == 0) {
      request.key = key;
      request.only_peek = Below(3) == 0;
    } else {
      request.at_most = 1 + Below(3);
      request.at_least = 1 + Below(request.at_most);
    }
    waiters_.push_back({Take(request), [=, this] { return model_.Take(request); }});
  }

  void EndLease() {
    if (leases_.empty()) return;
    const auto [lease, key] =
        leases_.at(leases_.size() - 1 - Below(std::min<int64_t>(5, std::ssize(leases_))));
    const bool is_held = held_.erase(lease) > 0;
    if (Below(2) == 0) {
      EXPECT_OK(Commit(map_->Release({lease})));
      if (is_held) model_.Release(key);
      return;
    }
    if (is_held) {
      acknowledged_.insert(lease);
      model_.items.erase(key);
    }
    EXPECT_EQ(Commit(map_->Acknowledge({lease})).code(),
              acknowledged_.contains(lease) ? StatusCode::kOk : StatusCode::kAborted);
  }

  void Step() {
    const int64_t key = Below(6) - 2;
    const int64_t choice = Below(100);
    if (choice < 35) return StartPut(key);
    if (choice < 55) return StartTake(key);
    if (choice < 80) return EndLease();
    if (choice < 93 && !waiters_.empty()) {
      const auto waiter = std::next(waiters_.begin(), Below(std::ssize(waiters_)));
      waiter->call.cancellation->Cancel();
      EXPECT_EQ(waiter->call.status.get().code(), StatusCode::kCancelled);
      waiters_.erase(waiter);
    } else if (choice < 99) {
      EXPECT_OK(Commit(map_->Discard({key})));
      for (const TupleState state : {TupleState::kIncomplete, TupleState::kFailed}) {
        if (!model_.In(state, key).empty()) model_.items.erase(key);
      }
    } else {
      EXPECT_OK(Commit(map_->Clear()));
      model_.items.clear();
      held_.clear();
    }
  }

  // Serves the earliest waiter that can be served, for as long as there is one.
  void Settle() {
    for (auto waiter = waiters_.begin(); waiter != waiters_.end();) {
      const Model::Attempt outcome = waiter->attempt();
      if (!outcome) {
        ++waiter;
        continue;
      }
      ASSERT_EQ(waiter->call.status.wait_for(std::chrono::seconds(20)), std::future_status::ready);
      ASSERT_EQ(waiter->call.status.get().code(), outcome->code);
      ASSERT_EQ(waiter->call.keys(), outcome->keys);
      for (const TuplePtr& tuple : *waiter->call.granted) {
        if (tuple->lease != 0) held_.insert(leases_.emplace_back(tuple->lease, tuple->key).first);
      }
      waiters_.erase(waiter);
      waiter = waiters_.begin();
    }
    ASSERT_EQ(Waiting(), waiters_.size());
  }

  void Compare(const StagingMap& map) {
    ASSERT_EQ(map.totals().bytes, model_.Bytes());
    ASSERT_EQ(map.totals().closed, model_.closed);
    for (const TupleState state :
         {TupleState::kIncomplete, TupleState::kReady, TupleState::kLeased, TupleState::kFailed}) {
      Keys keys;
      const StagingMap::Page page = map.Scan(state, {}, {}, 1 << 20).value();
      for (const TuplePtr& tuple : page.tuples) {
        keys.push_back(tuple->key);
        ASSERT_EQ(tuple->attempts, model_.items[tuple->key].attempts);
      }
      ASSERT_EQ(keys, model_.In(state));
    }
  }

  std::mt19937_64 random_{static_cast<uint64_t>(GetParam())};
  Model model_{GetParam() % 2 == 0};
  std::list<Waiter> waiters_;
  std::vector<std::pair<int64_t, int64_t>> leases_;  // All so far, with their keys.
  std::set<int64_t> held_;
  std::set<int64_t> acknowledged_;
};

TEST_P(StagingModelTest, RandomOpsAndWaitsGoAsInTheModel) {
  Open({.capacity = Model::kCapacity,
        .memory_limit = Model::kMemoryLimit,
        .max_attempts = Model::kMaxAttempts},
       GetParam() % 2 == 0 ? StagingMap::kOrderedKind : StagingMap::kUnorderedKind);
  for (int step = 0; step < 1200; ++step) {
    SCOPED_TRACE(step);
    if (step == 1100) {
      ASSERT_OK(Commit(map_->Close()));
      model_.closed = true;
    } else {
      Step();
    }
    ASSERT_NO_FATAL_FAILURE(Settle());
    ASSERT_NO_FATAL_FAILURE(Compare(*map_));
    if (step % 20 != 0) continue;
    const auto copy = Rebuild(*map_, Pages(*map_, 1 + Below(2000)));
    ASSERT_OK(copy);
    ASSERT_NO_FATAL_FAILURE(Compare(static_cast<const StagingMap&>(**copy)));
  }
}

INSTANTIATE_TEST_SUITE_P(Seeds, StagingModelTest, testing::Range(0, 6));

}  // namespace
}  // namespace tensoryard
