// A client's end of an area.
#pragma once

#include <memory>

#include "grpcpp/support/byte_buffer.h"
#include "wire/shared_memory/area.h"
#include "wire/shared_memory/spinner.h"
#include "wire/socket_call.h"

namespace tensoryard {

// Posts requests, and copies their replies out. Nothing blocks; the owner rings and sleeps on the
// socket. Use it from one thread at a time.
class ClientArea {
 public:
  // Reads the daemon's answer to a greeting from `socket`. Returns null unless it has `proof` and
  // an area.
  static std::unique_ptr<ClientArea> Receive(int socket, absl::string_view proof);

  // Returns false if `request` does not fit, and must go through the socket. Otherwise call EndCall
  // once its reply has come, in the area or through the socket.
  bool Post(const grpc::ByteBuffer& request);
  void EndCall();
  // Whether the daemon will see the request just posted without a ring.
  bool is_watched() const { return header_.is_watched != 0; }

  // May wait a moment for the reply. If it has not come, asks the daemon to ring when it does.
  void SpinForReply();
  bool has_reply() const { return header_.reply_number == number_; }
  // Requires has_reply. UNAVAILABLE if the daemon has taken the area back meanwhile.
  absl::StatusOr<Tensor> CopyReply(const SocketCall::RoomMaker& make_room) const;

 private:
  explicit ClientArea(std::unique_ptr<AreaMapping> mapping) : mapping_(std::move(mapping)) {}

  const std::unique_ptr<AreaMapping> mapping_;
  AreaHeader& header_ = mapping_->header();
  uint32_t number_ = 0;
  Spinner spinner_;
  std::vector<grpc::Slice> slices_;  // Empty between calls. A member, so that it is allocated once.
};

}  // namespace tensoryard
