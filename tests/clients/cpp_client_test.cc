// The C++ client against the built daemon.
#include <malloc.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <cmath>
#include <csignal>
#include <cstdio>
#include <filesystem>
#include <fstream>
#include <numeric>
#include <thread>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "client/cpp/client.h"
#include "tensor/testing.h"

namespace tensoryard::client {
namespace {

class Daemon {
 public:
  explicit Daemon(const std::string& listen = "127.0.0.1:0",
                  const char* flag = "--max-message-size=1MiB") {
    int out[2];
    EXPECT_EQ(pipe(out), 0);
    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_adddup2(&actions, out[1], STDOUT_FILENO);
    const std::string folder =
        testing::TempDir() + "/" + testing::UnitTest::GetInstance()->current_test_info()->name();
    const char* argv[] = {"server/tensoryard-server",
                          "--listen",
                          listen.c_str(),
                          "--data-dir",
                          folder.c_str(),
                          flag,
                          "--log-level=warning",
                          "--http=off",
                          nullptr};
    EXPECT_EQ(posix_spawn(&pid_, argv[0], &actions, nullptr, const_cast<char**>(argv), environ), 0);
    posix_spawn_file_actions_destroy(&actions);
    close(out[1]);
    char line[100] = {};
    EXPECT_GT(read(out[0], line, sizeof(line) - 1), 0);
    close(out[0]);
    const absl::string_view text = absl::StripAsciiWhitespace(line);
    address_ = std::string(text.substr(text.rfind(' ') + 1));
  }
  ~Daemon() {
    kill(pid_, SIGKILL);
    waitpid(pid_, nullptr, 0);
  }

  const std::string& address() const { return address_; }
  void Pause() const {
    kill(pid_, SIGSTOP);
    waitpid(pid_, nullptr, WUNTRACED);
  }
  void Resume() const { kill(pid_, SIGCONT); }

 private:
  pid_t pid_ = 0;
  std::string address_;
};

Tensor Count(int64_t size) {
  std::vector<int64_t> numbers(size);
  std::iota(numbers.begin(), numbers.end(), 0);
  return Ints(numbers);
}

class ClientTest : public testing::Test {
 protected:
  std::unique_ptr<Daemon> daemon_ = std::make_unique<Daemon>();
  const Client yard_ = Client::Connect(daemon_->address()).value();
  const Container ads_ = yard_.container("ads");
  const Table table_ = ads_.OpenOrCreateTable("t", {.value_dtype = DType::kInt64}).value();
};

TEST_F(ClientTest, SingleKeysFromManyThreadsGetWhatTheyWouldAlone) {
  ASSERT_OK(
      yard_.Run({"MutableDenseHashTableV2",
                 {{"empty_key", Tensor::Scalar<int64_t>(0)}},
                 {{"container", "ads"}, {"shared_name", "d"}, {"value_dtype", DType::kInt64}}}));
  const Table table = ads_.OpenTable("d").value();
  std::vector<std::jthread> threads;
  threads.emplace_back([&] {
    for (int call = 0; call < 30; ++call)
      EXPECT_FAILS(table.Find(Ints({0})), kInvalidArgument, "key 0 is reserved");
  });
  for (int64_t key = 1; key < 24; ++key) {
    threads.emplace_back([&, key] {
      const auto shaped = [&](int64_t n) { return key % 2 == 0 ? Ints({n}) : Tensor::Scalar(n); };
      for (int64_t value = key * 100; value < key * 100 + 20; ++value) {
        EXPECT_OK(table.Insert(shaped(key), shaped(value)));
        for (int call = 0; call < 10; ++call) EXPECT_EQ(*table.Find(shaped(key)), shaped(value));
      }
    });
  }
}

TEST_F(ClientTest, AModelOfManyPagesIsPublishedInATransactionAndFollowedThroughARollback) {
  const Model model = ads_.OpenOrCreateModel("m").value();
  EXPECT_FAILS(model.Latest(), kNotFound, "no version");
  const Components tensors = {{"a", Count(200'001)}, {"b", Ints({})}, {"c", Floats({1, 2})}};
  ASSERT_OK(ads_.Transact({model.Upload(tensors).value()}));
  ASSERT_OK(ads_.Snapshot("one"));
  EXPECT_EQ(*model.Publish({{"a", Ints({2})}}), 2);
  const Weights second = model.Wait({}).value();
  EXPECT_FAILS(model.Wait(second, {absl::Milliseconds(100)}), kDeadlineExceeded, "");
  EXPECT_EQ(model.Get(1)->tensors, tensors);
  ASSERT_OK(ads_.Rollback("one"));
  EXPECT_EQ(model.Wait(second)->tensors, tensors);
}

TEST_F(ClientTest, AReplayBufferGivesItemsByPriority) {
  const ReplayBuffer buffer =
      ads_.OpenOrCreateReplayBuffer("r", {.dtypes = {DType::kInt64}, .names = {"x"}, .capacity = 2})
          .value();
  EXPECT_EQ(*buffer.Add({{"x", Ints({5, 6, 7})}}), 0);
  EXPECT_FAILS(buffer.Add({{"y", Ints({5})}}), kInvalidArgument, "exactly the components");
  ASSERT_OK(buffer.UpdatePriorities({0, 2}, {9, 0}));
  const ReplayBatch batch = buffer.Sample(2).value();
  EXPECT_EQ(batch.components.at("x"), Ints({6, 6}));
  EXPECT_THAT(batch.keys, testing::ElementsAre(1, 1));
  EXPECT_THAT(batch.probabilities, testing::ElementsAre(1, 1));
}

TEST_F(ClientTest, RolloutsAreFilledAndTakenInFreshGroups) {
  const StagingMap map =
      ads_.OpenOrCreateStagingMap("s", {.dtypes = {DType::kInt64, DType::kInt64}, .group_size = 2})
          .value();
  ASSERT_OK(map.SetMinVersion(1));
  for (int64_t key = 0; key < 4; ++key) {
    ASSERT_OK(map.Put(key, {{"0", Ints({key})}}, {.group = key / 2, .version = key}));
    ASSERT_OK(map.Fill(map.Take({.lacking = {"1"}}).value(), {{"1", Ints({key})}}));
  }
  const std::vector<StagedTuple> group = map.TakeGroups({1}).value();
  ASSERT_EQ(group.size(), 2);
  EXPECT_EQ(group[1].group, 1);
  EXPECT_EQ(group[1].version, 3);
  EXPECT_EQ(map.Stats()->stale, 2);
}

// Whether this process has an area of shared memory.
bool HasArea() {
  std::ifstream maps("/proc/self/maps");
  for (std::string line; std::getline(maps, line);) {
    if (absl::StrContains(line, "memfd:tensoryard")) return true;
  }
  return false;
}

TEST(TransportTest, EachGivesTheSameRows) {
  const std::string path = absl::StrCat("unix:/tmp/tensoryard-test-", getpid());
  for (const std::string& listen : {std::string("127.0.0.1:0"), path}) {
    for (const bool shares : {true, false}) {
      const Daemon daemon(listen, shares ? "--shared-memory=on" : "--shared-memory=off");
      const Client yard = Client::Connect(daemon.address()).value();
      const Table table =
          yard.container("c").OpenOrCreateTable("t", {.value_dtype = DType::kInt64}).value();
      for (const int64_t count : {0, 1, 300, 5000, 70'000, 2, 2'200'000, 70'000}) {
        if (count < 100'000) ASSERT_OK(table.Insert(Count(count), Count(count)));
        const Tensor found = table.Find(Count(count)).value();
        const int64_t known = std::min<int64_t>(count, 70'000);
        EXPECT_EQ(found.Rows(0, known), Count(known));
      }
      EXPECT_EQ(HasArea(), shares);
    }
  }
  std::filesystem::remove(path.substr(5));
}

TEST_F(ClientTest, AResultKeepsItsRowsWhileOthersComeAndGo) {
  constexpr int64_t kKeys = 20'000;
  ASSERT_OK(table_.Insert(Count(kKeys), Count(kKeys)));
  const Tensor view = table_.Find(Count(kKeys))->Rows(0, 100);
  ASSERT_OK(table_.Remove(Count(kKeys)));
  for (int call = 0; call < 5; ++call) {
    Tensor rows = table_.Find(Count(kKeys)).value();
    EXPECT_EQ(rows, *Tensor::Zeros(DType::kInt64, {kKeys}));
    std::ranges::fill(rows.mutable_values<int64_t>(), -1);
  }
  EXPECT_EQ(view, Count(100));
}

// In a new process, since other tests free large blocks, which raises malloc's threshold too.
TEST(ClientDeathTest, LeavesTheProgramsAllocatorAlone) {
  testing::FLAGS_gtest_death_test_style = "threadsafe";
  const auto is_mapped_after_connecting = [] {
    const Daemon daemon;
    if (!Client::Connect(daemon.address()).ok()) return false;
    const size_t before = mallinfo2().hblks;
    void* volatile block = std::malloc(8 << 20);
    const bool is_mapped = mallinfo2().hblks > before;
    std::free(block);
    return is_mapped;
  };
  EXPECT_EXIT(_exit(is_mapped_after_connecting() ? 0 : 1), testing::ExitedWithCode(0), "");
}

TEST_F(ClientTest, TrainsATableAndFollowsIt) {
  const Container box = yard_.container("box");
  const Attrs settings = {{"initializer", "constant"},
                          {"value", 4},
                          {"optimizer", "adagrad"},
                          {"initial_accumulator", 0}};
  ASSERT_OK(box.OpenOrCreateTable("t", {.settings = settings}));
  const Table table = box.OpenOrCreateTable("t", {}).value();
  EXPECT_EQ(table.layout().settings.at("learning_rate"), AttrValue(0.01));
  EXPECT_FAILS(box.OpenOrCreateTable("t", {.settings = {{"optimizer", "sgd"}}}), kInvalidArgument,
               "optimizer");
  const std::string start = box.ReadChanges("").value().position;

  const Pooling bags = {.offsets = Ints({0, 2}), .weights = Floats({1, 2, 0})};
  EXPECT_EQ(table.LookupPooled(Ints({1, 1, 2}), bags).value(), Floats({12, 0}));
  ASSERT_OK(
      table.ApplyGradients(Ints({1, 1, 2}), Floats({2, 2}), {.learning_rate = 1, .pooling = bags}));
  EXPECT_EQ(table.Lookup(Ints({1, 2})).value(), Floats({3, 4}));
  EXPECT_EQ(table.FindPooled(Ints({1, 9}), {Pooling::Combiner::kMean}).value(),
            Tensor::Scalar(1.5F));
  ASSERT_OK(table.Remove(Ints({2})));
  ASSERT_OK(table.ExportPagesWithSlots([](const Rows&, const Tensor& slots) {
    EXPECT_EQ(slots.Flatten(), Floats({36}));
    return absl::OkStatus();
  }));

  const ChangePage page = box.ReadChanges(start).value();
  ASSERT_EQ(page.changes.size(), 3);
  EXPECT_EQ(page.changes[1].rows.values, Floats({3}));
  EXPECT_EQ(page.changes[2].type, Change::Type::kRemoved);
  EXPECT_TRUE(page.caught_up);
}

TEST_F(ClientTest, ATieredTableIsPrefetchedAndSearched) {
  const Table table =
      ads_.OpenOrCreateTable("tiered", {.settings = {{"memory_bytes", 1 << 20}}}).value();
  ASSERT_OK(table.Insert(Ints({1, 2, 3, 4}), Floats({5, 9, 7, 9})));
  ASSERT_OK(table.Prefetch(Ints({1, 8})));
  const TopRows best = table.TopK(Tensor::Scalar(2.0F), 3).value();
  EXPECT_EQ(best.keys, Ints({2, 4, 3}));
  EXPECT_EQ(best.scores, Floats({18, 18, 14}));
  EXPECT_FAILS(table.TopK(Tensor::Scalar(2.0F), 3, "hamming"), kInvalidArgument, "hamming");
}

TEST_F(ClientTest, TablesAreSharedCheckedAndPinned) {
  ASSERT_OK(table_.Insert(Ints({1, 2}), Ints({10, 20})));
  const Table again = Client::Connect(daemon_->address())->container("ads").OpenTable("t").value();
  ASSERT_OK(again.Remove(Ints({1})));
  EXPECT_EQ(*table_.FindOr(Ints({1, 2}), Tensor::Scalar<int64_t>(-1)), Ints({-1, 20}));
  EXPECT_EQ(*table_.Contains(Ints({1, 2})), Tensor::Vector<bool>({false, true}));
  EXPECT_FAILS(ads_.OpenOrCreateTable("t", {DType::kInt64, DType::kInt64, {3}}), kInvalidArgument,
               "value_shape [], not [3]");

  EXPECT_EQ(yard_.ListContainers()->at(0).resource_count, 1);
  ASSERT_OK(again.Delete());
  ASSERT_OK(ads_.OpenOrCreateTable("t", {}));
  EXPECT_FAILS(table_.Size(), kNotFound, "was deleted");
  EXPECT_EQ(*ads_.Reset(), 1);
}

TEST_F(ClientTest, TransfersOverTheMessageLimitArePagedOrRefused) {
  const Tensor big = Count(300'000);
  EXPECT_FAILS(table_.Insert(big, big), kResourceExhausted, "message limit of 1.0 MiB");
  ASSERT_OK(table_.Replace({big, big}));
  const Rows rows = table_.Export().value();
  EXPECT_EQ(rows.keys.size(), 300'000);
  EXPECT_EQ(rows.keys, rows.values);

  const Variable variable = ads_.OpenOrCreateVariable("v", big).value();
  EXPECT_EQ(*variable.Read(), big);
  EXPECT_EQ(*variable.ReadSlice({Range{.end = -1}}), Count(299'999));
  EXPECT_FAILS(variable.Assign(Count(300'001)), kInvalidArgument, "int64[300000]");

  const std::string text(100'000, 'x');
  const Tensor texts = Strings(std::vector<absl::string_view>(30, text));
  EXPECT_EQ(*ads_.OpenOrCreateVariable("s", texts)->Read(), texts);
}

TEST_F(ClientTest, AnImportThatIsNotCommittedChangesNothing) {
  ASSERT_OK(table_.Insert(Ints({1}), Ints({1})));
  ASSERT_OK(ads_.ImportTable("t", table_.layout())->Append({Count(9), Count(9)}));
  EXPECT_EQ(*table_.Size(), 1);
}

TEST_F(ClientTest, VariablesSliceAsInNumPy) {
  const Variable v = ads_.OpenOrCreateVariable("v", *Count(6).Reshape({2, 3})).value();
  ASSERT_OK(v.AssignSlice({Ellipsis{}, Range{.step = -2}}, Ints({8, 9})));
  ASSERT_OK(v.ScatterAdd(Ints({1, 1}), Tensor::Scalar<int64_t>(10)));
  ASSERT_OK(v.AssignSub(Shaped<int64_t>({2, 3}, {0, 0, 0, 0, 0, 1})));
  EXPECT_EQ(*v.ReadSlice({-1, NewAxis{}}), Shaped<int64_t>({1, 3}, {29, 24, 27}));
  EXPECT_EQ(*v.Gather(Tensor::Scalar<int32_t>(0)), Ints({9, 1, 8}));
}

TEST_F(ClientTest, ABatchChainsOutputsAndNamesTheFailedOp) {
  const Op unnamed = {
      "MutableHashTableV2", {}, {{"key_dtype", DType::kInt64}, {"value_dtype", DType::kInt64}}};
  const Op size = {"LookupTableSizeV2", {{"table_handle", OutputRef{0}}}};
  EXPECT_EQ(std::get<Tensor>(yard_.Execute({unnamed, size})->at(1).at(0)),
            Tensor::Scalar<int64_t>(0));
  EXPECT_FAILS(yard_.Execute({table_.InsertOp(Ints({1}), Ints({1})), table_.FindOp(Floats({1}))}),
               kInvalidArgument, "op 1 (LookupTableFindV2)");
  EXPECT_EQ(*table_.Size(), 1);
}

TEST_F(ClientTest, ThreadsShareOneClient) {
  const Variable sum = ads_.OpenOrCreateVariable("sum", Ints({0})).value();
  std::vector<std::jthread> threads(8);
  for (auto& thread : threads) {
    thread = std::jthread([&] {
      for (int i = 0; i < 100; ++i) EXPECT_OK(sum.AssignAdd(Ints({1})));
    });
  }
  threads.clear();
  EXPECT_EQ(*sum.Read(), Ints({800}));
}

TEST_F(ClientTest, AStalledDaemonTimesOutAndTheClientCarriesOn) {
  daemon_->Pause();
  EXPECT_FAILS(table_.Size({absl::Milliseconds(50)}), kDeadlineExceeded, "within 50ms");
  EXPECT_FAILS(Client::Connect(daemon_->address(), {.connect_timeout = absl::Milliseconds(50)}),
               kUnavailable, "is it running");
  daemon_->Resume();
  EXPECT_EQ(*table_.Size(), 0);
}

TEST_F(ClientTest, ADeadDaemonIsUnavailableOnceTheTimeoutPasses) {
  const std::string address = daemon_->address();
  daemon_.reset();
  EXPECT_FAILS(table_.Size({absl::Milliseconds(200)}), kUnavailable, address);
  EXPECT_FAILS(yard_.CheckHealth(), kUnavailable, address);
}

TEST_F(ClientTest, CallsOutlastKillsAndEachWriteAppliesOnce) {
  ASSERT_OK(ads_.SetDurability(Durability::kSync));
  const Variable counter = ads_.OpenOrCreateVariable("counter", Ints({0})).value();
  const Tensor big = Count(300'000);
  const std::string backup = testing::TempDir() + "/kills.backup";
  std::atomic<int64_t> added = 0;
  std::atomic<int> transfers = 0;
  {
    std::vector<std::jthread> users;
    for (int i = 0; i < 3; ++i) {
      users.emplace_back([&](const std::stop_token& stop) {
        for (; !stop.stop_requested(); ++added) EXPECT_OK(counter.AssignAdd(Ints({1})));
      });
    }
    users.emplace_back([&](const std::stop_token& stop) {
      for (; !stop.stop_requested(); ++transfers) {
        EXPECT_OK(table_.Replace({big, big}));
        EXPECT_EQ(table_.Export().value().keys.size(), big.size());
        EXPECT_OK(ads_.Backup(backup));
        EXPECT_OK(yard_.container("copy").Restore(backup));
        EXPECT_EQ(yard_.container("copy").Reset().value(), 2);
      }
    });
    const std::string address = daemon_->address();
    for (int kill = 0; kill < 15; ++kill) {
      for (const int64_t before = added; added < before + 1 + kill * kill;)
        std::this_thread::yield();
      daemon_.reset();
      daemon_ = std::make_unique<Daemon>(address);
    }
  }
  EXPECT_EQ(*counter.Read(), Ints({added}));
  EXPECT_GT(transfers, 0);
  EXPECT_EQ(ads_.GetInfo()->durability, Durability::kSync);
}

TEST_F(ClientTest, AStagingMapHandsOverTuplesUnderLeases) {
  const StagingLayout layout = {{DType::kInt64, DType::kString}, {"ids", "text"}};
  const StagingMap map = ads_.OpenOrCreateStagingMap("m", layout).value();
  EXPECT_FAILS(ads_.OpenOrCreateStagingMap("m", {{DType::kInt64}}), kInvalidArgument, "dtypes");
  ASSERT_OK(map.Put(1, {{"text", Strings({"a"})}}));
  EXPECT_FAILS(map.TakeKey(1, {.call = {absl::Milliseconds(300)}}), kDeadlineExceeded,
               "lacks \"ids\"");
  ASSERT_OK(ads_.OpenStagingMap("m")->Put(1, {{"ids", Ints({5, 6})}}));
  EXPECT_EQ(map.Peek(1)->components.at("ids"), Ints({5, 6}));

  const StagedTuple first = map.Take({.lease = absl::Milliseconds(1)}).value();
  const StagedTuple second = map.Take().value();
  EXPECT_EQ(second.attempts, 2);
  EXPECT_EQ(second.components.at("text"), Strings({"a"}));
  EXPECT_FAILS(map.Ack({first.lease_id}), kAborted, "is not held");
  EXPECT_OK(map.Renew({second.lease_id}));
  EXPECT_OK(map.Ack({second.lease_id}));
  EXPECT_OK(map.Ack({second.lease_id}));
  EXPECT_EQ(map.TakeBatch({.at_most = 3, .within = absl::ZeroDuration()})->size(), 0);
  EXPECT_EQ(map.Stats()->tuple_bytes, 0);
}

TEST_F(ClientTest, ConsumeSetsAsideWhatKeepsFailingAndStopsAtTheClose) {
  const StagingMap map = ads_.OpenOrCreateStagingMap(
                                 "m", {.dtypes = {DType::kInt64}, .capacity = 2, .max_attempts = 2})
                             .value();
  const std::jthread producer([&] {
    for (int64_t key = 0; key < 6; ++key) EXPECT_OK(map.Put(key, {{"0", Ints({key})}}));
    EXPECT_OK(map.Close());
  });
  std::vector<int64_t> seen;
  const auto work = [&](const StagedTuple& tuple) {
    seen.push_back(tuple.key);
    return tuple.key == 3 ? absl::InternalError("poison") : absl::OkStatus();
  };
  EXPECT_FAILS(map.Consume(work), kInternal, "poison");
  EXPECT_FAILS(map.Consume(work), kInternal, "poison");
  EXPECT_FAILS(map.Consume(work), kFailedPrecondition, "1 of its tuples have failed");
  EXPECT_OK(map.Consume(work, {.allow_failed = true}));
  EXPECT_THAT(seen, testing::ElementsAre(0, 1, 2, 3, 3, 4, 5));

  EXPECT_OK(map.Scan("failed", [&](const StagedTuple& tuple) { return map.Requeue(tuple.key); }));
  EXPECT_EQ(map.Take({.lease = std::nullopt})->key, 3);
  EXPECT_FAILS(map.Take(), kOutOfRange, "closed and drained");
}

TEST_F(ClientTest, SlowWorkKeepsItsLeaseAndAFailedListGivesWhatItTook) {
  const StagingMap map = ads_.OpenOrCreateStagingMap("m", {{DType::kInt64}}).value();
  ASSERT_OK(yard_.Execute({map.PutOp(1, {{"0", Ints({1})}}), map.PutOp(2, {{"0", Ints({2})}})}));
  const Op take_two = {"StagingMapTake", {{"map", map.handle()}, {"key", Ints({2})}}};
  std::vector<Outputs> outputs;
  EXPECT_FAILS(yard_.ExecuteInto({take_two, take_two}, outputs, {absl::Milliseconds(300)}),
               kDeadlineExceeded, "op 1");
  EXPECT_EQ(std::get<Tensor>(outputs.at(0).at(0)), Ints({2}));

  ASSERT_OK(map.Close());
  const auto work = [](const StagedTuple& tuple) {
    EXPECT_EQ(tuple.attempts, 1);
    absl::SleepFor(absl::Seconds(1.5));
    return absl::OkStatus();
  };
  EXPECT_OK(map.Consume(work, {.lease = absl::Seconds(1)}));
}

TEST_F(ClientTest, AWaitOutlastsTheClientsTimeoutAndARestart) {
  const std::string address = daemon_->address();
  const Client brief = Client::Connect(address, {.timeout = absl::Seconds(3)}).value();
  const StagingMap map =
      brief.container("ads").OpenOrCreateStagingMap("m", {{DType::kInt64}}).value();
  const std::jthread consumer([&] { EXPECT_EQ(map.Take().value().key, 9); });
  absl::SleepFor(absl::Seconds(3.2));
  daemon_.reset();
  daemon_ = std::make_unique<Daemon>(address);
  EXPECT_OK(ads_.OpenStagingMap("m")->Put(9, {{"0", Ints({1})}}));
}

TEST_F(ClientTest, AQuantileStreamTakesPartsOfAnySizeOnce) {
  const QuantileStream stream = ads_.OpenOrCreateQuantileStream("q", {}).value();
  std::vector<double> values(300'000);
  std::iota(values.begin(), values.end(), 1);
  const AddOptions options = {.weights = Tensor::Vector<double>(std::vector(values.size(), 2.0)),
                              .part = "p"};
  EXPECT_TRUE(stream.Add(Tensor::Vector<double>(values), options).value());
  EXPECT_FALSE(stream.Add(Tensor::Vector<double>(values), options).value());
  EXPECT_TRUE(stream.Add(Floats({NAN})).value());
  EXPECT_FAILS(stream.Add(Ints({1})), kInvalidArgument, "float32 or float64");

  const FeatureQuantiles read = stream.Quantiles({0.5, 1})->at(0);
  EXPECT_THAT(read.quantiles, testing::ElementsAre(testing::DoubleNear(150'000, 300), 300'000));
  EXPECT_EQ(read.weight, 600'000);
  EXPECT_EQ(read.nan_count, 1);
  EXPECT_FAILS(stream.Bucketize(Floats({1})), kFailedPrecondition, "no boundaries");
  const Boundaries flushed = stream.Flush(4).value();
  EXPECT_EQ(flushed, ads_.OpenQuantileStream("q")->GetBoundaries().value());
  EXPECT_EQ(*stream.Bucketize(Floats({0, 1e5, 1e9, NAN})), Tensor::Vector<int32_t>({0, 1, 3, -1}));
  ASSERT_OK(stream.SetBoundaries({{1, 2}}));
  EXPECT_EQ(*stream.Bucketize(Floats({1, 1.5})), Tensor::Vector<int32_t>({0, 1}));
}

TEST_F(ClientTest, ADatasetIsReadWholeOrAsAJobThatResumes) {
  const Pipeline pipeline = Pipeline::FromTensorSlices({Count(6), Count(6)}).Shuffle(4, 7).Batch(1);
  const Dataset dataset = ads_.RegisterDataset("d", pipeline).value();
  EXPECT_FAILS(ads_.RegisterDataset("d", pipeline.Take(1)), kInvalidArgument, "another pipeline");
  std::vector<int64_t> seen;
  size_t fail_at = SIZE_MAX;
  const auto work = [&](const TensorList& element) {
    if (seen.size() == fail_at) return absl::InternalError("stop");
    seen.push_back(element.at(1).values<int64_t>()[0]);
    return absl::OkStatus();
  };
  ASSERT_OK(dataset.Read(work));
  const std::vector<int64_t> whole = std::exchange(seen, {});
  EXPECT_THAT(whole, testing::ElementsAre(0, 4, 2, 3, 5, 1));

  fail_at = 2;
  EXPECT_FAILS(dataset.Read(work, {.job = "j"}), kInternal, "stop");
  EXPECT_EQ(dataset.ListJobs()->at(0).acknowledged, 2);
  fail_at = SIZE_MAX;
  ASSERT_OK(ads_.OpenDataset("d")->Read(work, {.job = "j"}));
  EXPECT_EQ(seen, whole);
  ASSERT_OK(dataset.DeleteJob("j"));
  EXPECT_EQ(dataset.ListJobs()->size(), 0);
}

TEST_F(ClientTest, ATransactionPassesAnElementOnOnce) {
  const Dataset dataset = ads_.RegisterDataset("d", Pipeline::FromTensorSlices({Count(1)})).value();
  const StagingMap map = ads_.OpenOrCreateStagingMap("m", {{DType::kInt64}}).value();
  const Tensor one = Tensor::Scalar<int64_t>(1);
  const Variable count = ads_.OpenOrCreateVariable("count", one).value();
  const LeasedElement element = dataset.Take({.job = "j"}).value();
  const std::vector<Op> pass_on = {count.AssignAddOp(one), element.ack,
                                   map.PutOp(element.index, {{"0", element.components.at(0)}}),
                                   count.ReadOp()};
  EXPECT_EQ(ads_.Transact(pass_on).value().at(3).at(0), Value(Tensor::Scalar<int64_t>(2)));
  EXPECT_FAILS(ads_.Transact(pass_on), kAborted, "op 1 (DatasetJobAck)");
  EXPECT_FAILS(dataset.Take({.job = "j"}), kOutOfRange, "has finished");

  const Op ack = map.AckOp({map.Take().value().lease_id});
  EXPECT_FAILS(ads_.Transact({ack, count.ExpectOp(one)}), kAborted, "is not the expected 1");
  EXPECT_OK(ads_.Transact({ack, count.ExpectOp(Tensor::Scalar<int64_t>(2))}));
  EXPECT_EQ(map.Stats()->tuple_bytes, 0);
}

TEST_F(ClientTest, ARollbackBringsAJobBackAndNoEpochIsSkipped) {
  const Dataset dataset = ads_.RegisterDataset("d", Pipeline::FromTensorSlices({Count(3)})).value();
  int64_t count = 0;
  const auto work = [&](const TensorList&) {
    ++count;
    return absl::OkStatus();
  };
  EXPECT_EQ(ads_.Snapshot("s").value().resource_count, 2);
  EXPECT_FAILS(ads_.Snapshot("s"), kAlreadyExists, "it exists");
  ASSERT_OK(dataset.Read(work, {.job = "j"}));
  ASSERT_OK(ads_.Rollback("s"));
  EXPECT_FAILS(dataset.Read(work, {.job = "j", .epoch = 1}), kFailedPrecondition, "epoch 0");
  ASSERT_OK(dataset.Read(work, {.job = "j"}));
  EXPECT_EQ(count, 6);
  EXPECT_EQ(ads_.ListSnapshots().value().at(0).name, "s");
  ASSERT_OK(ads_.DeleteSnapshot("s"));
  EXPECT_FAILS(ads_.Rollback("s"), kNotFound, "has no snapshot");
}

TEST(SocketTest, MessagesOfEverySizeArriveWhole) {
  const Daemon daemon("127.0.0.1:0", "--max-message-size=64MiB");
  const Client yard = Client::Connect(daemon.address()).value();
  std::vector<int64_t> sizes = {0, 5'000'000};
  // Around the edges of sharing, of the buffer, of the first window and of a frame.
  for (const int64_t edge : {2 << 10, 24 << 10, 64 << 10, 1 << 20}) {
    for (int64_t size = edge / 8 - 12; size <= edge / 8 + 2; ++size) sizes.push_back(size);
  }
  for (const int64_t size : sizes) {
    const Tensor zeros = Tensor::Zeros(DType::kInt64, {size}).value();
    const Variable v =
        yard.container("c").OpenOrCreateVariable(std::to_string(size), zeros).value();
    const Tensor value = Count(size);
    const auto outputs =
        yard.Execute({v.AssignSliceOp({Ellipsis{}}, value), v.ReadSliceOp({Ellipsis{}})});
    ASSERT_OK(outputs);
    EXPECT_TRUE(std::get<Tensor>(outputs->at(1).at(0)) == value) << size;
  }
}

TEST(SocketTest, AConnectionThatTheDaemonHasClosedForSilenceIsReplaced) {
  const auto open_files = [] {
    return std::distance(std::filesystem::directory_iterator("/proc/self/fd"), {});
  };
  const Daemon daemon("127.0.0.1:0", "--client-timeout=2");
  const Client yard = Client::Connect(daemon.address()).value();
  const Variable v = yard.container("c").OpenOrCreateVariable("v", Ints({0})).value();
  for (int call = 0; call < 3; ++call) ASSERT_OK(v.AssignAdd(Ints({1})));
  const auto before = open_files();
  absl::SleepFor(absl::Seconds(2.5));
  for (int call = 0; call < 3; ++call) ASSERT_OK(v.AssignAdd(Ints({1})));
  EXPECT_EQ(*v.Read(), Ints({6}));
  EXPECT_EQ(open_files(), before);
}

}  // namespace
}  // namespace tensoryard::client
