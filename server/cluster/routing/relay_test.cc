#include "server/cluster/routing/relay.h"

#include <numeric>

#include "grpcpp/generic/async_generic_service.h"
#include "grpcpp/security/server_credentials.h"
#include "grpcpp/server.h"
#include "grpcpp/server_builder.h"
#include "server/cluster/core/testing.h"
#include "wire/conversion.h"

namespace tensoryard::cluster {
namespace {

// Listens at a shard's address, records the relayed ops, and answers them as a test tells it to.
class ScriptedShard {
 public:
  struct Request {
    peer::Relay relay;
    Tensor keys;
  };

  explicit ScriptedShard(const std::string& address) {
    grpc::ServerBuilder builder;
    builder.AddListeningPort(address, grpc::InsecureServerCredentials());
    builder.RegisterAsyncGenericService(&service_);
    queue_ = builder.AddCompletionQueue();
    server_ = builder.BuildAndStart();
    thread_ = std::thread([this] {
      while (ServeOne()) {
      }
    });
  }
  ~ScriptedShard() {
    server_->Shutdown();
    thread_.join();
    queue_->Shutdown();
    while (AwaitStep()) {
    }
  }

  // By default a shard gives each key as its own row.
  std::function<absl::StatusOr<Outputs>(const Request&)> answer = [](const Request& request) {
    return Outputs{request.keys};
  };
  std::vector<Request> requests;

 private:
  bool AwaitStep() {
    void* tag = nullptr;
    bool is_ok = false;
    return queue_->Next(&tag, &is_ok) && is_ok;
  }

  bool ServeOne() {
    grpc::GenericServerContext context;
    grpc::GenericServerAsyncReaderWriter call(&context);
    service_.RequestCall(&context, &call, queue_.get(), queue_.get(), this);
    if (!AwaitStep()) return false;
    grpc::ByteBuffer bytes;
    call.Read(&bytes, this);
    if (!AwaitStep()) return true;
    Request& request = requests.emplace_back();
    absl::StatusOr<Attachments> attached;
    EXPECT_OK(DecodeFrame(bytes, {}, request.relay, attached));
    request.keys =
        FromProto(request.relay.request().ops(0).inputs().at("keys").tensor(), *attached, {})
            .value();
    if (const absl::StatusOr<Outputs> outputs = answer(request); outputs.ok()) {
      v1::ExecuteResponse response;
      Attachments attachments;
      v1::OpResult& result = *response.add_results();
      for (const Value& output : *outputs)
        EXPECT_OK(ToProto(output, v1::ATTACHED, {}, *result.add_outputs(), attachments));
      EncodeFrame(response, attachments, bytes);
      call.WriteAndFinish(bytes, {}, grpc::Status::OK, this);
    } else {
      call.Finish({static_cast<grpc::StatusCode>(outputs.status().code()),
                   std::string(outputs.status().message())},
                  this);
    }
    AwaitStep();
    return true;
  }

  grpc::AsyncGenericService service_;
  std::unique_ptr<grpc::ServerCompletionQueue> queue_;
  std::unique_ptr<grpc::Server> server_;
  std::thread thread_;
};

class RelayTest : public ClusterTest {
 protected:
  RelayTest() {
    std::vector<int64_t> numbers(100);
    std::iota(numbers.begin(), numbers.end(), 0);
    keys_ = Ints(numbers);
    const Handle name = {"c", "t", "table"};
    EXPECT_OK(call_.SetInput("table_handle", name, {}));
    EXPECT_OK(call_.SetInput("keys", keys_, {}));
    placement_.keys = KeySplit::Of(keys_, 0);
    placement_.hash_slots = placement_.keys->hash_slots();
    placement_.subject = name;
    placement_.row_shape = Shape();
  }

  absl::StatusOr<Outputs> Split() {
    return Await<absl::StatusOr<Outputs>>(
        [&](const auto& done) { relay_.Split(op_, placement_, done); });
  }

  // The keys of the op that are in `hash_slots`.
  Tensor KeysIn(const HashSlotSet& hash_slots) const {
    return placement_.keys->Take(keys_, placement_.keys->PlacesIn(hash_slots), {}).value();
  }

  ScriptedShard shard_a_{a_.settings.address};
  ScriptedShard shard_b_{b_.settings.address};
  GuestScopes scopes_{a_.context};
  Relay relay_{a_.context, scopes_};
  // The op matters only for its declaration: it has keys, and one output.
  OpCall call_{*FindOp("TableContains").value(), "TableContains"};
  Router::ForwardedOp op_ = {.call = &call_, .access = Access::Unrestricted(), .id = {"client", 7}};
  Tensor keys_;
  Placement placement_ = {.kind = Placement::Kind::kKeys};
};

TEST_F(RelayTest, EachShardGetsItsOwnKeysAndTheOutputsComeInTheCallersOrder) {
  EXPECT_EQ(std::get<Tensor>(Split().value().at(0)), keys_);
  for (const auto& [name, shard] : {std::pair("a", &shard_a_), std::pair("b", &shard_b_)}) {
    ASSERT_EQ(shard->requests.size(), 1);
    EXPECT_EQ(shard->requests[0].keys, KeysIn(HashSlotsOf(name)));
    EXPECT_EQ(HashSlotsFromBytes(shard->requests[0].relay.request().slots()).value(),
              HashSlotsOf(name) & placement_.hash_slots);
  }
}

TEST_F(RelayTest, APartWhoseHashSlotsHaveMovedIsSplitAgainAndSentAsARetry) {
  const HashSlotSet owned = HashSlotsOf("a");
  const HashSlotSet moving = owned & (owned >> (kHashSlotCount / 4));
  ASSERT_GT(KeysIn(moving).size(), 0);
  StartMove(moving);
  shard_a_.answer = [&](const ScriptedShard::Request& request) -> absl::StatusOr<Outputs> {
    if (shard_a_.requests.size() > 1) return Outputs{request.keys};
    a_.Change(CompleteMove);
    return absl::UnavailableError("it does not own the hash slot");
  };
  EXPECT_EQ(std::get<Tensor>(Split().value().at(0)), keys_);
  ASSERT_EQ(shard_a_.requests.size(), 2);
  ASSERT_EQ(shard_b_.requests.size(), 2);
  EXPECT_EQ(shard_a_.requests[1].keys, KeysIn(owned & ~moving));
  const auto retry =
      std::ranges::find(shard_b_.requests, KeysIn(moving), &ScriptedShard::Request::keys);
  ASSERT_NE(retry, shard_b_.requests.end());
  EXPECT_EQ(retry->relay.id().sequence(), 7);
  EXPECT_GT(retry->relay.id().retry_age_micros(), 0);
  EXPECT_EQ(shard_a_.requests[0].relay.id().retry_age_micros(), 0);
}

TEST_F(RelayTest, AShardsOwnErrorIsNotRetried) {
  shard_b_.answer = [](const auto&) { return absl::NotFoundError("no such table"); };
  EXPECT_FAILS(Split(), kNotFound, "no such table");
  EXPECT_EQ(shard_b_.requests.size(), 1);
}

TEST_F(RelayTest, OutputsThatDoNotFitTheOpAreRefused) {
  shard_b_.answer = [](const auto&) { return Outputs{}; };
  EXPECT_FAILS(Split(), kInternal, "other outputs");
  shard_b_.answer = [](const auto&) { return Outputs{Ints({1})}; };
  EXPECT_FALSE(Split().ok());
}

TEST_F(RelayTest, AShardThatDoesNotServeIsNamedAtTheDeadline) {
  shard_b_.answer = [](const auto&) { return absl::UnavailableError("it is recovering"); };
  op_.cancellation = std::make_shared<Cancellation>(Now() + std::chrono::milliseconds(500));
  EXPECT_FAILS(Split(), kDeadlineExceeded, "shard b is not serving");
}

TEST_F(RelayTest, AnOpOnResourcesOfTwoShardsIsNotSent) {
  const Placement both = {.kind = Placement::Kind::kWhole, .hash_slots = AllHashSlots()};
  const auto outputs =
      Await<absl::StatusOr<Outputs>>([&](const auto& done) { relay_.Forward(op_, both, done); });
  EXPECT_EQ(outputs.status(), SpansShardsError(call_));
  EXPECT_TRUE(shard_a_.requests.empty() && shard_b_.requests.empty());
}

}  // namespace
}  // namespace tensoryard::cluster
