// Finds out what parsing a protobuf message would take, before it is parsed.
#pragma once

#include <cstdint>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "google/protobuf/io/coded_stream.h"
#include "google/protobuf/message.h"
#include "tensor/memory.h"

namespace tensoryard {

// A field of two bytes can become an object of a hundred, so their number is limited apart from
// the message's size. A list of elements is one field, but each axis of a shape counts.
inline constexpr int64_t kMaxMessageFields = 1 << 20;

struct Weight {
  int64_t fields = 0;
  int64_t varint_bytes = 0;  // In packed lists, where one byte can become an eight-byte number.
};

google::protobuf::io::CodedInputStream Reading(absl::string_view bytes);

// Adds up a `type` message, nested ones included. False if it is malformed or has too many fields.
bool Weigh(google::protobuf::io::CodedInputStream& input, const google::protobuf::Descriptor& type,
           Weight& weight);

// Weighs the `bytes` of `input`, which errors call `what`, and reserves what parsing them takes.
absl::StatusOr<Reservation> ReserveToParse(absl::string_view what,
                                           google::protobuf::io::CodedInputStream& input,
                                           int64_t bytes, const google::protobuf::Descriptor& type,
                                           const Allocator& allocator);

// Parses `bytes`, which errors call `what`. The result keeps the room that `message` takes.
absl::StatusOr<Reservation> ParseWeighed(absl::string_view what, absl::string_view bytes,
                                         const Allocator& allocator,
                                         google::protobuf::Message& message);

}  // namespace tensoryard
