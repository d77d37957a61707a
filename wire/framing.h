// Moves Execute messages in and out of gRPC buffers. The bytes are ordinary protobuf, but
// attachments bypass the message object: they are sent without a copy and received with one.
#pragma once

#include <array>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "google/protobuf/arena.h"
#include "wire/conversion.h"
#include "wire/message_weight.h"

namespace grpc {
class ByteBuffer;
}

namespace tensoryard {

// A protobuf arena with an inline first block, so that the messages of a few ops need no malloc.
class InlineArena {
 public:
  InlineArena() : arena_(first_block_.data(), first_block_.size()) {}

  template <typename Message>
  Message& Make() {
    return *google::protobuf::Arena::CreateMessage<Message>(&arena_);
  }

 private:
  alignas(std::max_align_t) std::array<char, 3072> first_block_;
  google::protobuf::Arena arena_;
};

// Builds a serialized protobuf message piece by piece. Large tensors are referenced, not copied.
class FrameWriter {
 public:
  // The number of bytes that AddHeader(field, length) appends.
  static size_t HeaderBytes(int field, size_t length);

  // Appends the fields of `message`. A large message counts toward `budget`, which may be null,
  // until gRPC has sent it.
  void AddMessage(const google::protobuf::Message& message, MemoryBudget* budget);
  // Appends the tag and length of a bytes or message field. The caller appends the contents next.
  void AddHeader(int field, size_t length);
  // Appends a whole field of `length` zero bytes, as padding. `length` must be below 128.
  void AddZeros(int field, size_t length);
  // Appends the raw elements of `tensor`, which must not be a string tensor.
  void AddData(const Tensor& tensor);

  // The number of bytes appended so far.
  size_t size() const { return copied_.size() + shared_bytes_; }

  void Finish(grpc::ByteBuffer& buffer) &&;

 private:
  std::string copied_;
  size_t shared_bytes_ = 0;
  // The referenced tensors, each with the offset in `copied_` at which it belongs.
  std::vector<std::pair<size_t, Tensor>> shared_;
};

// Serializes `message` followed by `attachments`, which `buffer` keeps alive. A large `message`
// counts toward `budget`, which may be null, until gRPC has sent it.
void EncodeFrame(const google::protobuf::Message& message, const Attachments& attachments,
                 grpc::ByteBuffer& buffer, MemoryBudget* budget = nullptr);

// Parses what EncodeFrame wrote. Fails if `message` cannot be parsed. If `allocator` refuses the
// memory for the message or its attachments, this returns OK, stores the error in `attachments`,
// and still fills in the message's top-level numeric fields.
absl::Status DecodeFrame(grpc::ByteBuffer& buffer, const Allocator& allocator,
                         google::protobuf::Message& message,
                         absl::StatusOr<Attachments>& attachments);

// Like DecodeFrame, for a request in one piece. Another process may be changing `bytes`: all that
// is returned is a copy, and is checked only once it has been copied.
//
// A client's requests tend to differ only in their attachments and their id. So each thread keeps
// the short lists of ops that it has parsed. If `known_ops` is set on return, it has the fields
// `ops` and `transaction`, in place of `request`.
absl::Status DecodeRequest(absl::Span<const uint8_t> bytes, const Allocator& allocator,
                           v1::ExecuteRequest& request,
                           std::shared_ptr<const v1::ExecuteRequest>& known_ops,
                           absl::StatusOr<Attachments>& attachments);

// Like DecodeFrame, for a reply in one contiguous tensor. Large, aligned attachments share the
// memory of `bytes` instead of being copied.
absl::StatusOr<Attachments> DecodeReply(const Tensor& bytes, v1::ExecuteResponse& reply);

// Parses a message that has no attachments, and empties `buffer`. Returns a reservation for the
// memory that `message` takes. A message of up to 1 KiB reserves nothing and is never refused, so
// that a full daemon still answers health probes.
absl::StatusOr<Reservation> ParseWeighed(grpc::ByteBuffer& buffer, const Allocator& allocator,
                                         google::protobuf::Message& message);

}  // namespace tensoryard
