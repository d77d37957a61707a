#include "wire/shared_memory/client_area.h"

#include <unistd.h>

#include <cstring>

#include "absl/container/inlined_vector.h"
#include "tensor/status.h"
#include "wire/unix_socket.h"

namespace tensoryard {

std::unique_ptr<ClientArea> ClientArea::Receive(int socket, absl::string_view proof) {
  std::string answer(AreaOffer::kSecretBytes, '\0');
  const int file = ReceiveWithFile(socket, answer);
  if (file < 0) return nullptr;
  std::unique_ptr<AreaMapping> mapping = answer == proof ? AreaMapping::Of(file) : nullptr;
  close(file);
  if (mapping == nullptr) return nullptr;
  return std::unique_ptr<ClientArea>(new ClientArea(std::move(mapping)));
}

bool ClientArea::Post(const grpc::ByteBuffer& request) {
  // Set before the grant is read. DaemonArea::Shrink does the same in the other order.
  header_.is_in_use = 1;
  if (request.Length() >= header_.granted_bytes) {
    EndCall();
    return false;
  }
  request.Dump(&slices_);
  uint8_t* end = mapping_->data();
  for (const grpc::Slice& slice : slices_) end = std::copy(slice.begin(), slice.end(), end);
  slices_.clear();
  header_.request_bytes.store(request.Length(), std::memory_order_relaxed);
  header_.request_number = number_ = number_ % UINT32_MAX + 1;
  return true;
}

void ClientArea::EndCall() {
  if (header_.is_client_asleep != 0) header_.is_client_asleep.store(0, std::memory_order_relaxed);
  header_.is_in_use.store(0, std::memory_order_release);
}

void ClientArea::SpinForReply() {
  if (!spinner_.IsDue() || !spinner_.Await([this] { return has_reply(); }))
    header_.is_client_asleep = 1;
}

absl::StatusOr<Tensor> ClientArea::CopyReply(const SocketCall::RoomMaker& make_room) const {
  absl::InlinedVector<absl::Span<const uint8_t>, 4> pieces;
  int64_t bytes = 0;
  const absl::Span<const uint8_t> data(mapping_->data(), kAreaDataBytes);
  for (const auto& piece : absl::MakeSpan(header_.pieces).subspan(0, header_.piece_count))
    bytes += std::ssize(pieces.emplace_back(data.subspan(piece.offset, piece.bytes)));
  TY_ASSIGN_OR_RETURN(Tensor reply, make_room(bytes));
  uint8_t* end = reply.mutable_values<uint8_t>().data();
  for (const auto& piece : pieces) end = std::copy(piece.begin(), piece.end(), end);
  std::atomic_thread_fence(std::memory_order_acquire);
  if (!has_reply()) return absl::UnavailableError("the connection has been closed");
  return reply;
}

}  // namespace tensoryard
