#include "wire/socket_call.h"

#include <sys/socket.h>
#include <unistd.h>

#include <random>

#include "tensor/status.h"
#include "tensor/testing.h"

namespace tensoryard {
namespace {

constexpr int64_t kLongestMessage = 4 << 20;

absl::StatusOr<Tensor> MakeRoom(int64_t bytes) {
  if (bytes > kLongestMessage) return absl::ResourceExhaustedError("it is too long");
  return Tensor::Allocate(DType::kUint8, {bytes});
}

std::array<int, 2> SocketPair() {
  std::array<int, 2> sockets = {};
  EXPECT_EQ(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, sockets.data()), 0);
  return sockets;
}

// A client and a server, with a network between them that delivers bytes in pieces of any size.
class SocketCallTest : public testing::Test {
 protected:
  SocketCallTest() {
    EXPECT_OK(client_->StartAsClient("host", {kExecuteStreamPath, "Bearer token"}));
    EXPECT_OK(server_.StartAsServer());
  }
  ~SocketCallTest() override {
    close(near_[1]);
    close(far_[1]);
  }

  void Carry(int from, int to) {
    std::vector<char> piece(1 + random_() % longest_piece_);
    const ssize_t seen = recv(from, piece.data(), piece.size(), MSG_PEEK);
    const ssize_t sent = seen > 0 ? send(to, piece.data(), seen, MSG_NOSIGNAL) : 0;
    if (sent > 0) recv(from, piece.data(), sent, 0);
    if (seen == 0) shutdown(to, SHUT_WR);
  }

  static absl::Status AdvanceIfReady(SocketCall& call) {
    pollfd awaited = call.awaited();
    if (poll(&awaited, 1, 0) > 0) TY_RETURN_IF_ERROR(call.Advance());
    return call.CheckOpen();
  }

  // Runs the network and both ends until `receiver` has a message, or an end fails.
  absl::StatusOr<std::string> Receive(SocketCall& receiver) {
    for (int step = 0; step < 1'000'000; ++step) {
      if (const std::optional<Tensor> message = receiver.Take())
        return std::string(reinterpret_cast<const char*>(message->data()), message->size());
      Carry(near_[1], far_[1]);
      Carry(far_[1], near_[1]);
      TY_RETURN_IF_ERROR(AdvanceIfReady(server_));
      if (client_) TY_RETURN_IF_ERROR(AdvanceIfReady(*client_));
    }
    return absl::DeadlineExceededError("nothing has come");
  }

  static absl::Status Send(SocketCall& sender, const std::string& message) {
    const grpc::Slice slice(message);
    return sender.Send(grpc::ByteBuffer(&slice, 1));
  }

  std::string RandomMessage(size_t size) {
    std::string message(size, '\0');
    for (char& byte : message) byte = static_cast<char>(random_());
    return message;
  }

  std::mt19937 random_{1};
  size_t longest_piece_ = 100'000;
  const std::array<int, 2> near_ = SocketPair();
  const std::array<int, 2> far_ = SocketPair();
  std::optional<SocketCall> client_{std::in_place, near_[0], MakeRoom};
  SocketCall server_{far_[0], MakeRoom};
};

TEST_F(SocketCallTest, MessagesArriveWholeHoweverTheNetworkCutsThem) {
  for (const size_t size : {0, 1, 4, 5, 16'379, 16'384, 24 << 10, 70'000, 3 << 20}) {
    for (const size_t piece : {size / 200 + 3, size_t{100'000}}) {
      longest_piece_ = piece;
      const std::string request = RandomMessage(size);
      ASSERT_OK(Send(*client_, request));
      ASSERT_TRUE(Receive(server_).value() == request) << size;
      const std::string reply = RandomMessage(size + 1);
      ASSERT_OK(Send(server_, reply));
      ASSERT_TRUE(Receive(*client_).value() == reply) << size;
    }
  }
  EXPECT_EQ(server_.headers().path, kExecuteStreamPath);
  EXPECT_EQ(server_.headers().authorization, "Bearer token");
}

TEST_F(SocketCallTest, TheServerRecognizesTheOpeningWithoutConsumingIt) {
  ASSERT_OK(Send(*client_, "request"));
  EXPECT_FALSE(SocketCall::IsOpening(far_[0]));
  Carry(near_[1], far_[1]);
  EXPECT_TRUE(SocketCall::IsOpening(far_[0]));
  EXPECT_EQ(Receive(server_).value(), "request");
}

TEST_F(SocketCallTest, AMessageThatGetsNoRoomEndsTheCall) {
  ASSERT_OK(Send(*client_, std::string(kLongestMessage + 1, 'x')));
  EXPECT_FAILS(Receive(server_), kResourceExhausted, "too long");
}

TEST_F(SocketCallTest, ARequestBeforeTheReplyEndsTheCall) {
  ASSERT_OK(Send(*client_, "first"));
  ASSERT_OK(Receive(server_));
  ASSERT_OK(Send(*client_, "second"));
  EXPECT_FAILS(Receive(server_), kUnavailable, "out of turn");
}

TEST_F(SocketCallTest, AClientThatLeavesInTheMiddleOfAMessageEndsTheCall) {
  ASSERT_OK(Send(*client_, RandomMessage(kLongestMessage)));
  ASSERT_TRUE(client_->is_sending());
  client_.reset();
  EXPECT_FAILS(Receive(server_), kUnavailable, "");
}

}  // namespace
}  // namespace tensoryard
