#include <sys/socket.h>
#include <unistd.h>

#include <cstring>
#include <random>

#include "tensor/testing.h"
#include "wire/shared_memory/client_area.h"
#include "wire/shared_memory/daemon_area.h"

namespace tensoryard {
namespace {

constexpr absl::string_view kProof = "0123456789abcdef0123456789abcdef";
constexpr int64_t kMostGranted = 1 << 20;

absl::StatusOr<Tensor> MakeRoom(int64_t bytes) { return Tensor::Allocate(DType::kUint8, {bytes}); }

grpc::ByteBuffer Message(const std::vector<grpc::Slice>& slices) {
  return {slices.data(), slices.size()};
}

grpc::ByteBuffer Filled(size_t bytes) { return Message({grpc::Slice(std::string(bytes, 'x'))}); }

class AreaTest : public testing::Test {
 protected:
  void SetUp() override {
    std::array<int, 2> sockets = {};
    ASSERT_EQ(socketpair(AF_UNIX, SOCK_STREAM, 0, sockets.data()), 0);
    daemon_ = DaemonArea::Send(sockets[0], kProof, areas_);
    client_ = ClientArea::Receive(sockets[1], kProof);
    ASSERT_NE(DaemonArea::Send(sockets[0], kProof, areas_), nullptr);
    EXPECT_EQ(ClientArea::Receive(sockets[1], std::string(kProof.size(), '0')), nullptr);
    for (const int each : sockets) close(each);
    ASSERT_TRUE(daemon_ != nullptr && client_ != nullptr);
  }

  std::string ReadReply() {
    EXPECT_TRUE(client_->has_reply());
    const Tensor reply = client_->CopyReply(MakeRoom).value();
    client_->EndCall();
    return {reinterpret_cast<const char*>(reply.data()), static_cast<size_t>(reply.size())};
  }

  MemoryBudget budget_{64 << 20, 4 * kMostGranted};
  AreaBudget areas_{budget_};
  std::unique_ptr<DaemonArea> daemon_;
  std::unique_ptr<ClientArea> client_;
};

TEST_F(AreaTest, AReplyArrivesWholeWhereverItsPartsWereMade) {
  std::mt19937 random(1);
  ASSERT_TRUE(daemon_->MakeRoom(100));
  for (int round = 0; round < 200; ++round) {
    EXPECT_FALSE(daemon_->has_request());
    ASSERT_TRUE(client_->Post(Filled(round)));
    ASSERT_TRUE(daemon_->has_request());
    EXPECT_EQ(daemon_->TakeRequest().value().size(), round);
    EXPECT_FALSE(client_->has_reply());
    std::string expected;
    std::vector<grpc::Slice> slices;
    for (size_t part = 1 + random() % 8; part > 0; --part) {
      const std::string text(random() % 9000, static_cast<char>(random()));
      expected += text;
      std::byte* place = random() % 2 == 0 ? daemon_->TryAllocate(std::ssize(text)) : nullptr;
      if (place != nullptr) std::memcpy(place, text.data(), text.size());
      slices.push_back(place != nullptr ? grpc::Slice(place, text.size(), grpc::Slice::STATIC_SLICE)
                                        : grpc::Slice(text));
    }
    ASSERT_TRUE(daemon_->PostReply(Message(slices)));
    ASSERT_EQ(ReadReply(), expected);
  }
}

TEST_F(AreaTest, WhatIsGrantedIsCountedBoundedAndGivenBack) {
  EXPECT_FALSE(client_->Post(Filled(0)));
  EXPECT_FALSE(daemon_->MakeRoom(kMostGranted));
  ASSERT_TRUE(daemon_->MakeRoom(500'000));
  EXPECT_GE(budget_.used(), 500'000);
  ASSERT_TRUE(client_->Post(Filled(500'000)));
  ASSERT_OK(daemon_->TakeRequest().status());
  EXPECT_FALSE(daemon_->PostReply(Filled(kMostGranted)));
  ASSERT_TRUE(daemon_->PostReply(Filled(400'000)));

  for (int round = 0; round < 2; ++round) daemon_->Shrink();
  EXPECT_EQ(ReadReply(), std::string(400'000, 'x'));
  daemon_->Shrink();
  EXPECT_LT(budget_.used(), 20'000);
  EXPECT_FALSE(client_->Post(Filled(500'000)));
  daemon_ = nullptr;
  EXPECT_EQ(budget_.used(), 0);
}

TEST_F(AreaTest, NothingIsGrantedAtTheMemoryLimit) {
  const Reservation all = budget_.Reserve(budget_.limit()).value();
  EXPECT_FALSE(daemon_->MakeRoom(1));
}

TEST_F(AreaTest, AReplyThatIsRevokedWhileItIsCopiedIsLost) {
  ASSERT_TRUE(daemon_->MakeRoom(1) && client_->Post(Filled(1)));
  ASSERT_OK(daemon_->TakeRequest().status());
  ASSERT_TRUE(daemon_->PostReply(Filled(10'000)));
  const auto reply = client_->CopyReply([this](int64_t bytes) {
    daemon_->Revoke();
    return MakeRoom(bytes);
  });
  EXPECT_TRUE(absl::IsUnavailable(reply.status()));
}

TEST(SpinnerTest, SpinsRarelyForASideThatIsSlow) {
  Spinner spinner;
  int spins = 0;
  for (int turn = 0; turn < 10'000; ++turn) {
    if (!spinner.IsDue()) continue;
    ++spins;
    EXPECT_FALSE(spinner.Await([] { return false; }));
  }
  EXPECT_GT(spins, 10);
  EXPECT_LT(spins, 30);
}

}  // namespace
}  // namespace tensoryard
