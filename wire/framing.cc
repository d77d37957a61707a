#include "wire/framing.h"

#include "absl/container/flat_hash_map.h"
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

// Adds room for an attachment, and returns it. Returns null if there is no memory for this one or
// an earlier one.
std::byte* AddAttachment(int64_t bytes, const Allocator& allocator,
                         absl::StatusOr<Attachments>& attachments) {
  if (!attachments.ok()) return nullptr;
  absl::StatusOr<Tensor> room = Tensor::Allocate(DType::kUint8, {bytes}, allocator);
  if (room.ok()) return attachments->emplace_back(*std::move(room)).mutable_data();
  attachments = room.status();
  return nullptr;
}

// Sorts the top-level fields into `attachments` and the `rest`. Returns false if the message is
// malformed or has too many fields.
bool SplitAttachments(CodedInputStream& input, const Allocator& allocator, Weight& weight,
                      absl::StatusOr<Attachments>& attachments, std::string& rest) {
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
    std::byte* room = AddAttachment(length, allocator, attachments);
    if (!(room != nullptr ? input.ReadRaw(room, length) : input.Skip(length))) return false;
  }
  return input.ConsumedEntireMessage();
}

// Reads the top-level fields of a message in one piece. Unlike protobuf's readers, it loads each
// byte that it acts on once, so it stays within the message even if that is being changed.
class FieldScanner {
 public:
  struct Field {
    uint64_t tag = 0;
    absl::string_view whole;
    absl::string_view contents;  // Without the tag, and without a length.
  };

  explicit FieldScanner(absl::Span<const uint8_t> bytes)
      : next_(reinterpret_cast<const char*>(bytes.data())), end_(next_ + bytes.size()) {}

  // Returns nullopt at the end, or at a malformed field.
  std::optional<Field> Next() {
    const char* const start = next_;
    uint64_t tag = 0;
    uint64_t bytes = 0;
    if (!ReadVarint(tag) || !ReadLength(tag, bytes) || bytes > static_cast<size_t>(end_ - next_)) {
      next_ = start;
      return std::nullopt;
    }
    next_ += bytes;
    return Field{tag, absl::string_view(start, next_ - start), {next_ - bytes, bytes}};
  }
  bool is_at_end() const { return next_ == end_; }

 private:
  bool ReadVarint(uint64_t& number) {
    for (int shift = 0; shift < 64 && next_ < end_; shift += 7) {
      const uint64_t byte = static_cast<uint8_t>(*static_cast<const volatile char*>(next_++));
      number |= (byte & 0x7f) << shift;
      if (byte < 0x80) return true;
    }
    return false;
  }

  // Sets `bytes` to how much of the field is left to read.
  bool ReadLength(uint64_t tag, uint64_t& bytes) {
    uint64_t ignored = 0;
    switch (WireFormatLite::GetTagWireType(tag)) {
      case WireFormatLite::WIRETYPE_VARINT:
        return ReadVarint(ignored);
      case WireFormatLite::WIRETYPE_LENGTH_DELIMITED:
        return ReadVarint(bytes);
      case WireFormatLite::WIRETYPE_FIXED64:
        bytes = 8;
        return true;
      case WireFormatLite::WIRETYPE_FIXED32:
        bytes = 4;
        return true;
      default:
        return false;
    }
  }

  const char* next_;
  const char* const end_;
};

void CopyAttachment(absl::string_view bytes, const Allocator& allocator,
                    absl::StatusOr<Attachments>& attachments) {
  if (std::byte* room = AddAttachment(std::ssize(bytes), allocator, attachments))
    bytes.copy(reinterpret_cast<char*>(room), bytes.size());
}

// Returns the parsed form of `ops`, which are fields of a request, from the calling thread's cache.
// Returns null if they are malformed, or too long to keep.
std::shared_ptr<const v1::ExecuteRequest> KnownOps(const std::string& ops) {
  constexpr size_t kLongestBytes = 8 << 10;
  constexpr size_t kMostCacheBytes = 512 << 10;
  // All in one arena, so that the entries do not pin pages all over the heap.
  struct Cache {
    google::protobuf::Arena arena;
    absl::flat_hash_map<absl::string_view, const v1::ExecuteRequest*> requests;
  };
  thread_local std::shared_ptr<Cache> cache = std::make_shared<Cache>();
  if (ops.size() > kLongestBytes) return nullptr;
  if (const auto found = cache->requests.find(ops); found != cache->requests.end())
    return {cache, found->second};
  if (cache->arena.SpaceAllocated() > kMostCacheBytes) cache = std::make_shared<Cache>();
  auto* const parsed = google::protobuf::Arena::CreateMessage<v1::ExecuteRequest>(&cache->arena);
  if (!parsed->ParseFromString(ops)) return nullptr;
  char* const key = google::protobuf::Arena::CreateArray<char>(&cache->arena, ops.size());
  cache->requests[absl::string_view(key, ops.copy(key, ops.size()))] = parsed;
  return {cache, parsed};
}

// Parses `rest`, the fields other than attachments. `valid` is whether splitting them off went
// well.
absl::Status ParseRest(bool valid, std::string rest, Weight weight, const Allocator& allocator,
                       google::protobuf::Message& message,
                       absl::StatusOr<Attachments>& attachments) {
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
  attachments = Attachments();
  Weight weight;
  std::string rest;
  const bool valid = SplitAttachments(input, allocator, weight, attachments, rest);
  return ParseRest(valid, std::move(rest), weight, allocator, message, attachments);
}

absl::Status DecodeRequest(absl::Span<const uint8_t> bytes, const Allocator& allocator,
                           v1::ExecuteRequest& request,
                           std::shared_ptr<const v1::ExecuteRequest>& known_ops,
                           absl::StatusOr<Attachments>& attachments) {
  attachments = Attachments();
  Weight weight;
  std::string ops;
  std::string rest;
  FieldScanner fields(bytes);
  while (const std::optional<FieldScanner::Field> field = fields.Next()) {
    if (field->tag == kAttachmentTag) {
      if (++weight.fields > kMaxMessageFields) break;
      CopyAttachment(field->contents, allocator, attachments);
      continue;
    }
    const int number = WireFormatLite::GetTagFieldNumber(field->tag);
    const bool is_op = number == v1::ExecuteRequest::kOpsFieldNumber ||
                       number == v1::ExecuteRequest::kTransactionFieldNumber;
    (is_op ? ops : rest).append(field->whole.data(), field->whole.size());
  }
  known_ops = KnownOps(ops);
  if (known_ops == nullptr) rest = std::move(ops.append(rest));
  return ParseRest(fields.is_at_end(), std::move(rest), weight, allocator, request, attachments);
}

absl::StatusOr<Attachments> DecodeReply(const Tensor& bytes, v1::ExecuteResponse& reply) {
  absl::StatusOr<Attachments> attachments = Attachments();
  std::string rest;
  FieldScanner fields(bytes.values<uint8_t>());
  while (const std::optional<FieldScanner::Field> field = fields.Next()) {
    const int64_t start = field->contents.data() - reinterpret_cast<const char*>(bytes.data());
    const int64_t length = std::ssize(field->contents);
    if (field->tag != kAttachmentTag) {
      rest.append(field->whole.data(), field->whole.size());
    } else if (attachments.ok() && length >= kMinSharedBytes && start % kAlignment == 0) {
      attachments->push_back(bytes.Rows(start, start + length));
    } else {
      CopyAttachment(field->contents, {}, attachments);
    }
  }
  TY_RETURN_IF_ERROR(ParseRest(fields.is_at_end(), std::move(rest), {}, {}, reply, attachments));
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
