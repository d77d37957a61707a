#include "wire/message_weight.h"

#include "google/protobuf/descriptor.h"
#include "google/protobuf/wire_format_lite.h"
#include "tensor/status.h"

namespace tensoryard {

using google::protobuf::Descriptor;
using google::protobuf::FieldDescriptor;
using google::protobuf::internal::WireFormatLite;
using google::protobuf::io::CodedInputStream;

bool Weigh(CodedInputStream& input, const Descriptor& type, Weight& weight) {
  while (const uint32_t tag = input.ReadTag()) {
    const auto wire_type = WireFormatLite::GetTagWireType(tag);
    if (++weight.fields > kMaxMessageFields || wire_type == WireFormatLite::WIRETYPE_START_GROUP) {
      return false;
    }
    const auto* field = type.FindFieldByNumber(WireFormatLite::GetTagFieldNumber(tag));
    if (field == nullptr || wire_type != WireFormatLite::WIRETYPE_LENGTH_DELIMITED) {
      if (!WireFormatLite::SkipField(&input, tag)) return false;
      continue;
    }
    int length = 0;
    if (!input.ReadVarintSizeAsInt(&length)) return false;
    if (field->message_type() == nullptr) {
      if (field->name() == "shape" || field->name() == "dims") weight.fields += length;
      const bool has_varints = field->is_packable() &&
                               field->type() != FieldDescriptor::TYPE_FLOAT &&
                               field->type() != FieldDescriptor::TYPE_DOUBLE &&
                               field->type() != FieldDescriptor::TYPE_BOOL;
      if (has_varints) weight.varint_bytes += length;
      if (!input.Skip(length)) return false;
      continue;
    }
    const auto [limit, depth_left] = input.IncrementRecursionDepthAndPushLimit(length);
    if (depth_left < 0 || !Weigh(input, *field->message_type(), weight) ||
        !input.DecrementRecursionDepthAndPopLimit(limit)) {
      return false;
    }
  }
  return true;
}

CodedInputStream Reading(absl::string_view bytes) {
  return CodedInputStream(reinterpret_cast<const uint8_t*>(bytes.data()),
                          static_cast<int>(bytes.size()));
}

absl::StatusOr<Reservation> ReserveToParse(absl::string_view what, CodedInputStream& input,
                                           int64_t bytes, const Descriptor& type,
                                           const Allocator& allocator) {
  constexpr int64_t kFieldBytes = 64;
  Weight weight;
  const bool is_sound = bytes <= INT32_MAX && Weigh(input, type, weight);
  if (weight.fields > kMaxMessageFields) {
    return Error(absl::StatusCode::kResourceExhausted, "%s may have at most %d protobuf fields",
                 what, kMaxMessageFields);
  }
  if (!is_sound) return Invalid("%s is not a valid %s", what, type.full_name());
  return allocator.Reserve(bytes + kFieldBytes * weight.fields + 16 * weight.varint_bytes);
}

absl::StatusOr<Reservation> ParseWeighed(absl::string_view what, absl::string_view bytes,
                                         const Allocator& allocator,
                                         google::protobuf::Message& message) {
  CodedInputStream fields = Reading(bytes);
  TY_ASSIGN_OR_RETURN(Reservation room, ReserveToParse(what, fields, std::ssize(bytes),
                                                       *message.GetDescriptor(), allocator));
  if (message.ParseFromArray(bytes.data(), static_cast<int>(bytes.size()))) return room;
  return Invalid("%s is not a valid %s", what, message.GetTypeName());
}

}  // namespace tensoryard
