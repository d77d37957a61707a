// Either end of a streaming gRPC call that has a connection to itself, and on which
// requests and replies take turns. gRPC's library reads a message in pieces that must be copied
// together, and passes it between threads. This speaks the same protocol through nghttp2, on its
// caller's thread, and receives straight into a tensor. The C++ client and the daemon both use it.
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
#include "wire/tls_session.h"

namespace tensoryard {

inline constexpr char kExecuteStreamPath[] = "/tensoryard.v1.Tensoryard/ExecuteStream";

// A non-blocking state machine for one such call. The owner starts it as a client or a server,
// polls awaited(), calls Advance on each event, and collects complete messages with Take.
//
// The call carries no gRPC status. Any end of the call or the connection is UNAVAILABLE, and after
// any error the object is of no further use. Use it from one thread at a time.
class SocketCall {
 public:
  struct Headers {
    std::string path;
    std::string authorization;
  };
  // Allocates the uint8 vector that a message of `bytes` is received into. An error ends the call.
  using RoomMaker = std::function<absl::StatusOr<Tensor>(int64_t bytes)>;

  // Whether the bytes received so far on an accepted connection open a SocketCall. It only peeks,
  // so the bytes stay unread.
  static bool IsOpening(int socket);

  // Takes ownership of `socket`, which must be non-blocking. `tls`, if not null, is for that
  // socket.
  SocketCall(int socket, RoomMaker make_room, std::unique_ptr<TlsSession> tls = nullptr);
  SocketCall(const SocketCall&) = delete;
  SocketCall& operator=(const SocketCall&) = delete;
  ~SocketCall();

  // Call one of these two before sending or receiving.
  absl::Status StartAsClient(const std::string& authority, const Headers& headers);
  absl::Status StartAsServer();

  // The socket and the event to poll for. When the event occurs, call Advance, which reads and
  // writes as far as it can without blocking.
  pollfd awaited() const;
  absl::Status Advance();

  // Starts to send `message`, after which it is the other end's turn.
  absl::Status Send(const grpc::ByteBuffer& message);
  bool is_sending() const { return unframed_bytes_ > 0 || !unsent_.empty() || is_blocked(); }
  // The number of outgoing bytes that have not been written to the socket yet.
  size_t unsent_bytes() const;
  // Frees the unsent bytes. The call is of no further use afterwards.
  void DiscardUnsent();
  // Returns the next message, or nullopt until all of it has arrived.
  std::optional<Tensor> Take();
  absl::Status Ping();

  // The rest of this block is for a call with an area (see shared_memory/area.h).
  //
  // Sends `text` with the next reply, in an ALTSVC frame, which other clients ignore.
  void Offer(absl::string_view text);
  // Returns what the server has offered, once, and otherwise an empty string.
  std::string TakeOffer() { return std::exchange(offer_, ""); }
  // Wakes the other end with a frame that needs no answer.
  absl::Status Ring();
  // These keep the turns while messages go through the area. ExpectMessage does what Send does for
  // the turns. ExpectNone returns false if a message has begun to arrive, or none was expected.
  void ExpectMessage() { prefix_bytes_ = 0; }
  bool ExpectNone() { return std::exchange(prefix_bytes_, prefix_.size()) == 0; }

  absl::Status CheckOpen() const;
  // The request's headers. On the server, they are complete before `make_room` is first called.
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
  // Whether output waits for room in the socket.
  bool is_blocked() const;
  // Like TlsSession's Receive and Send, with or without TLS.
  absl::StatusOr<size_t> ReceiveSome(absl::Span<uint8_t> room);
  absl::StatusOr<size_t> SendSome(absl::Span<iovec> parts);
  absl::Status Read();
  absl::Status Write();

  const int socket_;
  const RoomMaker make_room_;
  const std::unique_ptr<TlsSession> tls_;  // May be null.
  nghttp2_session* session_ = nullptr;
  Headers headers_;
  std::string offer_;
  bool owes_headers_ = false;
  bool has_ended_ = false;
  absl::Status refusal_;

  std::deque<grpc::Slice> unframed_;
  size_t unframed_bytes_ = 0;
  std::deque<grpc::Slice> unsent_;

  Prefix prefix_ = {};
  // How much of prefix_ has arrived. It stays at the full size while no message is expected.
  size_t prefix_bytes_ = prefix_.size();
  std::optional<Tensor> message_;
  absl::Span<uint8_t> unfilled_;  // The part of message_ that has yet to arrive.
  std::array<uint8_t, 24 << 10> buffer_;
};

}  // namespace tensoryard
