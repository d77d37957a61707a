// Moves Execute messages in and out of gRPC buffers. The bytes are ordinary protobuf, but
// attachments bypass the message object: they are sent without a copy and received with one.
#pragma once

#include <array>
#include <cstdint>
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

// Holds messages, and needs no malloc for those of a few ops.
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

// Puts a protobuf message together from pieces, and leaves large tensors where they are.
class FrameWriter {
 public:
  // What AddHeader adds.
  static size_t HeaderBytes(int field, size_t length);

  // Its bytes count toward `budget`, if there is one, until gRPC has sent them.
  void AddMessage(const google::protobuf::Message& message, MemoryBudget* budget);
  // Opens a field of bytes or a nested message.
  void AddHeader(int field, size_t length);
  // A whole field of fewer than 128 bytes.
  void AddZeros(int field, size_t length);
  // Not for strings.
  void AddData(const Tensor& tensor);

  // So far.
  size_t size() const { return copied_.size() + shared_bytes_; }

  void Finish(grpc::ByteBuffer& buffer) &&;

 private:
  std::string copied_;
  size_t shared_bytes_ = 0;
  std::vector<std::pair<size_t, Tensor>> shared_;  // Each with its place in `copied_`.
};

// Serializes `message` followed by `attachments`, which `buffer` keeps alive. Its bytes count
// toward `budget`, if there is one, until gRPC has sent them.
void EncodeFrame(const google::protobuf::Message& message, const Attachments& attachments,
                 grpc::ByteBuffer& buffer, MemoryBudget* budget = nullptr);

// The reverse. Fails if `message` cannot be parsed. If `allocator` refuses it or its attachments,
// the error goes to `attachments`, and `message` still has its top-level numbers.
absl::Status DecodeFrame(grpc::ByteBuffer& buffer, const Allocator& allocator,
                         google::protobuf::Message& message,
                         absl::StatusOr<Attachments>& attachments);
absl::Status DecodeFrame(const Tensor& bytes, const Allocator& allocator,
                         google::protobuf::Message& message,
                         absl::StatusOr<Attachments>& attachments);

// The same for a reply in one piece, whose memory its large attachments share.
absl::StatusOr<Attachments> DecodeReply(const Tensor& bytes, v1::ExecuteResponse& reply);

// For a message without attachments. Consumes `buffer`. The result keeps the room that `message`
// takes, unless it is tiny: that one is never refused, so that a full daemon passes its probes.
absl::StatusOr<Reservation> ParseWeighed(grpc::ByteBuffer& buffer, const Allocator& allocator,
                                         google::protobuf::Message& message);

}  // namespace tensoryard
