// Either end of a streaming gRPC call that has a plain TCP connection to itself, and on which
// requests and replies take turns. gRPC's library reads a message in pieces that must be copied
// together, and passes it between threads. This speaks the same protocol through nghttp2, on its
// caller's thread, and receives straight into a tensor. Private to the library and the daemon.
#pragma once

#include <nghttp2/nghttp2.h>
#include <poll.h>

#include <array>
#include <deque>
#include <functional>
#include <optional>
#include <string>

#include "grpcpp/support/byte_buffer.h"
#include "tensor/tensor.h"

namespace tensoryard {

inline constexpr char kExecuteStreamPath[] = "/tensoryard.v1.Tensoryard/ExecuteStream";

// It never waits, and carries no status: whatever ends it is UNAVAILABLE, after which it is of no
// further use. For one thread at a time.
class SocketCall {
 public:
  struct Headers {
    std::string path;
    std::string authorization;
  };
  // Gives the bytes into which a message is received, or refuses it.
  using RoomMaker = std::function<absl::StatusOr<Tensor>(int64_t bytes)>;

  // Whether what has come so far on an accepted connection starts such a call. It stays unread.
  static bool IsOpening(int socket);

  // It closes `socket`, which must not block.
  SocketCall(int socket, RoomMaker make_room);
  SocketCall(const SocketCall&) = delete;
  SocketCall& operator=(const SocketCall&) = delete;
  ~SocketCall();

  // One of these comes first.
  absl::Status StartAsClient(const std::string& authority, const Headers& headers);
  absl::Status StartAsServer();

  // For poll. Once it has an event, Advance has something to do.
  pollfd awaited() const;
  absl::Status Advance();

  // Starts to send `message`, after which it is the other end's turn.
  absl::Status Send(const grpc::ByteBuffer& message);
  bool is_sending() const { return unframed_bytes_ > 0 || !unsent_.empty(); }
  // What the socket has yet to take.
  size_t unsent_bytes() const;
  // Frees that. The call is of no further use.
  void DiscardUnsent();
  // The next message, once all of it has come.
  std::optional<Tensor> Take();
  absl::Status Ping();

  absl::Status CheckOpen() const;
  // At the server, they are whole before room is made for the first message.
  const Headers& headers() const { return headers_; }
  int socket() const { return socket_; }

 private:
  // A gRPC message starts with whether it is compressed, and with its length in big-endian order.
  using Prefix = std::array<uint8_t, 5>;

  static const nghttp2_session_callbacks* Callbacks();
  static nghttp2_data_provider Provider();
  void SubmitSettings();
  void FrameData(const uint8_t* header, size_t length);
  absl::Status TakeData(absl::Span<const uint8_t> data);
  absl::Status Read();
  absl::Status Write();

  const int socket_;
  const RoomMaker make_room_;
  nghttp2_session* session_ = nullptr;
  Headers headers_;
  bool owes_headers_ = false;
  bool has_ended_ = false;
  absl::Status refusal_;

  std::deque<grpc::Slice> unframed_;
  size_t unframed_bytes_ = 0;
  std::deque<grpc::Slice> unsent_;

  Prefix prefix_ = {};
  size_t prefix_bytes_ = prefix_.size();  // It is full while no message is due.
  std::optional<Tensor> message_;
  absl::Span<uint8_t> unfilled_;  // Of message_.
  std::array<uint8_t, 24 << 10> buffer_;
};

}  // namespace tensoryard
