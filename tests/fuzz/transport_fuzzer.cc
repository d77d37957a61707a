// Feeds the daemon's end of a SocketCall the bytes of a client, in pieces, and echoes its messages.
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>

#include "tensor/status.h"
#include "wire/socket_call.h"

namespace tensoryard::fuzz {
namespace {

absl::StatusOr<Tensor> MakeRoom(int64_t bytes) {
  if (bytes > 1 << 20) return absl::ResourceExhaustedError("too long");
  return Tensor::Allocate(DType::kUint8, {bytes});
}

// Runs `call` until it has nothing to do. `client` is the other end of its socket.
absl::Status Serve(SocketCall& call, int client) {
  for (pollfd awaited = call.awaited(); poll(&awaited, 1, 0) > 0; awaited = call.awaited()) {
    TY_RETURN_IF_ERROR(call.Advance());
    TY_RETURN_IF_ERROR(call.CheckOpen());
    if (const std::optional<Tensor> message = call.Take()) {
      const grpc::Slice reply(message->data(), message->size());
      TY_RETURN_IF_ERROR(call.Send(grpc::ByteBuffer(&reply, 1)));
    }
    for (std::array<char, 4096> replies = {}; read(client, replies.data(), replies.size()) > 0;)
      continue;
  }
  return absl::OkStatus();
}

}  // namespace

// The first byte gives the size of the pieces.
extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  std::array<int, 2> sockets = {};
  if (size == 0 || socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, sockets.data()) != 0)
    return 0;
  SocketCall call(sockets[0], MakeRoom);
  absl::Status status = call.StartAsServer();
  const size_t piece = 1 + data[0] * data[0];
  for (size_t at = 1; at < size && status.ok(); at += piece) {
    send(sockets[1], data + at, std::min(piece, size - at), MSG_NOSIGNAL);
    if (at == 1) SocketCall::IsOpening(sockets[0]);
    status = Serve(call, sockets[1]);
  }
  close(sockets[1]);
  return 0;
}

}  // namespace tensoryard::fuzz
