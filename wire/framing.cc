#include "wire/framing.h"

#include "google/protobuf/io/coded_stream.h"
#include "google/protobuf/io/zero_copy_stream_impl_lite.h"
#include "google/protobuf/wire_format_lite.h"
#include "grpcpp/support/byte_buffer.h"
#include "grpcpp/support/proto_buffer_reader.h"
#include "tensor/status.h"

namespace tensoryard {
namespace {

using google::protobuf::internal::WireFormatLite;
using google::protobuf::io::CodedInputStream;
using google::protobuf::io::CodedOutputStream;

static_assert(int{v1::ExecuteRequest::kAttachmentsFieldNumber} ==
              int{v1::ExecuteResponse::kAttachmentsFieldNumber});
constexpr uint32_t kAttachmentTag = WireFormatLite::MakeTag(
    v1::ExecuteRequest::kAttachmentsFieldNumber, WireFormatLite::WIRETYPE_LENGTH_DELIMITED);

// Below this, copying an attachment is cheaper than giving it a slice of its own.
constexpr int64_t kMinSharedBytes = 2048;
// The alignment of large attachments in a reply. It is malloc's, which suits every dtype.
constexpr int kAlignment = 16;

void AppendVarint(uint32_t number, std::string& out) {
  uint8_t bytes[5];
  out.append(bytes, CodedOutputStream::WriteVarint32ToArray(number, bytes));
}

grpc::Slice Share(const Tensor& bytes) {
  return {const_cast<std::byte*>(bytes.data()), static_cast<size_t>(bytes.data_bytes()),
          [](void* keeper) { delete static_cast<Tensor*>(keeper); }, new Tensor(bytes)};
}

// Returns a well-formed message without its length-delimited fields. That keeps the top-level
// numbers, such as a request's `tag`, and drops the bulk.
std::string NumbersOnly(const std::string& bytes) {
  std::string numbers;
  google::protobuf::io::StringOutputStream stream(&numbers);
  CodedOutputStream output(&stream);
  CodedInputStream input = Reading(bytes);
  while (const uint32_t tag = input.ReadTag()) {
    if (WireFormatLite::GetTagWireType(tag) == WireFormatLite::WIRETYPE_LENGTH_DELIMITED) {
      WireFormatLite::SkipField(&input, tag);
    } else {
      WireFormatLite::SkipField(&input, tag, &output);
    }
  }
  output.Trim();
  return numbers;
}

// Sorts the top-level fields into `attachments` and the `rest`. Returns false if the message is
// malformed or has too many fields. If `whole` is not null, it is the tensor that `input` reads,
// and large attachments become views of it.
bool SplitAttachments(CodedInputStream& input, const Tensor* whole, const Allocator& allocator,
                      Weight& weight, absl::StatusOr<Attachments>& attachments, std::string& rest) {
  google::protobuf::io::StringOutputStream rest_stream(&rest);
  CodedOutputStream rest_output(&rest_stream);
  while (const uint32_t tag = input.ReadTag()) {
    if (tag != kAttachmentTag) {
      if (!WireFormatLite::SkipField(&input, tag, &rest_output)) return false;
      continue;
    }
    int length = 0;
    if (++weight.fields > kMaxMessageFields || !input.ReadVarintSizeAsInt(&length) ||
        length > input.BytesUntilLimit()) {
      return false;
    }
    const int start = input.CurrentPosition();
    if (attachments.ok() && whole != nullptr && length >= kMinSharedBytes &&
        start % kAlignment == 0) {
      attachments->push_back(whole->Rows(start, start + length));
    } else if (attachments.ok()) {
      absl::StatusOr<Tensor> bytes = Tensor::Allocate(DType::kUint8, {length}, allocator);
      if (bytes.ok()) {
        if (!input.ReadRaw(bytes->mutable_data(), length)) return false;
        attachments->push_back(*std::move(bytes));
        continue;
      }
      attachments = bytes.status();
    }
    input.Skip(length);
  }
  return input.ConsumedEntireMessage();
}

absl::Status Decode(CodedInputStream& input, const Tensor* whole, const Allocator& allocator,
                    google::protobuf::Message& message, absl::StatusOr<Attachments>& attachments) {
  attachments = Attachments();
  Weight weight;
  std::string rest;
  bool valid = SplitAttachments(input, whole, allocator, weight, attachments, rest);
  absl::StatusOr<Reservation> room = Reservation();
  // Weigh only a large message. A small one cannot have too many fields or take much memory.
  if (valid && static_cast<int64_t>(rest.size()) > kMaxMessageFields - weight.fields) {
    CodedInputStream fields = Reading(rest);
    valid = Weigh(fields, *message.GetDescriptor(), weight);
    // Room for the serialized bytes, their parsed copy, and repeated fields that grow by doubling.
    room = allocator.Reserve(2 * rest.size() + 32 * weight.varint_bytes);
  }
  if (valid && !room.ok()) {
    attachments = room.status();
    rest = NumbersOnly(rest);
  }
  if (weight.fields > kMaxMessageFields) {
    return Error(absl::StatusCode::kResourceExhausted,
                 "a message may have at most %d fields; send many strings in the packed form",
                 kMaxMessageFields);
  }
  if (!valid || !message.ParseFromString(rest)) {
    return Invalid("the message is not a valid %s", message.GetTypeName());
  }
  return absl::OkStatus();
}

}  // namespace

size_t FrameWriter::HeaderBytes(int field, size_t length) {
  return WireFormatLite::TagSize(field, WireFormatLite::TYPE_BYTES) +
         CodedOutputStream::VarintSize64(length);
}

void FrameWriter::AddMessage(const google::protobuf::Message& message, MemoryBudget* budget) {
  const auto size = static_cast<int64_t>(message.ByteSizeLong());
  if (size < kMinSharedBytes) {
    message.AppendToString(&copied_);
    return;
  }
  Tensor bytes =
      Tensor::Allocate(DType::kUint8, {size}, {.budget = budget, .overdraw = true}).value();
  message.SerializeWithCachedSizesToArray(bytes.mutable_values<uint8_t>().data());
  AddData(bytes);
}

void FrameWriter::AddHeader(int field, size_t length) {
  AppendVarint(WireFormatLite::MakeTag(field, WireFormatLite::WIRETYPE_LENGTH_DELIMITED), copied_);
  AppendVarint(length, copied_);
}

void FrameWriter::AddZeros(int field, size_t length) {
  AddHeader(field, length);
  copied_.append(length, '\0');
}

void FrameWriter::AddData(const Tensor& tensor) {
  if (tensor.data_bytes() < kMinSharedBytes) {
    copied_.append(reinterpret_cast<const char*>(tensor.data()), tensor.data_bytes());
  } else {
    shared_.emplace_back(copied_.size(), tensor);
    shared_bytes_ += tensor.data_bytes();
  }
}

void FrameWriter::Finish(grpc::ByteBuffer& buffer) && {
  std::vector<grpc::Slice> slices;
  size_t done = 0;
  for (const auto& [place, tensor] : shared_) {
    if (place > done) slices.emplace_back(copied_.data() + done, place - done);
    slices.push_back(Share(tensor));
    done = place;
  }
  if (done < copied_.size() || slices.empty()) {
    slices.emplace_back(copied_.data() + done, copied_.size() - done);
  }
  grpc::ByteBuffer encoded(slices.data(), slices.size());
  buffer.Swap(&encoded);
}

void EncodeFrame(const google::protobuf::Message& message, const Attachments& attachments,
                 grpc::ByteBuffer& buffer, MemoryBudget* budget) {
  FrameWriter frame;
  frame.AddMessage(message, budget);
  const bool is_reply = message.GetDescriptor() == v1::ExecuteResponse::descriptor();
  for (const Tensor& bytes : attachments) {
    constexpr int kField = v1::ExecuteRequest::kAttachmentsFieldNumber;
    if (is_reply && bytes.size() >= kMinSharedBytes) {
      constexpr int kPadding = v1::ExecuteResponse::kPaddingFieldNumber;
      const size_t start = frame.size() + FrameWriter::HeaderBytes(kPadding, 0) +
                           FrameWriter::HeaderBytes(kField, bytes.size());
      frame.AddZeros(kPadding, -start % kAlignment);
    }
    frame.AddHeader(kField, bytes.size());
    frame.AddData(bytes);
  }
  std::move(frame).Finish(buffer);
}

absl::Status DecodeFrame(grpc::ByteBuffer& buffer, const Allocator& allocator,
                         google::protobuf::Message& message,
                         absl::StatusOr<Attachments>& attachments) {
  grpc::ProtoBufferReader reader(&buffer);
  CodedInputStream input(&reader);
  input.PushLimit(static_cast<int>(buffer.Length()));
  return Decode(input, nullptr, allocator, message, attachments);
}

absl::Status DecodeFrame(const Tensor& bytes, const Allocator& allocator,
                         google::protobuf::Message& message,
                         absl::StatusOr<Attachments>& attachments) {
  CodedInputStream input(bytes.values<uint8_t>().data(), static_cast<int>(bytes.size()));
  return Decode(input, nullptr, allocator, message, attachments);
}

absl::StatusOr<Attachments> DecodeReply(const Tensor& bytes, v1::ExecuteResponse& reply) {
  CodedInputStream input(bytes.values<uint8_t>().data(), static_cast<int>(bytes.size()));
  absl::StatusOr<Attachments> attachments;
  TY_RETURN_IF_ERROR(Decode(input, &bytes, {}, reply, attachments));
  return attachments;
}

absl::StatusOr<Reservation> ParseWeighed(grpc::ByteBuffer& buffer, const Allocator& allocator,
                                         google::protobuf::Message& message) {
  constexpr int64_t kTinyBytes = 1024;
  grpc::ByteBuffer bytes;
  bytes.Swap(&buffer);
  Reservation room;
  if (const auto size = static_cast<int64_t>(bytes.Length()); size > kTinyBytes) {
    grpc::ProtoBufferReader reader(&bytes);
    CodedInputStream fields(&reader);
    TY_ASSIGN_OR_RETURN(
        room, ReserveToParse("the message", fields, size, *message.GetDescriptor(), allocator));
  }
  grpc::ProtoBufferReader reader(&bytes);
  if (message.ParseFromZeroCopyStream(&reader)) return room;
  return Invalid("the message is not a valid %s", message.GetTypeName());
}

}  // namespace tensoryard
